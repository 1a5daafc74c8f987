//! The guest's C library, as the host uses it.

use std::os::unix::ffi::OsStrExt;

use cofferdam_runtime::arch::RETURN_ADDRESS_BYTES;
use cofferdam_runtime::arch::Registers;
use cofferdam_runtime::elf::Import;
use cofferdam_runtime::memory::GuestMemory;
use cofferdam_runtime::monitor::{FORK_MARKER, Monitor, Stop};
use cofferdam_runtime::policy::Inherited;
use cofferdam_runtime::report::Module;

use super::load::broken_loader;
use crate::{Error, ErrorKind, Result};

/// Bounds the walk of the guest's list of streams, which may have a cycle. A guest has fewer
/// descriptors than this by default.
const MAX_STREAMS: usize = 4096;

/// Blocks of up to this size come from the heap. A larger one still gets a mapping of its own, and
/// so still faults once it is freed.
const WARM_HEAP: u64 = 768 << 10;

// Bits of `Stream::flags`.
const UNBUFFERED: u32 = 1 << 1;
const READ_ONLY: u32 = 1 << 3;

/// glibc's `FILE`, whose layout is part of its ABI.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Stream {
    flags: u32,
    reading: [u32; 7],
    unwritten: [u64; 2],
    write_end: u64,
    buffer: u64,
    undo_and_markers: [u64; 5],
    next: u64,
    descriptor: i32,
    others: [u32; 19],
    /// Positive for a stream of wide characters, which has a second buffer.
    orientation: i32,
    padding: u32,
}

/// What the host needs to know of a loaded guest in order to call it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Runtime {
    /// Calls use the stack below this.
    pub stack: u64,
    /// The library's handle, for `dlsym`.
    pub handle: u64,
    /// By how much the library has been moved from the addresses that it was linked for.
    pub own_bias: u64,
    /// Where the stubs start that stand for the symbols of the host's executable.
    pub(super) absent: u64,
    pub(super) imports: [u64; Import::ALL.len()],
}

#[derive(Clone, Copy)]
pub(crate) enum Argument<'a> {
    Word(u64),
    Text(&'a [u8]),
}

impl Runtime {
    #[inline]
    pub fn import(&self, import: Import) -> u64 {
        self.imports[import as usize]
    }

    /// Calls a function that makes no callback. Its string arguments and its frames go below `top`.
    pub fn call_below(
        monitor: &mut Monitor,
        mut top: u64,
        function: u64,
        args: &[Argument],
    ) -> Result<u64> {
        let mut registers = Registers::default();
        for (register, argument) in registers.integer.iter_mut().zip(args) {
            *register = match *argument {
                Argument::Word(word) => word,
                Argument::Text(text) => {
                    top = top.saturating_sub(text.len() as u64 + 1);
                    monitor
                        .memory_mut()
                        .write(top, &[text, &[0]].concat())
                        .map_err(|_| broken_loader())?;
                    top
                }
            };
        }
        let sp = (top & !15).wrapping_sub(RETURN_ADDRESS_BYTES);
        match monitor.refusing_host_calls(|monitor| monitor.call(function, &registers, sp))? {
            Stop::Returned => Ok(monitor.cpu_mut().take_result(false).integer[0]),
            Stop::Callback(_) => Err(monitor.bad_jump()),
        }
    }

    pub fn call(&self, monitor: &mut Monitor, import: Import, args: &[Argument]) -> Result<u64> {
        Self::call_below(monitor, self.stack, self.import(import), args)
    }

    /// Leaves `malloc` as it is in a process that has been running for a while. It learns from its
    /// first large block to keep such blocks in its heap, and a rollback would make it forget that.
    pub(super) fn warm_heap(&self, monitor: &mut Monitor) -> Result<()> {
        if monitor.memory().room() < 32 * WARM_HEAP {
            return Ok(());
        }
        // The first block is mapped and unmapped, and the second grows the heap.
        (0..2).try_for_each(|_| {
            let block = self.call(monitor, Import::Malloc, &[Argument::Word(WARM_HEAP)])?;
            self.call(monitor, Import::Free, &[Argument::Word(block)]).map(drop)
        })
    }

    /// Has the monitor find the list of `pthread_atfork` handlers.
    pub(super) fn find_fork_handlers(&self, monitor: &mut Monitor) -> Result<()> {
        self.call(monitor, Import::RegisterAtfork, &[0, 0, 0, FORK_MARKER].map(Argument::Word))?;
        if monitor.find_fork_handlers(self.import(Import::Streams)) {
            return Ok(());
        }
        let name = Import::RegisterAtfork.name().as_bytes();
        let names_it = |it: &&Module| memchr::memmem::find((*it.bytes).as_ref(), name).is_some();
        // The list is not needed if no module but the C library itself names the function.
        if monitor.modules().iter().filter(names_it).count() <= 1 {
            return Ok(());
        }
        let message = "its fork handlers cannot be found in this C library, so copies of it could \
                       repeat their random numbers: use a version of Cofferdam that is newer than glibc";
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// Makes the changes to the guest's time zone and locale that the host has made to its own.
    pub fn inherit(&self, monitor: &mut Monitor, old: &Inherited, new: &Inherited) -> Result<()> {
        use Argument::{Text, Word};
        if old == new {
            return Ok(());
        }
        let errno = self.call(monitor, Import::ErrnoLocation, &[])?;
        let errno_before: i32 = monitor.memory().read_value(errno).map_err(|_| broken_loader())?;
        for name in old.variables.keys().filter(|name| !new.variables.contains_key(*name)) {
            self.call(monitor, Import::Unsetenv, &[Text(name.as_bytes())])?;
        }
        for (name, value) in new.variables.iter().filter(|it| old.variables.get(it.0) != Some(it.1))
        {
            self.call(
                monitor,
                Import::Setenv,
                &[Text(name.as_bytes()), Text(value.as_bytes()), Word(1)],
            )?;
        }
        if old.time_zone() != new.time_zone() {
            self.call(monitor, Import::Tzset, &[])?;
        }
        let reset =
            old.locale.keys().filter(|it| !new.locale.contains_key(it)).map(|&it| (it, c"C"));
        let set = new.locale.iter().filter(|it| old.locale.get(it.0) != Some(it.1));
        for (category, name) in reset.chain(set.map(|(&category, name)| (category, &**name))) {
            self.call(monitor, Import::Setlocale, &[Word(category as u64), Text(name.to_bytes())])?;
        }
        monitor.memory_mut().write_value(errno, &errno_before).map_err(|_| broken_loader())
    }

    /// Writes out what the guest's streams hold, which a rollback or the host's exit would lose.
    /// Returns true if any stream could be filled again with no system call.
    pub fn flush(&self, monitor: &mut Monitor, top: u64) -> Result<bool> {
        let mut next = monitor.memory().read_value(self.import(Import::Streams)).unwrap_or(0);
        let mut has_streams = false;
        for _ in 0..MAX_STREAMS {
            let Ok(stream) = monitor.memory().read_value::<Stream>(next) else { break };
            let (address, fd) = (std::mem::replace(&mut next, stream.next), stream.descriptor);
            let is_standard = fd <= libc::STDERR_FILENO;
            if stream.flags & (UNBUFFERED | READ_ONLY) != 0
                || (is_standard && stream.buffer == 0)
                || !monitor.is_output(fd)
            {
                continue;
            }
            has_streams = true;
            if stream.unwritten[0] < stream.unwritten[1] || stream.orientation > 0 {
                let flushed = Self::call_below(
                    monitor,
                    top,
                    self.import(Import::Fflush),
                    &[Argument::Word(address)],
                )?;
                // The bytes are gone, so the guest's own `fclose` would not report this.
                if flushed as i32 != 0 && !is_standard {
                    let detail = format!(
                        "what it wrote to descriptor {fd} was lost: check for a full disk or a quota"
                    );
                    return Err(monitor.ended(ErrorKind::Failed, detail));
                }
            }
        }
        Ok(has_streams)
    }
}
