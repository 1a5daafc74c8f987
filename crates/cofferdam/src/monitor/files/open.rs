//! Opening files.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::attributes::SET_ID;
use super::beneath::{self, ON_PROCFS};
use super::description::{Description, Host, Kind, Name, Object, Origin};
use super::grants::Reach;
use super::request::{At, Intent, Request, again_at_once, again_soon};
use super::table::Slot;
use super::walk::{Last, Place, Target};
use crate::memory::GuestMemory;
use crate::monitor::syscall::{Reply, Stall};
use crate::policy::Use;

/// The flags that the host's descriptor gets too. The monitor applies or ignores the others.
const PASSED_ON: OFlags = OFlags::RWMODE.union(OFlags::SYNC).union(OFlags::TMPFILE);
/// The flags that `F_GETFL` reports.
const REMEMBERED: OFlags = PASSED_ON
    .union(OFlags::APPEND)
    .union(OFlags::NONBLOCK)
    .union(OFlags::NOFOLLOW)
    .union(OFlags::PATH)
    .union(OFlags::LARGEFILE);
const CHANGES: OFlags = OFlags::RWMODE.union(OFlags::TRUNC);

impl<M: GuestMemory> Request<'_, M> {
    pub fn open(&mut self, at: At, flags: i32, mode: u32) -> Reply {
        let opened = self.open_as_found(at, flags, mode);
        match self.files.blueprint.clone().filter(|_| self.call.from_loader) {
            Some(blueprint) => self.keep_to(&blueprint, opened, at, flags),
            None => opened,
        }
    }

    fn open_as_found(&mut self, at: At, raw_flags: i32, mode: u32) -> Reply {
        let flags = sensible_flags(raw_flags)?;
        let text = self.read_path(at.1)?;
        let number = self.free_number(0)?;

        let intent = match flags {
            _ if flags.intersects(CHANGES | OFlags::CREATE) => Intent::Write,
            _ if self.call.from_loader && !flags.contains(OFlags::PATH) => Intent::Search,
            _ => Intent::Read,
        };
        if let Some(file) = &self.files.offered
            && intent == Intent::Search
            && file.path.as_os_str().as_encoded_bytes() == text
        {
            return self.open_copy(&file.clone(), raw_flags);
        }
        let exclusive = flags.contains(OFlags::CREATE | OFlags::EXCL);
        let follows = !exclusive && !flags.contains(OFlags::NOFOLLOW);
        let last = if follows { Last::Follow } else { Last::NoFollow };

        let object = match self.resolve_text(at.0, &text, last, intent)? {
            Target::Device(_) | Target::Descriptor(_) | Target::Generated(_) if exclusive => {
                Err(Errno::EXIST)?
            }
            Target::Device(_) if flags.contains(OFlags::DIRECTORY) => Err(Errno::NOTDIR)?,
            Target::Device(device) => Object::Device(device),
            Target::Generated(_) if flags.intersects(CHANGES) => Err(Errno::ACCESS)?,
            Target::Generated(host)
                if flags.contains(OFlags::DIRECTORY) && host.kind != Kind::Directory =>
            {
                Err(Errno::NOTDIR)?
            }
            Target::Generated(host) => Object::Host(host),
            Target::Descriptor(fd) => return self.reopen_descriptor(fd, number, flags),
            Target::Place(place) if flags.contains(OFlags::PATH) => {
                let is_other = place.file_type().is_some_and(|found| found != FileType::Directory);
                if is_other && flags.contains(OFlags::DIRECTORY) {
                    return Err(Errno::NOTDIR.into());
                }
                Object::Host(place.into_handle()?)
            }
            Target::Place(place) => {
                let (fd, status) = match intent {
                    Intent::Search => self.open_for_loader(&place, &text)?,
                    _ if place.found.is_some() => self.open_existing(&place, flags, mode)?,
                    _ => self.create(&place, flags, mode)?,
                };
                let kind = FileType::from_raw_mode(status.st_mode).into();
                let name = Name { path: place.path.into(), reach: place.reach.max(Reach::Read) };
                Object::Host(Host { fd: Arc::new(fd), kind, origin: Origin::Named(name) })
            }
        };
        self.install(Description::new(object, flags & REMEMBERED), raw_flags)
    }

    /// `/dev/fd/N` is a `dup`, so that it can never give more access than `N` has.
    fn reopen_descriptor(&mut self, fd: i32, number: usize, flags: OFlags) -> Reply {
        let (open, id) = (self.table().get(fd)?, self.table().slot(fd)?.id);
        let reads = !flags.intersects(OFlags::WRONLY | OFlags::PATH);
        if (reads && !open.readable()) || (flags.intersects(CHANGES) && !open.writable()) {
            return Err(Errno::ACCESS.into());
        }
        self.table_mut().alias(number, Slot { id, close_on_exec: flags.contains(OFlags::CLOEXEC) });
        Ok(number as u64)
    }

    pub fn open_existing(
        &mut self,
        place: &Place,
        flags: OFlags,
        mode: u32,
    ) -> Result<(OwnedFd, Stat), Stall> {
        let found = place.found.as_ref().ok_or(Errno::NOENT)?;
        let (intent, needed) = match flags.intersects(CHANGES) {
            true => (Intent::Write, Reach::Write),
            false => (Intent::Read, Reach::Read),
        };
        let is_unnamed = flags.contains(OFlags::TMPFILE);
        let refusal = match found.file_type() {
            _ if flags.contains(OFlags::CREATE | OFlags::EXCL) => Some(Errno::EXIST),
            FileType::Directory if !is_unnamed && flags.intersects(CHANGES | OFlags::CREATE) => {
                Some(Errno::ISDIR)
            }
            FileType::Symlink => Some(Errno::LOOP),
            _ if place.reach < needed => Some(self.deny(&place.path, intent)),
            // A disk or `/dev/mem` is far more than a grant of its directory meant to give.
            FileType::CharacterDevice | FileType::BlockDevice
                if !self.files.grants.names_file(&place.path, needed) =>
            {
                Some(self.deny(&place.path, intent))
            }
            // For a privileged host, the kernel would leave the bits on the changed file.
            FileType::RegularFile if intent == Intent::Write && found.mode & SET_ID != 0 => {
                Some(self.unsupported("writing to a set-id file", Errno::PERM))
            }
            _ => None,
        };
        if let Some(errno) = refusal {
            return Err(errno.into());
        }
        if place.reach != Reach::Scratch {
            self.note(Use::Read, &place.path);
        }
        if is_unnamed {
            return Ok(self.open_new(place, flags & PASSED_ON, mode)?);
        }

        let blocks = !flags.contains(OFlags::NONBLOCK);
        let (fd, status) = match reopen(place, flags & PASSED_ON) {
            Err(Errno::NXIO) if blocks && found.file_type() == FileType::Fifo => Err(again_soon()),
            Err(Errno::AGAIN) if blocks => Err(again_soon()),
            result => result?.ok_or_else(again_at_once),
        }?;
        if flags.contains(OFlags::TRUNC) && found.file_type() == FileType::RegularFile {
            match flags.intersects(OFlags::RWMODE) {
                true => rustix::fs::ftruncate(&fd, 0)?,
                false => _ = self.open_existing(place, OFlags::WRONLY | OFlags::TRUNC, 0)?,
            }
        }
        Ok((fd, status))
    }

    fn create(
        &mut self,
        place: &Place,
        flags: OFlags,
        mode: u32,
    ) -> Result<(OwnedFd, Stat), Stall> {
        if !flags.contains(OFlags::CREATE) {
            return Err(Errno::NOENT.into());
        }
        if place.trailing_slash {
            return Err(Errno::ISDIR.into());
        }
        if !place.reach.allows_writing() {
            return Err(self.deny(&place.path, Intent::Write).into());
        }
        // Always exclusive: a file that has just appeared must go through `open_existing`.
        match self.open_new(place, flags & PASSED_ON | OFlags::CREATE | OFlags::EXCL, mode) {
            Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => Err(again_at_once()),
            result => Ok(result?),
        }
    }

    fn open_new(&self, place: &Place, flags: OFlags, mode: u32) -> Result<(OwnedFd, Stat), Errno> {
        let mode = self.creation_mode(mode);
        let fd = beneath::open(&place.parent, &place.name, flags, mode)?;
        let status = rustix::fs::fstat(&fd)?;
        self.undo_host_umask(&fd, status.st_mode, mode);
        Ok((fd, status))
    }

    /// Anything that is not a library is passed over, so that the loader's search goes on.
    fn open_for_loader(&mut self, place: &Place, text: &[u8]) -> Result<(OwnedFd, Stat), Stall> {
        let reason = match place.file_type() {
            None => return Err(Errno::NOENT.into()),
            _ if text == b"/etc/ld.so.preload" => return Err(Errno::NOENT.into()),
            Some(FileType::RegularFile) => {
                let (fd, status) = reopen(place, OFlags::RDONLY)?.ok_or_else(again_at_once)?;
                let is_program = self.files.program() == Some(&place.path);
                if is_program || text == b"/etc/ld.so.cache" {
                    return Ok((fd, status));
                }
                match crate::elf::check_library(fd.as_fd()) {
                    Ok(()) => return Ok((fd, status)),
                    Err(reason) => reason,
                }
            }
            Some(_) => "it is not a regular file".to_owned(),
        };
        self.record.reject(place.path.clone(), reason);
        Err(Errno::NOENT.into())
    }
}

/// Opens the file that the walk found. `None` if another has taken its place since.
pub(super) fn reopen(place: &Place, flags: OFlags) -> Result<Option<(OwnedFd, Stat)>, Errno> {
    let found = place.found.as_ref().ok_or(Errno::NOENT)?;
    let fd = match beneath::open(&place.parent, &place.name, flags, Mode::empty()) {
        Err(ON_PROCFS) => return Err(Errno::ACCESS),
        Err(Errno::NOENT | Errno::LOOP) => return Ok(None),
        fd => fd?,
    };
    let status = rustix::fs::fstat(&fd)?;
    Ok((beneath::identity(&status) == found.identity).then_some((fd, status)))
}

fn sensible_flags(raw: i32) -> Result<OFlags, Errno> {
    let flags = OFlags::from_bits_retain(raw as u32);
    if flags.contains(OFlags::PATH) {
        return Ok(flags & (OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC));
    }
    let is_unnamed = flags.intersects(OFlags::TMPFILE.difference(OFlags::DIRECTORY));
    if flags.contains(OFlags::RWMODE)
        || flags.contains(OFlags::CREATE | OFlags::DIRECTORY)
        || (is_unnamed && !(flags.contains(OFlags::TMPFILE) && flags.intersects(OFlags::RWMODE)))
    {
        return Err(Errno::INVAL);
    }
    Ok(flags | OFlags::LARGEFILE)
}
