//! What a guest is told of a path that it may not use, and what its host is told.
//!
//! The guest's answer never depends on whether an ungranted path exists. The host's does.

use std::borrow::Cow;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_os::io::check_access;
use rustix::fs::Access;
use rustix::io::Errno;

use super::distribution::is_dispensable;
use super::grants::{Reach, SCRATCH, SHARED_MEMORY};
use super::walk::Dentry;
use crate::Refusal;
use crate::monitor::files::Files;
use crate::monitor::files::request::{Intent, Request};
use crate::monitor::record::Record;
use crate::policy::spellings;

/// Where the host itself may not write, a denial is the native answer and needs no report.
fn host_may_write(file: &OwnedFd) -> bool {
    check_access(file.as_fd(), Access::WRITE_OK).is_ok()
}

impl<M> Request<'_, M> {
    /// Answers for a path that the guest cannot see. `dentry` is `None` if it has no directory.
    pub fn refuse_unseen(&mut self, path: &Path, dentry: Option<Dentry>, intent: Intent) -> Errno {
        if let Some(dentry) = dentry.filter(|dentry| dentry.reach != Reach::Hidden) {
            match (&dentry.found, intent) {
                (Some(found), Intent::Write | Intent::Create) if host_may_write(&found.fd) => {
                    self.report(Refusal::Write, &dentry.path);
                }
                (Some(_), _) => self.report(Refusal::Read, &dentry.path),
                (None, Intent::Create | Intent::MakeEntry) => {
                    self.deny_entry(&dentry, intent == Intent::Create);
                }
                (None, _) => {}
            }
        }
        let mut sees = |directory| {
            self.files.locate(directory).is_ok_and(|mut dentry| {
                self.files.admit_if_public(&mut dentry);
                dentry.reach.is_visible()
            })
        };
        match intent {
            Intent::Create | Intent::MakeEntry if path.parent().is_some_and(&mut sees) => {
                Errno::ACCESS
            }
            _ => Errno::NOENT,
        }
    }

    /// Refuses to open a path that the guest can see.
    pub fn deny_reading(&mut self, path: &Path, reach: Reach) -> Errno {
        match reach {
            // Python lists its working directory at each import.
            Reach::Passage if !self.files.grants.withholds_listing(path) => {
                self.record.refuse(Refusal::Read(path.into()));
            }
            _ => self.report(Refusal::Read, path),
        }
        Errno::ACCESS
    }

    /// Refuses to change a file that the guest can see.
    pub fn deny_writing(&mut self, path: &Path, file: &OwnedFd) -> Errno {
        if host_may_write(file) {
            self.report(Refusal::Write, path);
        }
        Errno::ACCESS
    }

    /// Refuses to make or remove an entry. A grant of the entry alone suits only a regular file.
    pub fn deny_entry(&mut self, dentry: &Dentry, is_regular: bool) -> Errno {
        let directory =
            dentry.path.parent().filter(|_| !is_regular && !is_dispensable(&dentry.path));
        self.deny_writing(directory.unwrap_or(&dentry.path), &dentry.parent)
    }

    /// Records a denial. It fails the call, unless programs do without the path.
    pub fn report(&mut self, refusal: fn(PathBuf) -> Refusal, path: &Path) {
        match () {
            // Until the guest chooses a program, the loader may open any library that it finds.
            _ if self.call.from_loader && self.files.state.successor.is_none() => {}
            _ if is_dispensable(path) => self.record.refuse(refusal(path.into())),
            _ => self.record.miss_grant(refusal(path.into())),
        }
    }

    /// Refuses something that no grant would allow.
    pub fn unsupported(&mut self, what: impl Into<Cow<'static, str>>, errno: Errno) -> Errno {
        self.record.refuse(Refusal::Unsupported(what.into()));
        errno
    }
}

impl Files {
    /// Lets the guest read one file, or pass through a directory, until a rollback undoes that.
    /// Returns false if the path is hidden or missing.
    pub fn admit(&mut self, path: &Path) -> std::io::Result<bool> {
        Arc::make_mut(&mut self.grants).admit(path)
    }

    /// True if the guest may read a file that exists. If a grant is missing, the call will fail.
    pub fn demand(&self, path: &Path, record: &mut Record) -> bool {
        let [entry, real] = spellings(path);
        let is_granted = self.grants.granted(&real).is_some();
        if !(is_granted || self.grants.hides(&entry) || self.grants.hides(&real)) {
            record.miss_grant(Refusal::Read(real));
        }
        is_granted
    }

    /// Names the missing grant, if a descriptor has failed to write for want of one.
    pub fn refuse_late(&self, fd: u64, record: &mut Record) -> Option<Errno> {
        let name =
            self.state.table.get(fd as i32).ok().filter(|it| it.awaits_grant)?.host()?.name()?;
        record.miss_grant(Refusal::Write(name.path.to_path_buf()));
        Some(Errno::ACCESS)
    }

    /// Reports the files that a program leaves in `/tmp` with no grant, since they would be lost.
    pub fn refuse_leftovers(&self, record: &mut Record) {
        for (scratch, top) in [(&self.scratch, SCRATCH), (&self.shared_memory, SHARED_MEMORY)] {
            let scratch = scratch.as_ref().filter(|_| !self.grants.replaces_tmp());
            for (name, is_regular) in scratch.iter().flat_map(|scratch| scratch.entries()) {
                let path = Path::new(top).join(name);
                if !is_dispensable(&path) {
                    record.miss_grant(Refusal::Write(if is_regular { path } else { top.into() }));
                }
            }
        }
    }
}
