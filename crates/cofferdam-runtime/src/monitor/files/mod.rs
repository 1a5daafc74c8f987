//! Descriptors, paths and the system calls that use them.
//!
//! ```text
//!  Files ─┬─ Grants    fixed when the image is loaded, and shared by all of its domains
//!         ├─ State     descriptors, offsets, working directory, umask: shared with the
//!         │            checkpoint until the guest first changes one of them
//!         ├─ OwnFiles  the fields that are swapped when another process has its turn
//!         ├─ Locks     the domain's own, and never in a checkpoint
//!         └─ Scratch   likewise
//! ```
//!
//! | Folder | Job |
//! |---|---|
//! | `descriptors` | the table, open files, and their locks |
//! | `paths` | which file a path means, and whether the guest may reach it |
//! | `fs`, `io`, `events`, `net` | the handlers, which are methods of [`Request`] |
//! | `procfs` | the made-up `/proc` |
//!
//! Three rules hold throughout. No path from a guest is opened except through `beneath`.
//! No host call waits for a peer: it is tried without blocking, and answered with a `Wait`. And no
//! call changes a host descriptor in a way that another copy of the table could see.

pub(super) mod arguments;
mod descriptors;
mod events;
mod fs;
mod io;
mod load_record;
mod net;
mod own;
mod paths;
mod procfs;
mod request;
// The tests use the older calls, such as `open`, that only x86-64 has.
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use cofferdam_os::descriptor::Descriptor;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use self::descriptors::description::{Description, Device, Host, Kind, Object, Origin};
pub(super) use self::descriptors::held::HeldFile;
use self::descriptors::locks::Locks;
use self::descriptors::table::{DescriptionId, FdTable};
pub(super) use self::fs::exec::Runnable;
use self::fs::umask::OwnMask;
pub use self::load_record::LoadRecord;
use self::net::own_paths::OwnPaths;
pub(super) use self::own::OwnFiles;
pub(super) use self::paths::distribution::{is_system_library, take_indexing_time};
use self::paths::grants::{Grants, Reach};
use self::paths::routes::Entered;
use self::paths::scratch::Scratch;
use self::procfs::Generated;
pub(super) use self::request::Request;
use super::{Record, Role};
use crate::memory::SealedFile;
use crate::{Error, ErrorKind, Policy, Result};

/// One domain's view of the file system and the network.
pub struct Files {
    grants: Arc<Grants>,
    state: Arc<State>,
    /// The checkpoint's state, and how far each of its files has been written since.
    origin: Option<Arc<State>>,
    written: BTreeMap<DescriptionId, u64>,
    /// An upper bound on the kernel's memory for this guest. See `kernel_memory`.
    held: u64,
    /// The most unread data that a closed socket may have left with its peer.
    most_left_behind: u64,
    locks: Locks,
    scratch: Option<Scratch>,
    /// Like `scratch`, for a program's files in `/dev/shm`.
    shared_memory: Option<Scratch>,
    own_paths: OwnPaths,
    /// The files from `memfd_create`, which a mapping can keep alive.
    memory_files: Vec<Weak<Descriptor>>,
    /// Descriptors that the guest has sent to itself, and not yet received.
    in_flight: Vec<Description>,
    /// An `epoll` instance for the descriptors that have `O_ASYNC`.
    asynchronous: Option<Arc<Descriptor>>,
    has_signalfd: bool,
    /// How many files all processes together may have open.
    max_open: usize,
    foreground: Option<u32>,
    /// How many `inotify` watches the guest has added, and not removed.
    watches: u32,
    /// The generated file that was read last, and its text.
    last_generated: Option<(Arc<Generated>, Vec<u8>)>,
    /// The duplicates of the process's own standard streams, if those are the guest's to close.
    taken_over: Vec<Weak<Descriptor>>,
    /// What the dynamic loader gets in place of whatever is at this file's path now.
    offered: Option<Arc<SealedFile>>,
    /// Set during each load of an image that is loaded more than once. No checkpoint holds it.
    load_record: Option<Arc<LoadRecord>>,
}

/// All that a rollback puts back.
#[derive(Clone)]
struct State {
    table: FdTable,
    /// Until the guest sets its working directory and its umask, they are the host's.
    entered: Option<Entered>,
    umask: Option<OwnMask>,
    /// The program that has replaced the one that the host started.
    successor: Option<PathBuf>,
}

/// What a descriptor offers to `mmap`.
#[derive(Debug)]
pub enum Mappable {
    Zero,
    /// `path` is the file's name as the guest knows it. It is for reports, not for opening.
    File {
        file: Arc<Descriptor>,
        path: PathBuf,
        writable: bool,
    },
}

impl Files {
    /// Opens the policy's grants. `program` is the real path of the program being run, if any.
    pub fn new(policy: &Policy, role: Role, program: Option<&Path>) -> Result<Self> {
        let grants = Grants::open(policy, role, program)?;
        let mut table = FdTable::default();
        for number in 0..3 {
            let reaches_host = !policy.discards_output && !policy.is_private;
            table.install(number, Description::standard(number, reaches_host), false);
        }
        let mut give = |number: u16, file: &Arc<Descriptor>| -> Result<()> {
            let description = Description::given(number, file)
                .map_err(|cause| Error::system(&format!("inspect descriptor {number}"), cause))?;
            table.remove(number.into());
            table.install(number.into(), description, false);
            Ok(())
        };
        let mut taken_over = Vec::new();
        let own = [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()];
        let count = if role != Role::Owner {
            0
        } else if policy.discards_output {
            1
        } else {
            3
        };
        for (number, fd) in (0..count).zip(own) {
            let file = fd
                .try_clone_to_owned()
                .map_err(|cause| Error::system("pass on a standard stream", cause));
            let file = Descriptor::shared(file?);
            give(number, &file)?;
            taken_over.push(Arc::downgrade(&file));
        }
        policy.descriptors.iter().try_for_each(|(&number, file)| give(number, file))?;
        let state = State { table, entered: None, umask: None, successor: None };
        Ok(Self { taken_over, ..Self::around(Arc::new(grants), Arc::new(state)) })
    }

    fn around(grants: Arc<Grants>, state: Arc<State>) -> Self {
        Self {
            grants,
            origin: None,
            written: BTreeMap::new(),
            held: 0,
            most_left_behind: 0,
            state,
            locks: Locks::default(),
            scratch: None,
            shared_memory: None,
            own_paths: OwnPaths::default(),
            memory_files: Vec::new(),
            in_flight: Vec::new(),
            asynchronous: None,
            has_signalfd: false,
            max_open: usize::MAX,
            foreground: None,
            watches: 0,
            last_generated: None,
            taken_over: Vec::new(),
            offered: None,
            load_record: None,
        }
    }

    /// Freezes the present state, unless some of it lives in the kernel and cannot be copied.
    pub fn checkpoint(&self) -> Result<Self> {
        let refuse = |obstacle: String| {
            Err(Error::new(ErrorKind::Unsupported, format!("cannot checkpoint while {obstacle}")))
        };
        for (number, description) in self.state.table.iter() {
            if let Some(what) = description.obstacle_to_checkpoint() {
                return refuse(format!("descriptor {number} is {what}: close it first"));
            }
        }
        if self.memory_files.iter().any(|file| file.strong_count() > 0) {
            return refuse(
                "the guest has a file from memfd_create, or memory that it shared with a child: \
                 close and unmap it first"
                    .into(),
            );
        }
        if let Some(path) = self.locks.any_held() {
            return refuse(format!("the guest holds a lock on {path:?}: release it first"));
        }
        if let Some(scratch) = &self.scratch
            && let Some(name) =
                scratch.any_entry().map_err(|cause| Error::system("list /tmp", cause))?
        {
            return refuse(format!("the scratch directory holds {name:?}: remove it first"));
        }
        Ok(self.instantiate())
    }

    /// Makes an independent copy of a checkpoint, with no allocation and no system call.
    pub fn instantiate(&self) -> Self {
        let origin = Some(Arc::clone(&self.state));
        Self { origin, ..Self::around(Arc::clone(&self.grants), Arc::clone(&self.state)) }
    }

    /// What `mmap` of this descriptor would map.
    pub fn for_mapping(&self, fd: u64) -> Result<Mappable, Errno> {
        let description = self.state.table.usable(fd as i32)?;
        match &description.object {
            _ if !description.readable() => Err(Errno::ACCESS),
            Object::Device(Device::Zero) => Ok(Mappable::Zero),
            Object::Host(host) if host.kind == Kind::File => Ok(Mappable::File {
                file: Arc::clone(&host.fd),
                path: match &host.origin {
                    Origin::Named(name) => name.path.to_path_buf(),
                    _ => format!("/dev/fd/{}", fd as i32).into(),
                },
                writable: description.writable(),
            }),
            _ => Err(Errno::NODEV),
        }
    }

    pub fn is_generated(&self, fd: i32) -> bool {
        self.state.table.get(fd).is_ok_and(|open| matches!(open.object, Object::Generated(_)))
    }

    /// True if a descriptor leads out of the domain, to something other than a peer that the guest
    /// itself must serve.
    pub fn is_output(&self, fd: i32) -> bool {
        self.state.table.get(fd).is_ok_and(|open| match &open.object {
            Object::Host(host) => open.writable() && (host.is_given() || host.kind == Kind::File),
            Object::Standard(_) => true,
            Object::Device(_) | Object::Generated(_) => false,
        })
    }

    pub fn is_writing_a_file(&self) -> bool {
        let is_lasting = |host: &Host| host.name().is_some_and(|name| name.reach == Reach::Write);
        self.state
            .table
            .iter()
            .any(|(_, open)| open.writable() && open.host().is_some_and(is_lasting))
    }

    fn close(&mut self, fd: i32) -> Result<(), Errno> {
        let closed = self.state_mut().table.remove(fd).ok_or(Errno::BADF)?;
        self.locks.release_on_close(&closed, &self.state.table);
        closed.host().into_iter().for_each(|host| self.note_closing(host));
        let was_written = closed.writable();
        let Description { object: Object::Host(Host { fd, kind, .. }), watched_as, .. } = closed
        else {
            return Ok(());
        };
        drop(watched_as);
        let stream = self.taken_over.iter().position(|it| it.as_ptr() == Arc::as_ptr(&fd));
        let closed = match Arc::try_unwrap(fd) {
            Ok(last) => last.close(),
            Err(shared) if was_written && kind == Kind::File => {
                return shared.report_failed_writes();
            }
            Err(_) => return Ok(()),
        };
        // The other end must see the stream close. Standard error is still needed for reports.
        let null = || rustix::fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
        let _without_a_null_it_stays_open = match stream {
            Some(0) => null().and_then(rustix::stdio::dup2_stdin),
            Some(1) => null().and_then(rustix::stdio::dup2_stdout),
            _ => Ok(()),
        };
        closed
    }

    fn state_mut(&mut self) -> &mut State {
        Arc::make_mut(&mut self.state)
    }
}
