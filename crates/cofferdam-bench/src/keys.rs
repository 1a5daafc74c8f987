//! What only the keys engine does, beside the bare instructions and system calls that it needs.

use std::hint::black_box;
use std::ops::Range;

use cofferdam::{Domain, Engine, Image};
use testkit::library::Result;

use crate::Target;
use crate::guests::{self, NativeUnary, Unary};
use crate::measure::{Pair, Subject, number, repeat};

/// More than there are keys, so that calling them in turn takes one over each time.
const DOMAINS: usize = 20;

pub fn are_present() -> bool {
    let flags = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    flags.split_whitespace().any(|flag| flag == "ospke")
}

/// A direct call between the four writes that a gate cannot do without. Each changes its register.
pub fn call_between_writes(function: NativeUnary) -> Box<dyn Subject> {
    repeat((), move |()| Ok(between_writes(function, black_box(7))), number)
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn between_writes(function: NativeUnary, argument: u64) -> u64 {
    const LAST_KEY_READ_ONLY: u32 = 1 << 31;
    let result;
    // SAFETY: the CPU has keys, both registers are put back, and `function` uses neither. This
    // program has no signal handler that could run between.
    unsafe {
        std::arch::asm!(
            "xor ecx, ecx",
            "rdpkru",
            "mov r12d, eax",
            "rdfsbase r13",
            "wrfsbase rsp",
            "xor eax, {other}",
            "wrpkru",
            "call rsi",
            "xchg rax, r12",
            "xor ecx, ecx",
            "xor edx, edx",
            "wrpkru",
            "wrfsbase r13",
            other = const LAST_KEY_READ_ONLY,
            in("rdi") argument,
            in("rsi") function,
            out("r12") result,
            out("r13") _,
            clobber_abi("C"),
        );
    }
    result
}

/// A read between the two writes that opening and closing a key take.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn read_between_writes(byte: &u8) -> u8 {
    let read;
    // SAFETY: the CPU has keys, and the register is put back.
    unsafe {
        std::arch::asm!(
            "rdpkru",
            "btc eax, 31",
            "wrpkru",
            "mov {read}, [{byte}]",
            "btc eax, 31",
            "wrpkru",
            byte = in(reg) byte,
            read = out(reg_byte) read,
            in("ecx") 0,
            out("eax") _,
            out("edx") _,
        );
    }
    read
}

#[cfg(not(target_arch = "x86_64"))]
pub fn read_between_writes(_: &u8) -> u8 {
    unreachable!("this CPU has no keys")
}

#[cfg(not(target_arch = "x86_64"))]
fn between_writes(_: NativeUnary, _: u64) -> u64 {
    unreachable!("this CPU has no keys")
}

/// Calls to domains that have each lost their key, and hold `resident` more bytes.
pub fn take_over(target: &Target, resident: u64) -> Result<Pair> {
    target.only(&[Engine::Keys])?;
    let image = Image::open_with(guests::tiny(), &target.policy)?;
    let (identity, hold) = (image.function::<Unary>("identity")?, image.function::<Unary>("hold")?);
    let spawn = |_| -> Result<(Domain, u64)> {
        let mut domain = image.spawn()?;
        let address = domain.call(&hold, (resident.max(1),))?;
        Ok((domain, address))
    };
    let others = (0..DOMAINS).map(spawn).collect::<Result<Vec<_>>>()?;
    let ours = (0..DOMAINS).map(spawn).collect::<Result<Vec<_>>>()?;
    let call_next = move |(domains, turn): &mut (Vec<(Domain, u64)>, usize)| {
        *turn = (*turn + 1) % DOMAINS;
        Ok(domains[*turn].0.call(&identity, (7,))?)
    };

    // The baseline moves the pages of domains that are just the same, and are never called again.
    let layouts = others.iter().map(|&(_, address)| Layout::of_slot_at(address));
    let layouts = layouts.collect::<Result<Vec<_>>>()?;
    let move_next = move |(_, turn): &mut (_, usize)| {
        layouts[*turn].move_to(layouts[*turn].key)?;
        *turn = (*turn + 1) % DOMAINS;
        layouts[*turn].move_to(0).and(Ok(7))
    };
    Ok(Pair::new(repeat((ours, 0), call_next, number), repeat((others, 0), move_next, number)))
}

/// A slot's accessible pages, in as few runs as their protections allow.
#[derive(Default)]
struct Layout {
    runs: Vec<(Range<u64>, i32)>,
    key: u32,
}

impl Layout {
    fn of_slot_at(address: u64) -> Result<Self> {
        let guests_own = (address >> 32 << 32) + (1 << 20)..address | u64::from(u32::MAX);
        let (mut layout, mut is_in_slot) = (Self::default(), false);
        for line in std::fs::read_to_string("/proc/self/smaps")?.lines() {
            let (first, rest) = line.split_once(' ').ok_or("cannot read smaps")?;
            if let Some((start, end)) = first.split_once('-') {
                let range = u64::from_str_radix(start, 16)?..u64::from_str_radix(end, 16)?;
                let rights = rest.bytes().zip([libc::PROT_READ, libc::PROT_WRITE, libc::PROT_EXEC]);
                let protection = rights.filter(|&(flag, _)| flag != b'-').map(|(_, bit)| bit).sum();
                is_in_slot = guests_own.contains(&range.start) && protection != 0;
                match layout.runs.last_mut() {
                    _ if !is_in_slot => {}
                    Some((last, same)) if (last.end, *same) == (range.start, protection) => {
                        last.end = range.end
                    }
                    _ => layout.runs.push((range, protection)),
                }
            } else if first == "ProtectionKey:" && is_in_slot {
                layout.key = rest.trim().parse()?;
            }
        }
        Ok(layout)
    }

    fn move_to(&self, key: u32) -> Result<()> {
        for (Range { start, end }, protection) in &self.runs {
            // SAFETY: the pages are a domain's that is not used again.
            match unsafe {
                libc::syscall(libc::SYS_pkey_mprotect, *start, end - start, *protection, key)
            } {
                0 => {}
                _ => return Err(std::io::Error::last_os_error().into()),
            }
        }
        Ok(())
    }
}
