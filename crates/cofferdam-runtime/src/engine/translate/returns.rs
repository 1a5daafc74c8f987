//! The host's part in checked returns.

use super::sys::GuestThread;
use crate::ErrorKind;
use crate::arch::reg;
use crate::engine::Fault;
use crate::engine::backend::Context;
use crate::memory::{GuestMemory, MemoryManager, Outline};

/// What Linux reports when a hardware shadow stack disagrees.
const SEGV_CPERR: i32 = 10;

/// Notes the word on top of the stack, which the host has put there, as a return address.
pub(super) fn trust(memory: &MemoryManager, thread: &mut GuestThread) {
    let sp = thread.cpu().general[reg::SP] as u32;
    if let Ok(word) = memory.read_value(sp.into()) {
        thread.note_return(sp, word);
    }
}

/// Gives the child of a `fork` its parent's return addresses. They lie only in written pages.
pub(in crate::engine) fn inherit_shadow(
    child: &mut GuestThread,
    parent: &GuestThread,
    outline: &Outline,
) -> crate::Result<()> {
    if parent.has_shadow() {
        super::renew_shadow(child)?;
        for sp in outline.written().flat_map(|run| run.step_by(8)).map(|sp| sp as u32) {
            parent.noted_return(sp).into_iter().for_each(|address| child.note_return(sp, address));
        }
    }
    Ok(())
}

/// Checks the word on top of the stack, and notes it again if the guest may return through it.
#[cold]
pub(super) fn check(memory: &MemoryManager, thread: &mut GuestThread) -> Result<(), Fault> {
    let sp = thread.cpu().general[reg::SP] as u32;
    let found = memory.read_value::<u64>(sp.into()).unwrap_or(0);
    // A rollback empties the shadow. For a call that was made earlier, the checkpoint is the record.
    let noted = thread.noted_return(sp);
    let detail = match noted.or_else(|| memory.saved_word(sp.into()).filter(|&word| word != 0)) {
        Some(expected) if expected == found => {
            trust(memory, thread);
            return Ok(());
        }
        Some(expected) => format!("a return address was changed from {expected:#x} to {found:#x}"),
        None => format!("no call has left the return address {found:#x}"),
    };
    let fault = Fault::new(ErrorKind::StackSmashed, libc::SIGSEGV, SEGV_CPERR);
    Err(Fault { detail: Some(detail.into()), ..fault })
}
