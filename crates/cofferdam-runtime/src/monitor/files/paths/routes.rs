//! From a canonical path to the directory that holds it, and from an open directory to its path.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_os::descriptor::Descriptor;
use rustix::fs::{AtFlags, FileType};
use rustix::io::Errno;

use super::beneath::{self, ON_PROCFS, PathHandle, identity};
use super::grants::{Reach, Route, SCRATCH, SHARED_MEMORY};
use super::scratch::Scratch;
use super::walk::Dentry;
use crate::monitor::Role;
use crate::monitor::files::Files;
use crate::monitor::files::descriptors::description::Host;
use crate::monitor::files::net::nscd;

/// A directory that the guest has entered, and where its host was at the time.
#[derive(Clone)]
pub struct Entered {
    pub directory: Host,
    pub instead_of: Arc<Path>,
}

impl Files {
    /// Opens the directory that holds a canonical path, and looks at what is there.
    pub(in crate::monitor::files) fn locate(&mut self, path: &Path) -> Result<Dentry, Errno> {
        if path.starts_with("/proc") {
            return Err(ON_PROCFS);
        }
        Dentry::on(self.route(path)?, path)
    }

    pub(in crate::monitor::files) fn route<'a>(
        &mut self,
        path: &'a Path,
    ) -> Result<Route<'a>, Errno> {
        if let Some(route) = self.grants.granted(path) {
            return Ok(route);
        }
        if let Some((own, rest)) =
            self.shared_memory.as_ref().zip(path.strip_prefix(SHARED_MEMORY).ok())
            && rest.iter().next().is_some_and(|top| own.has(top))
        {
            return self.scratch_route(path);
        }
        let hosts = self.hosts_directory();
        let Some(rest) =
            path.strip_prefix(SCRATCH).ok().filter(|_| self.grants.scratch_parent.is_some())
        else {
            return Ok(self.grants.ungranted(path, &hosts));
        };
        let is_in_scratch = match (rest.iter().next(), self.grants.replaces_tmp()) {
            (None, replaces_tmp) => replaces_tmp,
            (Some(top), true) => !self.grants.is_passage(&Path::new(SCRATCH).join(top), &hosts),
            (Some(top), false) => self.scratch.as_ref().is_some_and(|scratch| scratch.has(top)),
        };
        if is_in_scratch {
            self.scratch_route(path)
        } else {
            Ok(self.grants.ungranted(path, &hosts))
        }
    }

    pub(in crate::monitor::files) fn scratch_route<'a>(
        &mut self,
        path: &'a Path,
    ) -> Result<Route<'a>, Errno> {
        let (scratch, top) = match path.starts_with(SHARED_MEMORY) {
            true => (&mut self.shared_memory, SHARED_MEMORY),
            false => (&mut self.scratch, SCRATCH),
        };
        let scratch = match scratch {
            Some(scratch) => scratch,
            unmade => {
                let parent = self.grants.scratch_parent.as_ref().ok_or(Errno::ACCESS)?;
                unmade.insert(Scratch::create(&parent.directory, &self.grants.host_root)?)
            }
        };
        let rest = path.strip_prefix(top).map_err(|_| Errno::ACCESS)?;
        let base = Arc::clone(&scratch.directory);
        Ok(Route { reach: Reach::Scratch, base, rest, single_file: false })
    }

    /// Raises the reach of an entry that has no grant, if it is the distribution's.
    pub(in crate::monitor::files) fn admit_if_public(&self, dentry: &mut Dentry) {
        // Elsewhere, a directory above a grant is the user's own, and cannot be listed.
        let is_systems_passage = || {
            (dentry.path.starts_with("/usr") || dentry.path.starts_with("/etc"))
                && !self.grants.hides(&dentry.path)
                && dentry.path != *self.hosts_directory()
        };
        if (dentry.reach == Reach::Ungranted
            || (dentry.reach == Reach::Passage && is_systems_passage()))
            && dentry
                .found
                .as_ref()
                .is_some_and(|it| self.grants.distribution().has(&dentry.path, it))
        {
            dentry.reach = Reach::Public;
        }
        // Programs look for settings in their user's home, whose path the guest knows from `nscd`.
        if dentry.reach == Reach::Ungranted
            && dentry.file_type() == Some(FileType::Directory)
            && nscd::own_users().any(|user| user.dir.starts_with(&dentry.path))
        {
            dentry.reach = Reach::Passage;
        }
    }

    /// A library's working directory is its host's, wherever that moves.
    pub(in crate::monitor::files) fn hosts_directory(&self) -> Arc<Path> {
        let first = &self.grants.first_directory;
        match (self.grants.role == Role::Library).then(std::env::current_dir) {
            Some(Ok(now)) if now != **first && beneath::is_still_root(&self.grants.host_root) => {
                now.into()
            }
            _ => Arc::clone(first),
        }
    }

    /// The directory that the guest or its host entered last, as if they were one process.
    pub(in crate::monitor::files) fn working_directory(&mut self) -> Result<Arc<Path>, Errno> {
        let hosts = self.hosts_directory();
        match self.state.entered.clone() {
            Some(entered) if entered.instead_of == hosts => self.path_of(&entered.directory),
            Some(_) => {
                self.state_mut().entered = None;
                Ok(hosts)
            }
            None => Ok(hosts),
        }
    }

    /// Where a directory that the guest has opened is now, since others may have renamed it.
    pub(in crate::monitor::files) fn path_of(
        &mut self,
        directory: &Host,
    ) -> Result<Arc<Path>, Errno> {
        let known = &directory.name().ok_or(Errno::ACCESS)?.path;
        let wanted = identity(&rustix::fs::fstat(&directory.fd)?);
        let root = Arc::clone(&self.grants.host_root);
        let mut leads_there = |path: &Path| {
            let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
            let found =
                self.route(path).and_then(|it| rustix::fs::statat(&it.base, it.rest, flags));
            found.is_ok_and(|status| identity(&status) == wanted)
        };
        if leads_there(known) {
            return Ok(Arc::clone(known));
        }
        let moved =
            beneath::kernels_name(root, &directory.fd).ok().filter(|path| leads_there(path));
        moved.map(Arc::from).ok_or(Errno::NOENT)
    }
}

impl Dentry {
    pub fn on(Route { reach, base, rest, single_file }: Route, path: &Path) -> Result<Self, Errno> {
        let parent = match rest.parent().filter(|parent| !parent.as_os_str().is_empty()) {
            Some(parent) => Descriptor::shared(beneath::directory(&base, parent)?),
            None => base,
        };
        let name = PathBuf::from(rest.file_name().unwrap_or(".".as_ref()));
        let found = match PathHandle::new(&parent, &name) {
            Err(Errno::NOENT) => None,
            found => Some(found?),
        };
        let (path, trailing_slash, dotted) = (path.to_owned(), false, false);
        Ok(Self { path, reach, parent, name, found, single_file, trailing_slash, dotted })
    }
}
