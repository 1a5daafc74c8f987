//! Loading an image a second time, with the same result whatever has become of its files.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cofferdam_os::descriptor::Descriptor;
use cofferdam_os::fork::OnceLock;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::Files;
use super::arguments::At;
use super::descriptors::description::{Description, Host, Kind, Name, Object, Origin};
use super::paths::grants::Reach;
use super::request::Request;
use crate::loader::Inputs;
use crate::memory::{GuestMemory, SealedFile};
use crate::monitor::syscall::{Reply, Stall};
use crate::policy::HostState;

/// All that an image's first load took from outside, for later loads on any thread to reuse.
pub struct LoadRecord {
    /// The grants and descriptors, before any guest had used them.
    files: Files,
    pub inputs: Inputs,
    pub host: OnceLock<Arc<HostState>>,
    is_complete: AtomicBool,
}

impl LoadRecord {
    pub fn complete(&self) {
        self.is_complete.store(true, Ordering::Release);
    }

    pub(super) fn is_complete(&self) -> bool {
        self.is_complete.load(Ordering::Acquire)
    }
}

impl Files {
    /// Records the load that is about to start.
    pub fn record_load(&mut self) -> Arc<LoadRecord> {
        let (inputs, host, is_complete) = Default::default();
        let load_record = LoadRecord { files: self.instantiate(), inputs, host, is_complete };
        self.load_record.insert(Arc::new(load_record)).clone()
    }

    pub fn load_record(&self) -> Option<&Arc<LoadRecord>> {
        self.load_record.as_ref()
    }

    pub fn offer_to_loader(&mut self, file: Arc<SealedFile>) {
        self.offered = Some(file);
    }

    pub fn replaying(load_record: &Arc<LoadRecord>) -> Self {
        Self { load_record: Some(load_record.clone()), ..load_record.files.instantiate() }
    }
}

impl<M: GuestMemory> Request<'_, M> {
    /// Records the file that the loader has `opened`. In a later load, replaces it with the
    /// recorded one if they differ.
    pub fn record_or_replay(
        &mut self,
        load_record: &LoadRecord,
        opened: Reply,
        at: At,
        flags: i32,
    ) -> Reply {
        let name = self.read_path(at.1)?;
        let found = match opened {
            Ok(fd) => self.table().get(fd as i32)?.host().filter(|host| host.kind == Kind::File),
            Err(Stall::Failed(errno)) if !matches!(errno, Errno::MFILE | Errno::NFILE) => None,
            Err(_) => return opened,
        };
        if !load_record.is_complete() {
            if let Some(host) = found {
                let path = host.name().map_or(Path::new(""), |name| &name.path);
                let copy = SealedFile::copy_of(host.fd.as_fd(), path).map_err(errno_of)?;
                load_record.inputs.remember(&name, copy);
            }
            return opened;
        }
        let expected = load_record.inputs.recall(&name);
        // The file itself is better than its copy, since the loader knows libraries by inode.
        if found.zip(expected.as_ref()).is_some_and(|(host, copy)| copy.is_copy_of(host.fd.as_fd()))
        {
            return opened;
        }
        opened.into_iter().try_for_each(|fd| self.files.close(fd as i32))?;
        self.open_copy(&*expected.ok_or(Errno::NOENT)?, flags)
    }

    pub fn open_copy(&mut self, copy: &SealedFile, flags: i32) -> Reply {
        let fd = Descriptor::shared(rustix::io::fcntl_dupfd_cloexec(copy, 0)?);
        let origin = Origin::Named(Name { path: copy.path.clone(), reach: Reach::Read });
        let object = Object::Host(Host { fd, kind: Kind::File, origin });
        self.install(Description::new(object, OFlags::RDONLY), flags)
    }
}

fn errno_of(cause: io::Error) -> Errno {
    Errno::from_io_error(&cause).unwrap_or(Errno::IO)
}
