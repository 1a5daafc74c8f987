//! Finding the instructions with which a guest could change its own rights.
//!
//! Keys do not restrict jumps, so the bytes count wherever they lie, even inside another
//! instruction. Only those that a function's own instructions begin with can be made traps.

use std::ops::Range;
use std::sync::{Arc, Weak};

use cofferdam_os::fork::Mutex;
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};

use crate::elf;
use crate::memory::SealedFile;

/// The longest sequence that is looked for, less prefixes that do nothing.
pub(super) const LONGEST: usize = 5;

/// Far more hazards than real code has. Any beyond are reported as one.
const MAX_HAZARDS: usize = 256;

/// A larger function is not decoded, so that the work stays linear in the size of the file.
const LARGEST_FUNCTION: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Hazard {
    /// The offset of the instruction's `0f` byte.
    pub offset: u64,
    pub name: &'static str,
    /// The code that is there is meant to run as this instruction.
    pub is_intended: bool,
}

pub(super) fn in_bytes(bytes: &[u8]) -> impl Iterator<Item = Hazard> {
    memchr::memchr_iter(0x0f, bytes).filter_map(|at| {
        let is_prefix = |byte: &&u8| {
            matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf2 | 0xf3)
        };
        let has_rep = || bytes[..at].iter().rev().take(12).take_while(is_prefix).any(|&b| b == 0xf3);
        let name = match *bytes.get(at + 1..at + 3)? {
            [0x01, 0xef] => "wrpkru",
            [0xae, operand] if operand < 0xc0 && operand & 0x38 == 0x28 => "xrstor",
            [0xae, 0xd0..=0xd7] if has_rep() => "wrfsbase",
            [0xae, 0xd8..=0xdf] if has_rep() => "wrgsbase",
            _ => return None,
        };
        Some(Hazard { offset: at as u64, name, is_intended: false })
    })
}

/// The hazards in part of a file, with offsets from the start of that part.
pub(super) fn in_file(file: &Arc<SealedFile>, part: Range<u64>) -> Arc<[Hazard]> {
    type Known = (Weak<SealedFile>, Range<u64>, Arc<[Hazard]>);
    const REMEMBERED: usize = 1024;
    static KNOWN: Mutex<Vec<Known>> = Mutex::new(Vec::new());
    let is_it = |known: &&Known| known.0.as_ptr() == Arc::as_ptr(file) && known.1 == part;
    if let Some((.., hazards)) = KNOWN.lock().iter().find(is_it) {
        return hazards.clone();
    }

    let bytes = file.bytes();
    let clamp = |offset: u64| bytes.len().min(offset as usize);
    let found = in_bytes(&bytes[clamp(part.start)..clamp(part.end)]).take(MAX_HAZARDS + 1);
    let classify = |(count, hazard): (usize, Hazard)| Hazard {
        is_intended: count < MAX_HAZARDS && is_intended(bytes, part.start + hazard.offset),
        ..hazard
    };
    let hazards: Arc<[Hazard]> = found.enumerate().map(classify).collect();
    let mut known = KNOWN.lock();
    known.retain(|(file, ..)| file.strong_count() > 0);
    if known.len() < REMEMBERED {
        known.push((Arc::downgrade(file), part, hazards.clone()));
    }
    hazards
}

/// True if decoding the function around `offset` from its start finds a hazard there.
fn is_intended(file: &[u8], offset: u64) -> bool {
    let function = elf::function_extent(file, offset);
    let Some(function) = function.filter(|function| offset - function.start < LARGEST_FUNCTION)
    else {
        return false;
    };
    let code = &file[function.start as usize..function.end as usize];
    let decoded = Decoder::with_ip(64, code, function.start, DecoderOptions::NONE);
    let mut valid = decoded.into_iter().take_while(|instruction| !instruction.is_invalid());
    valid.find(|instruction| instruction.next_ip() > offset).is_some_and(|instruction| {
        // Nothing but prefixes comes before the opcode.
        name_of(&instruction).is_some()
            && !file[instruction.ip() as usize..offset as usize].contains(&0x0f)
    })
}

pub(super) fn name_of(instruction: &Instruction) -> Option<&'static str> {
    match instruction.mnemonic() {
        Mnemonic::Wrpkru => Some("wrpkru"),
        Mnemonic::Xrstor | Mnemonic::Xrstor64 => Some("xrstor"),
        Mnemonic::Wrfsbase => Some("wrfsbase"),
        Mnemonic::Wrgsbase => Some("wrgsbase"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The search by bytes must agree with a decoder, for every two bytes that can follow `0f`.
    #[test]
    fn the_search_finds_just_what_a_decoder_does() {
        for prefix in [&[][..], &[0x48], &[0xf3], &[0xf3, 0x48], &[0xf3, 0x2e, 0x41]] {
            for tail in 0..=u16::MAX {
                let bytes = [prefix, &[0x0f], &tail.to_be_bytes(), &[0; 8]].concat();
                let decode =
                    |start| Decoder::new(64, &bytes[start..], DecoderOptions::NONE).decode();
                let decoded = (0..=prefix.len()).find_map(|start| name_of(&decode(start)));
                let found = in_bytes(&bytes).find(|hazard| hazard.offset == prefix.len() as u64);
                assert_eq!(found.map(|hazard| hazard.name), decoded, "{bytes:02x?}");
            }
        }
    }
}
