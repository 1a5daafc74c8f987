//! What `execve` needs of files.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;

use cofferdam_os::io::check_access;
use rustix::fs::{Access, FileType, OFlags};
use rustix::io::Errno;

use crate::memory::GuestMemory;
use crate::monitor::files::Files;
use crate::monitor::files::descriptors::description::{Host, Kind};
use crate::monitor::files::fs::open::reopen_by_link;
use crate::monitor::files::paths::beneath::magic_link;
use crate::monitor::files::paths::walk::{Last, Target};
use crate::monitor::files::request::{Intent, Request, only};
use crate::monitor::syscall::Stall;

/// A file that the guest may both read and execute.
pub struct Runnable {
    pub file: File,
    /// Canonical, if the file has a name.
    pub path: PathBuf,
    /// The guest could have made it.
    pub is_writable: bool,
}

impl<M: GuestMemory> Request<'_, M> {
    /// Opens the file that the arguments of `execveat` name.
    pub fn open_to_run(&mut self, at: i32, name: &[u8], flags: i32) -> Result<Runnable, Stall> {
        only(flags, libc::AT_EMPTY_PATH | libc::AT_SYMLINK_NOFOLLOW)?;
        let last =
            if flags & libc::AT_SYMLINK_NOFOLLOW == 0 { Last::Follow } else { Last::NoFollow };
        let target = match name.is_empty() && flags & libc::AT_EMPTY_PATH != 0 {
            true => Target::Descriptor(at),
            false => self.resolve_text(at, name, last, Intent::Read)?,
        };
        let (file, path, is_writable) = match target {
            Target::Dentry(dentry) => {
                match dentry.file_type().ok_or(Errno::NOENT)? {
                    FileType::RegularFile | FileType::Symlink => {}
                    _ => return Err(Errno::ACCESS.into()),
                }
                let (file, _) = self.open_existing(&dentry, OFlags::RDONLY, 0)?;
                (file, dentry.path, dentry.reach.allows_writing())
            }
            Target::Descriptor(fd) => {
                let open = self.table().get(fd)?;
                let host = open.host().filter(|host| host.kind == Kind::File);
                let may_read = |host: &&Host| {
                    open.readable() || host.name().is_some_and(|name| name.reach.allows_reading())
                };
                let host = host.filter(may_read).ok_or(Errno::ACCESS)?;
                let link = magic_link(&self.files.grants.host_root, &host.fd)?;
                let path =
                    host.name().map_or(format!("/dev/fd/{fd}").into(), |it| it.path.to_path_buf());
                (reopen_by_link(host, &link, OFlags::RDONLY)?, path, true)
            }
            Target::Device(_) | Target::Generated(_) => return Err(Errno::ACCESS.into()),
        };
        check_access(file.as_fd(), Access::EXEC_OK)?;
        Ok(Runnable { file: rustix::io::fcntl_dupfd_cloexec(file, 0)?.into(), path, is_writable })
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
