//! Descriptors, paths and the system calls that use them.
//!
//! ```text
//!  Files ─┬─ Grants    fixed when the image is loaded, and shared by all of its domains
//!         ├─ State     descriptors, offsets, working directory, umask: shared with the
//!         │            checkpoint until the guest first changes one of them
//!         ├─ Locks     the domain's own, and never in a checkpoint
//!         └─ Scratch   likewise
//! ```
//!
//! Three rules hold throughout. No path from a guest reaches the kernel except through `beneath`.
//! No host call waits for a peer: it is tried without blocking, and answered with a `Wait`. And no
//! call changes a host descriptor in a way that another copy of the table could see.

mod attributes;
mod beneath;
mod blueprint;
mod buffers;
mod control;
mod description;
mod dispatch;
mod entries;
mod epoll;
mod exec;
mod grants;
mod locks;
mod messages;
mod noting;
mod open;
mod poll;
mod record;
mod request;
mod scratch;
mod sockets;
mod status;
mod table;
// They use the older calls, such as `open`, that only x86-64 has.
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
mod transfer;
mod walk;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;

pub(crate) use self::blueprint::Blueprint;
use self::description::{Description, Device, Kind, Object, Origin};
pub(super) use self::exec::is_system_library;
use self::grants::Grants;
use self::locks::Locks;
pub(crate) use self::record::Record;
use self::request::Request;
use self::scratch::Scratch;
use self::table::Table;
use super::Process;
use super::syscall::{Reply, Stall, Syscall};
use crate::memory::{GuestMemory, SealedFile};
use crate::{Error, ErrorKind, Policy, Result};

/// One domain's view of the file system and the network.
pub(crate) struct Files {
    grants: Arc<Grants>,
    state: Arc<State>,
    locks: Locks,
    scratch: Option<Scratch>,
    /// What the dynamic loader gets in place of whatever is at this file's path now.
    pub offered: Option<Arc<SealedFile>>,
    /// While an image is loaded that will have to be loaded again. No checkpoint holds it.
    pub blueprint: Option<Arc<Blueprint>>,
}

/// All that a rollback puts back.
#[derive(Clone)]
struct State {
    table: Table,
    working_directory: Arc<Path>,
    umask: u32,
    /// The program that has replaced the one that the host started.
    successor: Option<PathBuf>,
}

/// What a descriptor offers to `mmap`.
#[derive(Debug)]
pub(crate) enum Mappable {
    Zero,
    /// `path` is the file's name as the guest knows it. It is for reports, not for opening.
    File {
        file: Arc<OwnedFd>,
        path: PathBuf,
        writable: bool,
    },
}

impl Files {
    /// Opens the policy's grants. `program` is the real path of the program being run, if any.
    pub fn new(policy: &Policy, program: Option<&Path>) -> Result<Self> {
        let working_directory = std::env::current_dir().unwrap_or_else(|_| "/".into());
        let grants = Grants::open(policy, program, &working_directory)?;

        let mut table = Table::default();
        for number in 0..3 {
            table.install(number, Description::standard(number), false);
        }
        for (&number, file) in &policy.descriptors {
            let description = Description::given(number, file)
                .map_err(|cause| Error::system(&format!("inspect descriptor {number}"), cause))?;
            table.remove(number.into());
            table.install(number.into(), description, false);
        }

        let umask = host_umask().unwrap_or(0o022);
        let state =
            State { table, working_directory: working_directory.into(), umask, successor: None };
        Ok(Self {
            grants: Arc::new(grants),
            state: Arc::new(state),
            locks: Locks::default(),
            scratch: None,
            offered: None,
            blueprint: None,
        })
    }

    /// Answers `call`, unless it is not about files.
    pub(super) fn serve(
        &mut self,
        call: &mut Syscall,
        process: &mut Process,
        memory: &mut impl GuestMemory,
        record: &mut Record,
    ) -> Option<Reply> {
        match (Request { files: self, call, process, memory, record }).dispatch()? {
            // The signal was the host's or the watchdog's, so the guest must not hear of it.
            Err(Stall::Failed(Errno::INTR)) => Some(Err(request::again_at_once())),
            reply => Some(reply),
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
        Self {
            grants: Arc::clone(&self.grants),
            state: Arc::clone(&self.state),
            locks: Locks::default(),
            scratch: None,
            offered: None,
            blueprint: None,
        }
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

    /// The guest's `RLIMIT_NOFILE`.
    pub fn descriptor_limit(&self) -> u64 {
        self.grants.descriptor_limit as u64
    }

    fn close(&mut self, fd: i32) {
        if let Some(closed) = self.state_mut().table.remove(fd) {
            self.locks.release_on_close(&closed, &self.state.table);
        }
    }

    fn state_mut(&mut self) -> &mut State {
        Arc::make_mut(&mut self.state)
    }
}

/// The `umask` call cannot read the mask without changing it under the host's other threads.
fn host_umask() -> Option<u32> {
    let status = std::fs::read("/proc/self/status").ok()?;
    let status = String::from_utf8_lossy(&status);
    let digits = status.lines().find_map(|line| line.strip_prefix("Umask:"))?;
    u32::from_str_radix(digits.trim(), 8).ok()
}
