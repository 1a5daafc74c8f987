//! A domain's private `/tmp`.

use std::ffi::{CStr, CString, OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use cofferdam_os::descriptor::Descriptor;
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::Pid;

use super::beneath;

pub struct Scratch {
    pub directory: Arc<Descriptor>,
    parent: Arc<Descriptor>,
    name: String,
    host_root: Arc<Descriptor>,
    /// A forked child must not remove the directory from under its parent.
    owner: Pid,
}

impl Scratch {
    pub fn create(parent: &Arc<Descriptor>, host_root: &Arc<Descriptor>) -> Result<Self, Errno> {
        let name = fresh_name()?;
        rustix::fs::mkdirat(parent, &name, Mode::RWXU)?;
        let directory = beneath::directory(parent, Path::new(&name)).inspect_err(|_| {
            let _ = rustix::fs::unlinkat(parent, &name, AtFlags::REMOVEDIR);
        })?;
        Ok(Self {
            directory: Descriptor::shared(directory),
            parent: Arc::clone(parent),
            name,
            host_root: Arc::clone(host_root),
            owner: rustix::process::getpid(),
        })
    }

    pub fn has(&self, name: &OsStr) -> bool {
        rustix::fs::statat(&self.directory, name, AtFlags::SYMLINK_NOFOLLOW).is_ok()
    }

    pub fn any_entry(&self) -> Result<Option<CString>, Errno> {
        names(&self.directory)?.next().transpose()
    }

    /// The names at the top, each with whether it is a regular file.
    pub fn entries(&self) -> impl Iterator<Item = (OsString, bool)> {
        names(&self.directory).into_iter().flatten().map_while(Result::ok).map(|name| {
            let status = rustix::fs::statat(&self.directory, &name, AtFlags::SYMLINK_NOFOLLOW);
            let is_regular = status.is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file());
            (OsStr::from_bytes(name.as_bytes()).into(), is_regular)
        })
    }

    /// The guest chose the tree's depth and modes, so this does not recurse: it moves what is two
    /// levels down up to the top, until nothing is left.
    fn remove(&self) -> Result<(), Errno> {
        while self.any_entry()?.is_some() {
            for name in names(&self.directory)? {
                let name = name?;
                let Some(inner) = self.unlink_or_enter(&self.directory, &name)? else { continue };
                for child in names(&inner)? {
                    let child = child?;
                    if self.unlink_or_enter(&inner, &child)?.is_some() {
                        rustix::fs::renameat(&inner, &child, &self.directory, fresh_name()?)?;
                    }
                }
            }
        }
        rustix::fs::unlinkat(&self.parent, &self.name, AtFlags::REMOVEDIR)
    }

    /// Removes an entry, unless it is a directory with contents: that is made usable and returned.
    fn unlink_or_enter(&self, parent: &OwnedFd, name: &CStr) -> Result<Option<OwnedFd>, Errno> {
        let removed = match rustix::fs::unlinkat(parent, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR),
            removed => removed,
        };
        if removed != Err(Errno::NOTEMPTY) {
            return removed.map(|()| None);
        }
        let inner = beneath::directory(parent, Path::new(OsStr::from_bytes(name.to_bytes())))?;
        // If this fails and it matters, the next step says so.
        let _ = beneath::change_mode(&self.host_root, &inner, Mode::RWXU);
        Ok(Some(inner))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.owner == rustix::process::getpid()
            && let Err(cause) = self.remove()
        {
            tracing::warn!(name = self.name, %cause, "cannot remove a scratch directory");
        }
    }
}

pub fn fresh_name() -> Result<String, Errno> {
    let mut random = [0; 16];
    rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
    Ok(format!("cofferdam-{:032x}", u128::from_ne_bytes(random)))
}

fn names(directory: &OwnedFd) -> Result<impl Iterator<Item = Result<CString, Errno>>, Errno> {
    let listing = beneath::open(directory, Path::new("."), OFlags::DIRECTORY, Mode::empty())?;
    let names = Dir::new(listing)?.map(|entry| Ok(entry?.file_name().to_owned()));
    Ok(names.filter(|name| !matches!(name.as_deref().map(CStr::to_bytes), Ok(b"." | b".."))))
}
