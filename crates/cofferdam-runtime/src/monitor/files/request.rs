//! One system call in progress, and the steps that many calls share.

use std::path::Path;
use std::sync::Arc;

use rustix::fs::FileType;
use rustix::io::Errno;

use super::beneath::identity;
use super::description::{Description, Host, Kind, Object};
use super::distribution::is_system_library;
use super::grants::{Reach, SCRATCH, SHARED_MEMORY};
use super::table::Table;
use super::walk::{Last, MAX_PATH, Place, Stop, Target, Walk};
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
    /// To change or remove what is there.
    Write,
    /// To put a regular file there, whatever is there now.
    Create,
    /// To make a directory, a link or a FIFO where there is nothing.
    MakeEntry,
    /// The loader is looking for a library. The walk may end in a place that is not visible.
    Search,
}

impl<M: GuestMemory> Request<'_, M> {
    pub fn table(&self) -> &Table {
        &self.files.state.table
    }

    pub fn table_mut(&mut self) -> &mut Table {
        &mut self.files.state_mut().table
    }

    pub fn descriptor_limit(&self) -> usize {
        self.process.limits.of(libc::RLIMIT_NOFILE) as usize
    }

    /// The lowest free descriptor from `from` up. Ask before doing what could not be undone.
    pub fn free_number(&mut self, from: usize) -> Result<usize, Errno> {
        let number = self.table().lowest_free(from);
        if number >= self.descriptor_limit() {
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
            Some(b'/') => Path::new("/").into(),
            Some(_) => self.directory_path(directory)?,
        };
        // After `execve` it is the guest that says where to search, so it must not find just anything.
        let is_guests_search = intent == Intent::Search && self.files.state.successor.is_some();
        let sees_all = intent == Intent::Search && !is_guests_search;
        match Walk::new(self.files, self.process, &start, text, sees_all).finish(last) {
            Ok(Target::Place(place)) if self.takes_temporary(&place, intent) => {
                self.temporary(place)
            }
            Ok(Target::Place(place)) => {
                self.note_arrival(&place, last, intent, is_guests_search);
                Ok(Target::Place(place))
            }
            Ok(target) => Ok(target),
            Err(Stop::Unseen(path, place)) => match place.map(|place| *place) {
                Some(place) if is_guests_search && is_system_library(&place.path) => {
                    Ok(Target::Place(place))
                }
                Some(place) if self.takes_temporary(&place, intent) => self.temporary(place),
                place => match place.as_ref().and_then(|place| self.own_terminal(place)) {
                    Some(fd) => Ok(Target::Descriptor(fd)),
                    None => Err(self.refuse_unseen(&path, place, intent)),
                },
            },
            Err(Stop::NotGenerated(path)) => {
                if !self.call.from_loader {
                    self.unsupported(format!("using {path:?}"), Errno::NOENT);
                }
                Err(Errno::NOENT)
            }
            Err(Stop::Failed(errno @ (Errno::MFILE | Errno::NFILE | Errno::INTR))) => Err(errno),
            Err(Stop::Failed(Errno::BADF)) => {
                let what = "a grant that the host has closed, and that has moved since: load again";
                self.record.miss_grant(crate::Refusal::Unsupported(what.into()));
                Err(Errno::BADF)
            }
            Err(Stop::Failed(_)) if is_guests_search => Err(Errno::NOENT),
            Err(Stop::Failed(errno)) => Err(errno),
        }
    }

    /// Whether a program that has no grant for `/tmp` or `/dev/shm` is about to make a file there.
    fn takes_temporary(&self, place: &Place, intent: Intent) -> bool {
        let is_shared_memory =
            place.path.starts_with(SHARED_MEMORY) && self.files.grants.has_own_shared_memory();
        let tmp = Path::new(if is_shared_memory { SHARED_MEMORY } else { SCRATCH });
        self.files.grants.scratch_parent.is_some()
            && match intent {
                Intent::Create | Intent::MakeEntry => {
                    place.reach == Reach::Ungranted && place.path.parent() == Some(tmp)
                }
                Intent::Write => place.reach == Reach::Passage && place.path == tmp,
                Intent::Read | Intent::Search => false,
            }
    }

    fn temporary(&mut self, hosts: Place) -> Result<Target, Errno> {
        if hosts.reach == Reach::Ungranted && hosts.found.is_some() {
            self.report(Refusal::Write, &hosts.path);
        }
        let place = Place::on(self.files.scratch_route(&hosts.path)?, &hosts.path)?;
        Ok(Target::Place(Place { trailing_slash: hosts.trailing_slash, ..place }))
    }

    /// A terminal that the guest was given is also its own by name, as `ttyname` checks.
    fn own_terminal(&self, place: &Place) -> Option<i32> {
        let found =
            place.found.as_ref().filter(|it| it.file_type() == FileType::CharacterDevice)?;
        let is_it = |host: Host| {
            rustix::fs::fstat(&host.fd).is_ok_and(|status| identity(&status) == found.identity)
        };
        let mut own = self.table().iter().filter(|_| place.reach != Reach::Hidden);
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
            Target::Place(place) => match place.into_handle()? {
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

/// Lets the scheduler look at deadlines and other threads, and then goes on with the call.
pub(super) fn again_at_once() -> Stall {
    Wait::a_moment().into()
}

/// For what cannot be polled, such as a lock or the other end of a FIFO.
pub(super) fn again_soon() -> Stall {
    Wait::a_little().into()
}

/// Refuses flags other than the `known` ones.
pub(super) fn only(flags: i32, known: i32) -> Result<i32, Errno> {
    if flags & !known == 0 { Ok(flags) } else { Err(Errno::INVAL) }
}

/// An offset or a length, which a guest passes as a signed number.
pub(super) fn non_negative(value: u64) -> Result<u64, Errno> {
    i64::try_from(value).map(|_| value).map_err(|_| Errno::INVAL)
}
