//! What `execve` needs of files.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;

use cofferdam_os::io::check_access;
use rustix::fs::{Access, FileType, OFlags};
use rustix::io::Errno;

use super::request::{Intent, Request};
use super::walk::{Last, Target};
use super::{Files, Record};
use crate::memory::GuestMemory;
use crate::monitor::Process;
use crate::monitor::syscall::{Stall, Syscall};

impl Files {
    /// Opens a file that the guest may both read and execute, and gives its canonical path.
    pub(in crate::monitor) fn open_to_run(
        &mut self,
        name: &[u8],
        call: &mut Syscall,
        process: &mut Process,
        memory: &mut impl GuestMemory,
        record: &mut Record,
    ) -> Result<(File, PathBuf), Stall> {
        let mut request = Request { files: self, call, process, memory, record };
        let target = request.resolve_text(libc::AT_FDCWD, name, Last::Follow, Intent::Read)?;
        let Target::Place(place) = target else { return Err(Errno::ACCESS.into()) };
        if place.file_type().ok_or(Errno::NOENT)? != FileType::RegularFile {
            return Err(Errno::ACCESS.into());
        }
        let (file, _) = request.open_existing(&place, OFlags::RDONLY, 0)?;
        check_access(file.as_fd(), Access::EXEC_OK)?;
        Ok((rustix::io::fcntl_dupfd_cloexec(file, 0)?.into(), place.path))
    }

    /// Closes the descriptors that are marked for it, and points `/proc/self/exe` at `path`.
    pub fn replace_program(&mut self, path: PathBuf) {
        self.state_mut().successor = Some(path);
        for fd in 0..self.state.table.end() as i32 {
            if self.state.table.slot(fd).is_ok_and(|slot| slot.close_on_exec) {
                // As under Linux, nobody hears of an error here.
                let _ = self.close(fd);
            }
        }
    }

    /// The real path of the program that is running, if the guest is one.
    pub(super) fn program(&self) -> Option<&PathBuf> {
        self.state.successor.as_ref().or(self.grants.program.as_ref())
    }
}
