//! Making, moving and removing directory entries.
//!
//! Each call acts on one name in a parent that the walk opened, and none of them follows a link.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, Mode, RenameFlags};
use rustix::io::Errno;

use super::beneath::Pinned;
use super::description::{Host, Name, Object, Origin};
use super::request::{At, Intent, Request, only};
use super::walk::{Last, MAX_PATH, Place, Target};
use crate::memory::GuestMemory;
use crate::monitor::syscall::{Reply, Stall};

impl<M: GuestMemory> Request<'_, M> {
    pub fn make_directory(&mut self, at: At, mode: u32) -> Reply {
        let (place, mode) = (self.vacancy(at, FileType::Directory)?, self.creation_mode(mode));
        rustix::fs::mkdirat(&place.parent, &place.name, mode)?;
        self.settle_mode(&place, FileType::Directory, mode)
    }

    pub fn make_node(&mut self, at: At, mode: u32) -> Reply {
        let file_type = match mode & libc::S_IFMT {
            0 | libc::S_IFREG => FileType::RegularFile,
            libc::S_IFIFO => FileType::Fifo,
            _ => return Err(self.unsupported("making a device node", Errno::PERM).into()),
        };
        let (place, mode) = (self.vacancy(at, file_type)?, self.creation_mode(mode));
        rustix::fs::mknodat(&place.parent, &place.name, file_type, mode, 0)?;
        self.settle_mode(&place, file_type, mode)
    }

    fn settle_mode(&self, place: &Place, file_type: FileType, mode: Mode) -> Reply {
        if let Ok(made) = Pinned::new(&place.parent, &place.name)
            && made.file_type() == file_type
        {
            self.undo_host_umask(&made.fd, made.mode, mode);
        }
        Ok(0)
    }

    pub fn make_symlink(&mut self, target: u64, at: At) -> Reply {
        let target = self.read_path(target)?;
        let place = self.vacancy(at, FileType::Symlink)?;
        rustix::fs::symlinkat(target, &place.parent, &place.name)?;
        Ok(0)
    }

    /// The old name must be writable too, or the new one would be a way to change its file.
    pub fn make_link(&mut self, old: At, new: At, flags: i32) -> Reply {
        let follows = only(flags, libc::AT_SYMLINK_FOLLOW | libc::AT_EMPTY_PATH)?
            & libc::AT_SYMLINK_FOLLOW
            != 0;
        let (old, file_type) =
            self.occupant(old, if follows { Last::Follow } else { Last::Entry })?;
        let new = self.vacancy(new, file_type)?;
        rustix::fs::linkat(&old.parent, &old.name, &new.parent, &new.name, AtFlags::empty())?;
        Ok(0)
    }

    pub fn remove(&mut self, at: At, flags: i32) -> Reply {
        let flags = AtFlags::from_bits_retain(only(flags, libc::AT_REMOVEDIR)? as u32);
        let (place, _) = self.occupant(at, Last::Entry)?;
        if place.dotted {
            return Err(if flags.is_empty() { Errno::ISDIR } else { Errno::INVAL }.into());
        }
        rustix::fs::unlinkat(&place.parent, &place.name, flags)?;
        Ok(0)
    }

    pub fn rename(&mut self, old: At, new: At, flags: i32) -> Reply {
        // The remaining flag, `RENAME_WHITEOUT`, would leave a device node behind.
        let flags = only(flags, (libc::RENAME_NOREPLACE | libc::RENAME_EXCHANGE) as i32)?;
        let flags = RenameFlags::from_bits_retain(flags as u32);
        let exchanges = flags.contains(RenameFlags::EXCHANGE);

        let (old, file_type) = self.occupant(old, Last::Entry)?;
        let new = self.entry(new, Last::Entry)?;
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
        rustix::fs::renameat_with(&old.parent, &old.name, &new.parent, &new.name, flags)?;
        self.follow_rename(&old, &new, exchanges);
        Ok(0)
    }

    /// Open files and the working directory are known by their paths, which have just changed.
    fn follow_rename(&mut self, old: &Place, new: &Place, exchanged: bool) {
        let moved = |path: &Path, from: &Place, to: &Place| {
            let rest = path.strip_prefix(&from.path).ok()?;
            let path: PathBuf = to.path.components().chain(rest.components()).collect();
            (path.as_os_str().as_bytes().len() <= MAX_PATH)
                .then(|| Name { path: Arc::from(path), reach: to.reach })
        };
        let renamed = |path: &Path| {
            moved(path, old, new).or_else(|| moved(path, new, old).filter(|_| exchanged))
        };
        let state = self.files.state_mut();
        if let Some(name) = renamed(&state.working_directory) {
            state.working_directory = name.path;
        }
        for open in state.table.descriptions_mut() {
            // A descriptor may be on an older file of that name, so it never gains reach.
            if let Object::Host(Host { origin: Origin::Named(name), .. }) = &mut open.object
                && name.reach.allows_writing()
                && let Some(new_name) = renamed(&name.path)
            {
                *name = new_name;
            }
        }
    }

    fn entry(&mut self, at: At, last: Last) -> Result<Place, Stall> {
        match self.resolve(at, last, Intent::Write)? {
            Target::Place(place) => Ok(place),
            Target::Device(_) | Target::Descriptor(_) | Target::Generated(_) => {
                Err(Errno::ACCESS.into())
            }
        }
    }

    /// An entry that exists, and that the guest may take away.
    fn occupant(&mut self, at: At, last: Last) -> Result<(Place, FileType), Stall> {
        let place = self.entry(at, last)?;
        let file_type = place.file_type().ok_or(Errno::NOENT)?;
        self.check_may_hold(&place, file_type)?;
        Ok((place, file_type))
    }

    /// A free name, at which the guest may make a file of this type.
    fn vacancy(&mut self, at: At, file_type: FileType) -> Result<Place, Stall> {
        let place = self.entry(at, Last::Entry)?;
        if place.found.is_some() {
            return Err(Errno::EXIST.into());
        }
        if place.trailing_slash && file_type != FileType::Directory {
            return Err(Errno::NOENT.into());
        }
        self.check_may_hold(&place, file_type)?;
        Ok(place)
    }

    /// The top of a grant is an entry of the directory above it, and a grant of one file is for a
    /// regular file.
    fn check_may_hold(&mut self, place: &Place, file_type: FileType) -> Result<(), Errno> {
        if !place.reach.allows_writing() {
            return Err(self.deny(&place.path, Intent::Write));
        }
        if place.name == Path::new(".") || (place.single_file && file_type != FileType::RegularFile)
        {
            return Err(self.deny(place.path.parent().unwrap_or(&place.path), Intent::Write));
        }
        self.note_change_of_entry(place);
        Ok(())
    }
}
