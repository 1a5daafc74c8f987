//! The part of [`Files`] that each process has to itself.
//!
//! The rest is the domain's: open files with their positions and flags, locks, and `/tmp`. So a
//! parent and its child share those with no further work.

use std::mem::swap;
use std::path::PathBuf;
use std::sync::Arc;

use cofferdam_os::descriptor::Descriptor;
use rustix::event::PollFlags;

use super::Files;
use super::descriptors::table::Numbers;
use super::fs::umask::OwnMask;
use super::paths::routes::Entered;
use crate::monitor::syscall::Wait;

/// What a process takes with it while another has its turn.
pub struct OwnFiles {
    numbers: Numbers,
    entered: Option<Entered>,
    umask: Option<OwnMask>,
    successor: Option<PathBuf>,
    asynchronous: Option<Arc<Descriptor>>,
    has_signalfd: bool,
    lock_owner: u32,
}

impl OwnFiles {
    /// The wait that wakes the process for `SIGIO`.
    pub(in crate::monitor) fn signalling_descriptors(&self) -> Option<Wait> {
        let epoll = self.asynchronous.clone()?;
        Some(Wait { descriptors: vec![(epoll, PollFlags::IN)], ..Wait::default() })
    }
}

impl Files {
    /// What a new child inherits. From now on, all processes together have at most `max_open` files.
    pub fn fork(&mut self, child: u32, max_open: usize) -> OwnFiles {
        self.max_open = max_open;
        let (has_signalfd, state) = (self.has_signalfd, self.state_mut());
        OwnFiles {
            numbers: state.table.copy_numbers(),
            entered: state.entered.clone(),
            umask: state.umask,
            successor: state.successor.clone(),
            asynchronous: None,
            has_signalfd,
            lock_owner: child,
        }
    }

    /// Swaps the current process's part for another's.
    pub fn exchange(&mut self, other: &mut OwnFiles) {
        let state = self.state_mut();
        state.table.exchange_numbers(&mut other.numbers);
        swap(&mut state.entered, &mut other.entered);
        swap(&mut state.umask, &mut other.umask);
        swap(&mut state.successor, &mut other.successor);
        swap(&mut self.asynchronous, &mut other.asynchronous);
        swap(&mut self.has_signalfd, &mut other.has_signalfd);
        swap(&mut self.locks.owner, &mut other.lock_owner);
        self.last_generated = None;
    }

    /// Closes the descriptors of the current process, which is ending.
    pub fn close_all(&mut self) {
        for fd in 0..self.state.table.end() as i32 {
            // As under Linux, nobody hears of an error here.
            let _ = self.close(fd);
        }
        (self.asynchronous, self.has_signalfd) = (None, false);
    }

    pub fn close_all_of(&mut self, mut other: OwnFiles) {
        self.exchange(&mut other);
        self.close_all();
        self.exchange(&mut other);
    }

    /// The process group that a shell has put in the terminal's foreground, unless that is a real one.
    pub fn foreground(&self) -> Option<u32> {
        self.foreground
    }

    /// Counts a file in memory toward the limit, for as long as something keeps it.
    pub fn count_memory_file(&mut self, file: &Arc<Descriptor>, bytes: u64) {
        self.memory_files.retain(|file| file.strong_count() > 0);
        self.memory_files.push(Arc::downgrade(file));
        self.held += bytes;
    }
}
