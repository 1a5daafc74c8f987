//! The few instructions of ours that lie in each slot, just below its usable addresses.
//!
//! ```text
//!   | landing page | hubs .. call r11 | return | callback 0 | callback 1 | .. | usable addresses
//! ```
//!
//! They lead to the gate through `gs`, so they hold no address and all slots map the same file.

use std::io::{self, Write};
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd};

use cofferdam_os::fork::OnceLock;
use cofferdam_os::sealed::{SealedBytes, check_file_size, memory_file};

use super::thread::Terms;
use crate::engine::layout::{TRAMPOLINE_BYTES, TRAMPOLINE_STRIDE, USABLE};

const PAGE: usize = 4096;

/// A trampoline has room for the low byte of its number. Each 256 share a hub, which adds the rest.
const HUB_BYTES: usize = 32;

// Offsets in the slot.
pub(super) const END: usize = USABLE.start as usize;
pub(super) const RETURN: usize = END - TRAMPOLINE_BYTES as usize;
pub(super) const CALL: usize = RETURN - CALL_R11.len();
pub(super) const CODE: usize = RETURN - PAGE;
/// The page from which the gate loads the last registers that a guest resumes with.
pub(super) const LANDING: usize = CODE - PAGE;

const CALL_R11: [u8; 3] = [0x41, 0xff, 0xd3];
const MOV_R11B: [u8; 2] = [0x41, 0xb3];
const MOVZX_R11D: [u8; 4] = [0x45, 0x0f, 0xb6, 0xdb];
const ADD_R11D: [u8; 3] = [0x41, 0x81, 0xc3];
const JMP: u8 = 0xe9;
const JMP_THROUGH_GS: [u8; 4] = [0x65, 0xff, 0x24, 0x25];
const INT3: u8 = 0xcc;

/// The file to map at [`CODE`].
pub(super) fn file() -> io::Result<BorrowedFd<'static>> {
    static FILE: OnceLock<SealedBytes> = OnceLock::new();
    if let Some(file) = FILE.get() {
        return Ok(file.as_fd());
    }
    check_file_size((END - CODE) as u64)?;
    let mut file = memory_file("trampolines")?;
    file.write_all(&code())?;
    let sealed = SealedBytes::new(file)?;
    Ok(FILE.get_or_init(|| sealed).as_fd())
}

fn code() -> Vec<u8> {
    let count = (TRAMPOLINE_BYTES / TRAMPOLINE_STRIDE) as usize;
    let jump_to = |exit: usize| JMP_THROUGH_GS.into_iter().chain((exit as u32).to_le_bytes());
    let mut code = Vec::new();
    for first in (0..count as u32).step_by(256) {
        code.extend(MOVZX_R11D.into_iter().chain(ADD_R11D).chain(first.to_le_bytes()));
        code.extend(jump_to(offset_of!(Terms, called)));
        code.resize(code.len().next_multiple_of(HUB_BYTES), INT3);
    }
    code.resize(CALL - CODE, INT3);
    code.extend(CALL_R11.into_iter().chain(jump_to(offset_of!(Terms, returned))));
    for number in 1..count {
        let to_hub =
            (number / 256 * HUB_BYTES) as i32 - (code.len() as i32 + TRAMPOLINE_STRIDE as i32);
        code.extend(MOV_R11B.into_iter().chain([number as u8, JMP]).chain(to_hub.to_le_bytes()));
    }
    code
}
