//! A new program's stack: its arguments, its environment and the auxiliary vector.

use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use cofferdam_os::host::start::AT_HOST_CALL;
use rustix::process::{getegid, geteuid, getgid, getuid};

use super::Launch;
use crate::arch::{linux, signal_frame};
use crate::engine::{Machine, Memory};
use crate::memory::{GuestMemory, PAGE};
use crate::{Error, ErrorKind, Policy, Result};

const PROGRAM_HEADER_BYTES: u64 = 56;

pub(super) struct InitialStack {
    pub sp: u64,
    /// The text of the arguments, that of the environment, and the auxiliary vector.
    pub parts: [Range<u64>; 3],
    /// The last words of the environment, which its null pointer and `AT_ENTRY` follow.
    loader_env: Range<u64>,
    loader_strings: Range<u64>,
}

impl InitialStack {
    /// `biases` are those of the program and of its dynamic loader, if it has one.
    pub fn write(
        machine: &mut Machine,
        stack: &Range<u64>,
        launch: &Launch<'_>,
        policy: &Policy,
        (bias, loader_bias): (u64, Option<u64>),
        random: [u64; 2],
    ) -> Result<Self> {
        let elf = &launch.binary.elf;
        let env = launch.env.map_or_else(|| environment(policy), |env| Ok(env.to_vec()))?;
        let hidden = if loader_bias.is_some() { &launch.loader_env[..] } else { &[] };
        // `tidy` needs an even number of them, and a repeat changes nothing.
        let hidden: Vec<_> = hidden.iter().cycle().take(hidden.len().next_multiple_of(2)).collect();
        let texts: Vec<_> = launch
            .args
            .iter()
            .chain(&env)
            .chain(hidden.iter().copied())
            .map(|text| text.as_bytes())
            .collect();
        if let Some(text) = texts.iter().find(|text| text.contains(&0)) {
            return Err(invalid(format!(
                "{:?} has a NUL byte in it",
                String::from_utf8_lossy(text)
            )));
        }

        let mut strings = [bytemuck::bytes_of(&random), linux::PLATFORM].concat();
        let mut offsets = Vec::new();
        for text in &texts {
            offsets.push(strings.len() as u64);
            strings.extend(text.iter().chain(&[0]));
        }
        if (strings.len() + 8 * texts.len()) as u64 > policy.stack / 4 {
            return Err(invalid(
                "the arguments and environment take over a quarter of the stack".into(),
            ));
        }
        let start = stack.end - 8 - strings.len() as u64;
        let addresses: Vec<_> = offsets.iter().map(|offset| start + offset).collect();
        let (args, env) = addresses.split_at(launch.args.len());

        let entry = loader_bias.map_or(elf.entry + bias, |_| machine.return_address());
        let auxiliary = [
            [libc::AT_ENTRY, entry],
            [libc::AT_PHDR, elf.headers_address + bias],
            [libc::AT_PHENT, PROGRAM_HEADER_BYTES],
            [libc::AT_PHNUM, elf.header_count.into()],
            [libc::AT_BASE, loader_bias.unwrap_or(0)],
            [libc::AT_PAGESZ, PAGE],
            [libc::AT_CLKTCK, 100],
            [libc::AT_UID, getuid().as_raw().into()],
            [libc::AT_EUID, geteuid().as_raw().into()],
            [libc::AT_GID, getgid().as_raw().into()],
            [libc::AT_EGID, getegid().as_raw().into()],
            [libc::AT_SECURE, 0],
            [libc::AT_RANDOM, start],
            [libc::AT_PLATFORM, start + size_of_val(&random) as u64],
            [libc::AT_EXECFN, args.first().copied().unwrap_or(0)],
            [AT_HOST_CALL, machine.callback_address(Machine::HOST_CALL)],
            [libc::AT_MINSIGSTKSZ, signal_frame::MIN_STACK],
        ];
        let auxiliary = [&auxiliary[..], &linux::capabilities(), &[[libc::AT_NULL, 0]]].concat();
        let words =
            [&[args.len() as u64], args, &[0], env, &[0], auxiliary.as_flattened()].concat();
        let sp = (start - 8 * words.len() as u64) & !15;
        put(&mut machine.memory, start, &strings)?;
        put(&mut machine.memory, sp, bytemuck::cast_slice(&words))?;
        let visible = addresses.len() - hidden.len();
        let loader_strings = addresses.get(visible).copied().unwrap_or(stack.end)..stack.end;
        let text_from = |index: usize| addresses.get(index).copied().unwrap_or(stack.end - 8);
        let words_end = sp + size_of_val(&*words) as u64;
        let parts = [
            text_from(0)..text_from(args.len()),
            text_from(args.len())..text_from(visible),
            words_end - size_of_val(&*auxiliary) as u64..words_end,
        ];
        let word_of = |index: usize| sp + 8 * (index as u64 + 2);
        let loader_env = word_of(visible)..word_of(addresses.len());
        Ok(Self { sp, parts, loader_env, loader_strings })
    }

    /// Once the loader has run, takes its variables away and names the real entry. The words that
    /// this frees become entries of the auxiliary vector, so the vector still follows the
    /// environment, and has not moved.
    pub fn tidy(&self, memory: &mut Memory, entry: u64) -> Result<()> {
        let ignored = [libc::AT_IGNORE, 0].repeat(self.loader_env.clone().step_by(16).count());
        let words = [&[0], &ignored[..], &[libc::AT_ENTRY, entry]].concat();
        put(memory, self.loader_env.start, bytemuck::cast_slice(&words))?;
        put(memory, self.loader_strings.start, &vec![0; self.loader_strings.clone().count()])
    }
}

fn environment(policy: &Policy) -> Result<Vec<OsString>> {
    let variable = |(name, value): (&OsString, &OsString)| {
        if name.is_empty() || name.as_bytes().contains(&b'=') {
            return Err(invalid(format!(
                "{name:?} cannot name a variable: it is empty or has '=' in it"
            )));
        }
        Ok([name.as_os_str(), value].join("=".as_ref()))
    };
    policy.env.iter().map(variable).collect()
}

fn put(memory: &mut Memory, address: u64, bytes: &[u8]) -> Result<()> {
    let unmapped = |_| Error::new(ErrorKind::BadFile, "the program has unmapped its own stack");
    memory.write(address, bytes).map_err(unmapped)
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}
