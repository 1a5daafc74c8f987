//! What `execve` needs of files.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;

use cofferdam_os::io::check_access;
use rustix::fs::{Access, FileType, OFlags};
use rustix::io::Errno;

use crate::memory::GuestMemory;
use crate::monitor::files::Files;
use crate::monitor::files::paths::walk::{Last, Target};
use crate::monitor::files::request::{Intent, Request};
use crate::monitor::syscall::Stall;

impl<M: GuestMemory> Request<'_, M> {
    /// Opens a file that the guest may both read and execute, and gives its canonical path.
    pub fn open_to_run(&mut self, name: &[u8]) -> Result<(File, PathBuf), Stall> {
        let target = self.resolve_text(libc::AT_FDCWD, name, Last::Follow, Intent::Read)?;
        let Target::Dentry(dentry) = target else { return Err(Errno::ACCESS.into()) };
        if dentry.file_type().ok_or(Errno::NOENT)? != FileType::RegularFile {
            return Err(Errno::ACCESS.into());
        }
        let (file, _) = self.open_existing(&dentry, OFlags::RDONLY, 0)?;
        check_access(file.as_fd(), Access::EXEC_OK)?;
        Ok((rustix::io::fcntl_dupfd_cloexec(file, 0)?.into(), dentry.path))
    }
}

impl Files {
    /// Closes the descriptors that have `FD_CLOEXEC`, and points `/proc/self/exe` at `path`.
    pub fn replace_program(&mut self, path: PathBuf) {
        self.state_mut().successor = Some(path);
        for fd in 0..self.state.table.end() as i32 {
            if self.state.table.entry(fd).is_ok_and(|entry| entry.close_on_exec) {
                // As under Linux, nobody hears of an error here.
                let _ = self.close(fd);
            }
        }
    }

    /// The real path of the program that is running, if the guest is one.
    pub(in crate::monitor::files) fn program(&self) -> Option<&PathBuf> {
        self.state.successor.as_ref().or(self.grants.program.as_ref())
    }
}
