//! Telling a policy's recorder, if it has one, which grant each call has used.

use std::path::Path;

use rustix::fs::FileType;

use super::distribution::{is_dispensable, is_system_library};
use super::grants::{Reach, SCRATCH};
use super::walk::{Dentry, Last};
use crate::monitor::Role;
use crate::monitor::files::request::{Intent, Request};
use crate::policy::Use;

impl<M> Request<'_, M> {
    pub fn note(&self, how: Use, path: &Path) {
        let Some(recorder) = &self.files.grants.recorder else { return };
        if !is_dispensable(path) && (how == Use::Write || !self.needs_no_grant(path)) {
            recorder.note(how, path);
        }
    }

    /// Notes the entries that others have added to one of the distribution's directories.
    pub fn note_listing(&self, directory: &Path) {
        if self.files.grants.recorder.is_some() && self.needs_no_grant(directory) {
            let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
            let paths = entries.map(|entry| entry.path());
            let added = paths.filter(|path| !self.files.grants.distribution().names(path));
            added.for_each(|path| self.note(Use::Read, &path));
        }
    }

    fn needs_no_grant(&self, path: &Path) -> bool {
        // A listing of any other directory is only refused, so it is noted whole.
        let is_listed_whole =
            !path.starts_with("/usr") && !path.starts_with("/etc") && path.is_dir();
        !is_listed_whole
            && !self.files.grants.hides(path)
            && self.files.grants.distribution().has_end_of(path)
    }

    pub fn note_lookup(&self, dentry: &Dentry, last: Last, intent: Intent, is_guests_search: bool) {
        if self.files.grants.recorder.is_none()
            || !matches!(dentry.reach, Reach::Read | Reach::Write)
        {
            return;
        }
        match (intent, dentry.file_type()) {
            (Intent::Search, _) if !is_guests_search || is_system_library(&dentry.path) => {}
            (Intent::Read | Intent::Search, None) => {}
            (Intent::Read | Intent::Search, Some(FileType::Directory | FileType::Symlink)) => {
                self.note(Use::Look, &dentry.path);
            }
            (Intent::Read | Intent::Search, _) => self.note(Use::Read, &dentry.path),
            // The call may yet fail, as `mkdir -p` does for each directory that exists.
            _ if last == Last::Entry => self.note(Use::Look, &dentry.path),
            (_, Some(FileType::Symlink)) => self.note_change_of_entry(dentry),
            _ => self.note(Use::Write, &dentry.path),
        }
    }

    pub fn note_change_of_entry(&self, dentry: &Dentry) {
        let directory = dentry.path.parent().unwrap_or(&dentry.path);
        match self.files.grants.role != Role::Library && directory == Path::new(SCRATCH) {
            _ if dentry.reach != Reach::Write || is_dispensable(&dentry.path) => {}
            true => self.note(Use::Temporary, &dentry.path),
            false => self.note(Use::Write, directory),
        }
    }
}
