//! One system call in progress, and the steps that many calls share.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::description::{Description, Host, Kind, Name, Object};
use super::exec::is_system_library;
use super::grants::Reach;
use super::table::Table;
use super::walk::{Last, MAX_PATH, Stop, Target, Walk};
use super::{Files, Record};
use crate::Refusal;
use crate::memory::GuestMemory;
use crate::monitor::Process;
use crate::monitor::syscall::{Reply, Stall, Syscall, Wait};

pub(super) struct Request<'a, M> {
    pub files: &'a mut Files,
    pub call: &'a mut Syscall,
    pub process: &'a mut Process,
    pub memory: &'a mut M,
    pub record: &'a mut Record,
}

/// A path argument: the address of its text, and the directory that it is relative to.
#[derive(Clone, Copy)]
pub(super) struct At(pub i32, pub u64);

/// The file that a call is about.
#[derive(Clone, Copy)]
pub(super) enum Subject {
    Descriptor(i32),
    /// With the call's `AT_` flags.
    Path(At, i32),
}

/// What a call wants a path for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Intent {
    Read,
    Write,
    /// The loader is looking for a library. The walk may end in a hidden place.
    Search,
}

impl<M: GuestMemory> Request<'_, M> {
    pub fn table(&self) -> &Table {
        &self.files.state.table
    }

    pub fn table_mut(&mut self) -> &mut Table {
        &mut self.files.state_mut().table
    }

    /// The lowest free descriptor from `from` up. Ask before doing what could not be undone.
    pub fn free_number(&mut self, from: usize) -> Result<usize, Errno> {
        let number = self.table().lowest_free(from);
        if number >= self.files.grants.descriptor_limit {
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
        for description in pair {
            self.install(description, flags)?;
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
            Some(b'/') => Arc::clone(&self.files.state.working_directory),
            Some(_) => self.directory_path(directory)?,
        };
        // After `execve` it is the guest that says where to search, so it must not find just anything.
        let is_guests_search = intent == Intent::Search && self.files.state.successor.is_some();
        match Walk::new(self.files, &start, text, intent == Intent::Search).finish(last) {
            Ok(Target::Place(place))
                if is_guests_search
                    && place.reach == Reach::Hidden
                    && !is_system_library(&place.path) =>
            {
                self.record.refuse(Refusal::Read(place.path));
                Err(Errno::NOENT)
            }
            Err(Stop::Failed(errno))
                if is_guests_search
                    && !matches!(errno, Errno::MFILE | Errno::NFILE | Errno::INTR) =>
            {
                Err(Errno::NOENT)
            }
            Ok(Target::Descriptor(fd)) if self.table().get(fd).is_err() => Err(Errno::NOENT),
            Ok(Target::Place(place)) => {
                self.note_arrival(&place, last, intent, is_guests_search);
                Ok(Target::Place(place))
            }
            Ok(target) => Ok(target),
            Err(Stop::Failed(errno)) => Err(errno),
            Err(Stop::Hidden(path)) => {
                let errno = self.deny(path, intent);
                // To a reader it is not there, so that a search along a path goes on past it.
                Err(if intent == Intent::Read { Errno::NOENT } else { errno })
            }
            Err(Stop::Procfs(_)) if self.call.from_loader => Err(Errno::NOENT),
            Err(Stop::Procfs(path)) => {
                Err(self.unsupported(format!("using {path:?} on procfs"), Errno::ACCESS))
            }
        }
    }

    pub fn directory_path(&mut self, fd: i32) -> Result<Arc<Path>, Errno> {
        if fd == libc::AT_FDCWD {
            return Ok(Arc::clone(&self.files.state.working_directory));
        }
        let host = self.table().get(fd)?.host().filter(|host| host.kind == Kind::Directory);
        match host.ok_or(Errno::NOTDIR)?.name() {
            Some(name) => Ok(Arc::clone(&name.path)),
            None => {
                Err(self.unsupported("a path that starts at a given descriptor", Errno::ACCESS))
            }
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
            Target::Generated(host) => Object::Host(host),
            Target::Place(place) => match place.into_handle()? {
                // The loader checks that the directories of its search path exist, and no more.
                host if host.kind != Kind::Directory && is_hidden(&host) => Err(Errno::NOENT)?,
                host => Object::Host(host),
            },
        })
    }

    /// Refuses a path that a grant would allow.
    pub fn deny(&mut self, path: impl Into<PathBuf>, intent: Intent) -> Errno {
        self.record.refuse(match intent {
            Intent::Write => Refusal::Write(path.into()),
            _ if self.call.from_loader => return Errno::NOENT,
            _ => Refusal::Read(path.into()),
        });
        Errno::ACCESS
    }

    /// Refuses something that no grant would allow.
    pub fn unsupported(
        &mut self,
        what: impl Into<std::borrow::Cow<'static, str>>,
        errno: Errno,
    ) -> Errno {
        self.record.refuse(Refusal::Unsupported(what.into()));
        errno
    }
}

fn is_hidden(host: &Host) -> bool {
    matches!(host.name(), Some(Name { reach: Reach::Hidden, .. }))
}

/// Lets the scheduler look at deadlines and other threads, and then goes on with the call.
pub(super) fn again_at_once() -> Stall {
    again_after(Duration::ZERO)
}

/// For what cannot be polled, such as a lock or the other end of a FIFO.
pub(super) fn again_soon() -> Stall {
    again_after(Duration::from_millis(2))
}

fn again_after(delay: Duration) -> Stall {
    Wait { until: Some(Instant::now() + delay), restartable: true, ..Wait::default() }.into()
}

/// Refuses flags other than the `known` ones.
pub(super) fn only(flags: i32, known: i32) -> Result<i32, Errno> {
    if flags & !known == 0 { Ok(flags) } else { Err(Errno::INVAL) }
}

/// An offset or a length, which a guest passes as a signed number.
pub(super) fn non_negative(value: u64) -> Result<u64, Errno> {
    i64::try_from(value).map(|_| value).map_err(|_| Errno::INVAL)
}
