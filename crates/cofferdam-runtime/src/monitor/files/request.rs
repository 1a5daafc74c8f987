//! One file call in progress, and the steps that many calls share.

use std::path::Path;
use std::sync::Arc;

use rustix::fs::FileType;
use rustix::io::Errno;

use super::arguments::{At, Subject};
use super::descriptors::description::{Description, Host, Kind, Object};
use super::descriptors::table::FdTable;
use super::paths::beneath::identity;
use super::paths::distribution::is_system_library;
use super::paths::grants::{Reach, SCRATCH, SHARED_MEMORY};
use super::paths::walk::{Dentry, Last, MAX_PATH, Target, Walk, WalkError};
use super::{Files, Record};
use crate::Refusal;
use crate::memory::GuestMemory;
use crate::monitor::syscall::{Reply, Stall, Syscall, Wait};
use crate::monitor::threads::ThreadGroup;

/// The parts of the monitor that the file calls borrow.
pub(in crate::monitor) struct Request<'a, M> {
    pub files: &'a mut Files,
    pub call: &'a mut Syscall,
    pub group: &'a mut ThreadGroup,
    pub memory: &'a mut M,
    pub record: &'a mut Record,
}

/// What a call wants a path for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Read,
    /// To change or remove what is there.
    Write,
    /// To put a regular file there, whatever is there now.
    Create,
    /// To make a directory, a link or a FIFO where there is nothing.
    MakeEntry,
    /// The loader is looking for a library. The walk may end at an entry that is not visible.
    Search,
}

impl<M: GuestMemory> Request<'_, M> {
    pub fn table(&self) -> &FdTable {
        &self.files.state.table
    }

    pub fn table_mut(&mut self) -> &mut FdTable {
        &mut self.files.state_mut().table
    }

    pub fn descriptor_limit(&self) -> usize {
        self.group.limits.of(libc::RLIMIT_NOFILE) as usize
    }

    /// The lowest free descriptor from `from` up. Ask before doing what could not be undone.
    pub fn free_number(&mut self, from: usize) -> Result<usize, Errno> {
        let number = self.table().lowest_free(from);
        if number >= self.descriptor_limit() || self.table().open_files() >= self.files.max_open {
            self.record.refuse(Refusal::Limit("max_descriptors"));
            return Err(Errno::MFILE);
        }
        Ok(number)
    }

    /// Gives the guest a new descriptor. Of the call's `flags`, only `O_CLOEXEC` counts.
    pub fn install(&mut self, description: Description, flags: i32) -> Reply {
        let number = self.free_number(0)?;
        self.table_mut().install(number, description, flags & libc::O_CLOEXEC != 0);
        Ok(number as u64)
    }

    /// Gives the guest two new descriptors or none, and stores their numbers at `address`.
    pub fn install_pair(&mut self, pair: [Description; 2], flags: i32, address: u64) -> Reply {
        let first = self.free_number(0)?;
        let second = self.free_number(first + 1)?;
        self.memory.write_value(address, &[first as i32, second as i32])?;
        for (number, description) in [first, second].into_iter().zip(pair) {
            self.table_mut().install(number, description, flags & libc::O_CLOEXEC != 0);
        }
        Ok(0)
    }

    pub fn read_path(&self, address: u64) -> Result<Vec<u8>, Stall> {
        Ok(self.memory.read_c_string(address, MAX_PATH)?.ok_or(Errno::NAMETOOLONG)?)
    }

    pub fn resolve(&mut self, at: At, last: Last, intent: Intent) -> Result<Target, Stall> {
        let text = self.read_path(at.1)?;
        Ok(self.resolve_text(at.0, &text, last, intent)?)
    }

    pub fn resolve_text(
        &mut self,
        directory: i32,
        text: &[u8],
        last: Last,
        intent: Intent,
    ) -> Result<Target, Errno> {
        let start = match text.first() {
            None => return Err(Errno::NOENT),
            Some(b'/') => Path::new("/").into(),
            Some(_) => self.directory_path(directory)?,
        };
        // After `execve` the guest chooses the search path, so the search must obey the grants.
        let is_guests_search = intent == Intent::Search && self.files.state.successor.is_some();
        let sees_all = intent == Intent::Search && !is_guests_search;
        match Walk::new(self.files, self.group, &start, text, sees_all).finish(last) {
            Ok(Target::Dentry(dentry)) if self.takes_temporary(&dentry, intent) => {
                self.temporary(dentry)
            }
            Ok(Target::Dentry(dentry)) => {
                self.note_lookup(&dentry, last, intent, is_guests_search);
                Ok(Target::Dentry(dentry))
            }
            Ok(target) => Ok(target),
            Err(WalkError::Unseen(path, dentry)) => match dentry.map(|dentry| *dentry) {
                Some(dentry) if is_guests_search && is_system_library(&dentry.path) => {
                    Ok(Target::Dentry(dentry))
                }
                // The loader is given the host's search path, and checks that its directories exist.
                Some(dentry) if is_guests_search && is_searched(&dentry) => {
                    Ok(Target::Dentry(dentry))
                }
                Some(dentry) if self.takes_temporary(&dentry, intent) => self.temporary(dentry),
                Some(dentry) if self.is_other_end(&dentry) => {
                    Ok(Target::Dentry(Dentry { reach: Reach::Write, ..dentry }))
                }
                dentry => match dentry.as_ref().and_then(|dentry| self.own_terminal(dentry)) {
                    Some(fd) => Ok(Target::Descriptor(fd)),
                    None => Err(self.refuse_unseen(&path, dentry, intent)),
                },
            },
            Err(WalkError::NotGenerated(path)) => {
                if !self.call.from_loader {
                    self.unsupported(format!("using {path:?}"), Errno::NOENT);
                }
                Err(Errno::NOENT)
            }
            Err(WalkError::Failed(errno @ (Errno::MFILE | Errno::NFILE | Errno::INTR))) => {
                Err(errno)
            }
            Err(WalkError::Failed(Errno::BADF)) => {
                let what = "a grant that the host has closed, and that has moved since: load again";
                self.record.miss_grant(crate::Refusal::Unsupported(what.into()));
                Err(Errno::BADF)
            }
            Err(WalkError::Failed(_)) if is_guests_search => Err(Errno::NOENT),
            Err(WalkError::Failed(errno)) => Err(errno),
        }
    }

    /// True if a program that has no grant for `/tmp` or `/dev/shm` is about to make a file there.
    fn takes_temporary(&self, dentry: &Dentry, intent: Intent) -> bool {
        let is_shared_memory =
            dentry.path.starts_with(SHARED_MEMORY) && self.files.grants.has_own_shared_memory();
        let tmp = Path::new(if is_shared_memory { SHARED_MEMORY } else { SCRATCH });
        self.files.grants.scratch_parent.is_some()
            && match intent {
                Intent::Create | Intent::MakeEntry => {
                    dentry.reach == Reach::Ungranted && dentry.path.parent() == Some(tmp)
                }
                Intent::Write => dentry.reach == Reach::Passage && dentry.path == tmp,
                Intent::Read | Intent::Search => false,
            }
    }

    fn temporary(&mut self, hosts: Dentry) -> Result<Target, Errno> {
        if hosts.reach == Reach::Ungranted && hosts.found.is_some() {
            self.report(Refusal::Write, &hosts.path);
        }
        let dentry = Dentry::on(self.files.scratch_route(&hosts.path)?, &hosts.path)?;
        Ok(Target::Dentry(Dentry { trailing_slash: hosts.trailing_slash, ..dentry }))
    }

    /// The descriptor of a given terminal that this entry names. `ttyname` checks such a path.
    fn own_terminal(&self, dentry: &Dentry) -> Option<i32> {
        let found =
            dentry.found.as_ref().filter(|it| it.file_type() == FileType::CharacterDevice)?;
        let is_it = |host: Host| {
            rustix::fs::fstat(&host.fd).is_ok_and(|status| identity(&status) == found.identity)
        };
        let mut own = self.table().iter().filter(|_| dentry.reach != Reach::Hidden);
        own.find(|(_, open)| open.behind().is_ok_and(|host| host.is_some_and(is_it))).map(|it| it.0)
    }

    pub fn directory_path(&mut self, fd: i32) -> Result<Arc<Path>, Errno> {
        if fd == libc::AT_FDCWD {
            return self.files.working_directory();
        }
        match self.table().get(fd)?.object.clone() {
            Object::Generated(file) if file.is_directory() => Ok(file.path.as_path().into()),
            Object::Host(host) if host.kind == Kind::Directory && host.is_given() => {
                Err(self.unsupported("a path that starts at a given descriptor", Errno::ACCESS))
            }
            Object::Host(host) if host.kind == Kind::Directory => self.files.path_of(&host),
            _ => Err(Errno::NOTDIR),
        }
    }

    /// Finds a file that exists, for a call that does not open it.
    pub fn find(&mut self, subject: Subject, intent: Intent) -> Result<Object, Stall> {
        let (At(directory, address), flags) = match subject {
            Subject::Descriptor(fd) => return Ok(self.table().get(fd)?.object.clone()),
            Subject::Path(at, flags) => (at, flags),
        };
        let may_be_empty = flags & libc::AT_EMPTY_PATH != 0;
        let text = if may_be_empty && address == 0 { Vec::new() } else { self.read_path(address)? };
        let last =
            if flags & libc::AT_SYMLINK_NOFOLLOW == 0 { Last::Follow } else { Last::NoFollow };
        let target = match (may_be_empty && text.is_empty(), directory) {
            (true, libc::AT_FDCWD) => self.resolve_text(directory, b".", last, intent)?,
            (true, fd) => Target::Descriptor(fd),
            (false, _) => self.resolve_text(directory, &text, last, intent)?,
        };
        Ok(match target {
            Target::Descriptor(fd) => self.table().get(fd)?.object.clone(),
            Target::Device(device) => Object::Device(device),
            Target::Generated(file) => Object::Generated(file),
            Target::Dentry(dentry) => match dentry.into_handle()? {
                // The loader checks that the directories of its search path exist, and no more.
                host if host.kind != Kind::Directory
                    && host.name().is_some_and(|name| !name.reach.is_visible()) =>
                {
                    Err(Errno::NOENT)?
                }
                host => Object::Host(host),
            },
        })
    }
}

/// True for a directory in the host's `LD_LIBRARY_PATH` that the policy does not hide.
fn is_searched(dentry: &Dentry) -> bool {
    let search_path = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    dentry.reach == Reach::Ungranted
        && dentry.file_type() == Some(FileType::Directory)
        && std::env::split_paths(&search_path)
            .any(|it| it.canonicalize().is_ok_and(|it| it == dentry.path))
}

/// Lets the scheduler look at deadlines and other threads, and then goes on with the call.
pub fn again_at_once() -> Stall {
    Wait::a_moment().into()
}

/// A short sleep, for what cannot be polled, such as a lock or the other end of a FIFO.
pub fn again_soon() -> Stall {
    Wait::a_little().into()
}

/// Refuses flags other than the `known` ones.
pub fn only(flags: i32, known: i32) -> Result<i32, Errno> {
    if flags & !known == 0 { Ok(flags) } else { Err(Errno::INVAL) }
}

/// An offset or a length, which a guest passes as a signed number.
pub fn non_negative(value: u64) -> Result<u64, Errno> {
    i64::try_from(value).map(|_| value).map_err(|_| Errno::INVAL)
}
