//! Making, moving and removing directory entries.
//!
//! Each call acts on one name in a parent that the walk opened, and none of them follows a link.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, FileType, RenameFlags};
use rustix::io::Errno;

use super::umask::NewMode;
use crate::memory::GuestMemory;
use crate::monitor::files::arguments::At;
use crate::monitor::files::descriptors::description::{Host, Kind, Name, Object, Origin};
use crate::monitor::files::paths::beneath::PathHandle;
use crate::monitor::files::paths::walk::{Dentry, Last, MAX_PATH, Target};
use crate::monitor::files::request::{Intent, Request, only};
use crate::monitor::syscall::{Reply, Stall};

impl<M: GuestMemory> Request<'_, M> {
    pub fn make_directory(&mut self, at: At, mode: u32) -> Reply {
        let dentry = self.vacant_entry(at, FileType::Directory)?;
        let mode = self.new_mode(&dentry.parent, mode);
        rustix::fs::mkdirat(&dentry.parent, &dentry.name, mode.mode)?;
        self.settle_entry(&dentry, FileType::Directory, mode)
    }

    pub fn make_node(&mut self, at: At, mode: u32) -> Reply {
        let file_type = match mode & libc::S_IFMT {
            0 | libc::S_IFREG => FileType::RegularFile,
            libc::S_IFIFO => FileType::Fifo,
            _ => return Err(self.unsupported("making a device node", Errno::PERM).into()),
        };
        let dentry = self.vacant_entry(at, file_type)?;
        self.check_not_set_id(mode)?;
        let mode = self.new_mode(&dentry.parent, mode);
        rustix::fs::mknodat(&dentry.parent, &dentry.name, file_type, mode.mode, 0)?;
        self.settle_entry(&dentry, file_type, mode)
    }

    pub fn settle_entry(&self, dentry: &Dentry, file_type: FileType, mode: NewMode) -> Reply {
        if let Ok(made) = PathHandle::new(&dentry.parent, &dentry.name)
            && made.file_type() == file_type
        {
            self.settle_mode(&made.fd, made.mode, mode);
        }
        Ok(0)
    }

    pub fn make_symlink(&mut self, target: u64, at: At) -> Reply {
        let target = self.read_path(target)?;
        let dentry = self.vacant_entry(at, FileType::Symlink)?;
        rustix::fs::symlinkat(target, &dentry.parent, &dentry.name)?;
        Ok(0)
    }

    /// The old name must be writable too, or the new one would be a way to change its file.
    pub fn make_link(&mut self, old: At, new: At, flags: i32) -> Reply {
        let follows = only(flags, libc::AT_SYMLINK_FOLLOW | libc::AT_EMPTY_PATH)?
            & libc::AT_SYMLINK_FOLLOW
            != 0;
        let target = match self.read_path(old.1)?.is_empty() && flags & libc::AT_EMPTY_PATH != 0 {
            true => Target::Descriptor(old.0),
            false => {
                self.resolve(old, if follows { Last::Follow } else { Last::Entry }, Intent::Write)?
            }
        };
        let old = match target {
            Target::Descriptor(fd) => return self.link_descriptor(fd, new),
            Target::Dentry(dentry) => dentry,
            Target::Device(_) | Target::Generated(_) => return Err(Errno::XDEV.into()),
        };
        let file_type = old.file_type().ok_or(Errno::NOENT)?;
        self.check_may_hold(&old, file_type)?;
        let new = self.vacant_entry(new, file_type)?;
        rustix::fs::linkat(&old.parent, &old.name, &new.parent, &new.name, AtFlags::empty())?;
        Ok(0)
    }

    /// Links an open file, which is how one that was opened with `O_TMPFILE` gets a name.
    fn link_descriptor(&mut self, fd: i32, new: At) -> Reply {
        let file = self.table().get(fd)?.host().filter(|host| host.kind == Kind::File).cloned();
        let Some((file, name)) = file.as_ref().and_then(|file| Some((file, file.name()?))) else {
            return Err(self.unsupported("linking a file that has no grant", Errno::XDEV).into());
        };
        if !name.reach.allows_writing() {
            return Err(self.deny_writing(&name.path, &file.fd).into());
        }
        let (new, old) =
            (self.vacant_entry(new, FileType::RegularFile)?, self.path_for_kernel(file)?);
        rustix::fs::linkat(CWD, old, &new.parent, &new.name, AtFlags::SYMLINK_FOLLOW)?;
        Ok(0)
    }

    pub fn remove(&mut self, at: At, flags: i32) -> Reply {
        let flags = AtFlags::from_bits_retain(only(flags, libc::AT_REMOVEDIR)? as u32);
        let (dentry, _) = self.removable_entry(at)?;
        if dentry.dotted {
            return Err(if flags.is_empty() { Errno::ISDIR } else { Errno::INVAL }.into());
        }
        rustix::fs::unlinkat(&dentry.parent, &dentry.name, flags)?;
        Ok(0)
    }

    pub fn rename(&mut self, old: At, new: At, flags: i32) -> Reply {
        // The remaining flag, `RENAME_WHITEOUT`, would leave a device node behind.
        let flags = only(flags, (libc::RENAME_NOREPLACE | libc::RENAME_EXCHANGE) as i32)?;
        let flags = RenameFlags::from_bits_retain(flags as u32);
        let exchanges = flags.contains(RenameFlags::EXCHANGE);

        let (old, file_type) = self.removable_entry(old)?;
        let new = self.entry(new, Intent::Create)?;
        if flags.contains(RenameFlags::NOREPLACE) && new.found.is_some() {
            return Err(Errno::EXIST.into());
        }
        if old.dotted || new.dotted {
            return Err(Errno::BUSY.into());
        }
        if new.trailing_slash && file_type != FileType::Directory && !exchanges {
            return Err(Errno::NOTDIR.into());
        }
        self.check_may_hold(&new, file_type)?;
        if let Some(returning) = new.file_type().filter(|_| exchanges) {
            self.check_may_hold(&old, returning)?;
        }
        // What is hidden stays so only while it keeps its path.
        if [&old, &new].iter().any(|it| self.files.grants.hidden_within(&it.path).next().is_some())
        {
            return Err(self
                .unsupported("moving a directory with a hidden path in it", Errno::BUSY)
                .into());
        }
        rustix::fs::renameat_with(&old.parent, &old.name, &new.parent, &new.name, flags)?;
        self.follow_rename(&old, &new, exchanges);
        Ok(0)
    }

    /// Updates the paths by which open files and the working directory are known.
    fn follow_rename(&mut self, old: &Dentry, new: &Dentry, exchanged: bool) {
        let moved = |path: &Path, from: &Dentry, to: &Dentry| {
            let rest = path.strip_prefix(&from.path).ok()?;
            let path: PathBuf = to.path.components().chain(rest.components()).collect();
            (path.as_os_str().as_bytes().len() <= MAX_PATH)
                .then(|| Name { path: Arc::from(path), reach: to.reach })
        };
        let renamed = |path: &Path| {
            moved(path, old, new).or_else(|| moved(path, new, old).filter(|_| exchanged))
        };
        let state = self.files.state_mut();
        let open = state.table.descriptions_mut().filter_map(|open| match &mut open.object {
            Object::Host(host) => Some(host),
            _ => None,
        });
        for host in open.chain(state.entered.as_mut().map(|entered| &mut entered.directory)) {
            // A descriptor may be on an older file of that name, so it never gains reach.
            if let Host { origin: Origin::Named(name), .. } = host
                && name.reach.allows_writing()
                && let Some(new_name) = renamed(&name.path)
            {
                *name = new_name;
            }
        }
    }

    fn entry(&mut self, at: At, intent: Intent) -> Result<Dentry, Stall> {
        match self.resolve(at, Last::Entry, intent)? {
            Target::Dentry(dentry) => Ok(dentry),
            _ if intent == Intent::MakeEntry => Err(Errno::EXIST.into()),
            Target::Device(_) | Target::Descriptor(_) | Target::Generated(_) => {
                Err(Errno::ACCESS.into())
            }
        }
    }

    /// An entry that exists, and that the guest may take away.
    fn removable_entry(&mut self, at: At) -> Result<(Dentry, FileType), Stall> {
        let dentry = self.entry(at, Intent::Write)?;
        let file_type = dentry.file_type().ok_or(Errno::NOENT)?;
        self.check_may_hold(&dentry, file_type)?;
        Ok((dentry, file_type))
    }

    /// A free name, at which the guest may make a file of this type.
    fn vacant_entry(&mut self, at: At, file_type: FileType) -> Result<Dentry, Stall> {
        let dentry = self.entry(at, Intent::MakeEntry)?;
        if dentry.found.is_some() {
            return Err(Errno::EXIST.into());
        }
        if dentry.trailing_slash && file_type != FileType::Directory {
            return Err(Errno::NOENT.into());
        }
        self.check_may_hold(&dentry, file_type)?;
        Ok(dentry)
    }

    /// Checks that the guest may make or remove this entry. The top of a grant belongs to the
    /// directory above it, and a grant of one file is only for a regular file.
    fn check_may_hold(&mut self, dentry: &Dentry, file_type: FileType) -> Result<(), Errno> {
        let is_regular = file_type == FileType::RegularFile;
        if !dentry.reach.allows_writing()
            || dentry.name == Path::new(".")
            || (dentry.single_file && !is_regular)
        {
            return Err(self.deny_entry(dentry, is_regular));
        }
        if file_type == FileType::Symlink && self.files.grants.leads_to_cache(&dentry.path) {
            return Err(self.unsupported("changing a link that leads to the cache", Errno::BUSY));
        }
        self.note_change_of_entry(dentry);
        Ok(())
    }
}
