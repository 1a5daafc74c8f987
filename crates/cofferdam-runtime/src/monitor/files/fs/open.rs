//! Opening files.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use cofferdam_os::descriptor::Descriptor;
use rustix::event::PollFlags;
use rustix::fs::{FileType, Mode, OFlags, Stat};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, SpliceFlags};

use super::umask::SET_ID;
use crate::Refusal;
use crate::memory::GuestMemory;
use crate::monitor::files::arguments::At;
use crate::monitor::files::descriptors::description::{Description, Device, Host, Kind, Object};
use crate::monitor::files::descriptors::table::FdEntry;
use crate::monitor::files::io::transfer::check_ready;
use crate::monitor::files::paths::beneath::{self, ON_PROCFS};
use crate::monitor::files::paths::grants::Reach;
use crate::monitor::files::paths::walk::{Dentry, Last, Target};
use crate::monitor::files::request::{Intent, Request, again_at_once, again_soon};
use crate::monitor::syscall::{Reply, Stall};
use crate::policy::Use;

/// The flags that the host's descriptor gets too. The monitor applies the others.
const PASSED_ON: OFlags = OFlags::RWMODE
    .union(OFlags::APPEND)
    .union(OFlags::SYNC)
    .union(OFlags::TMPFILE)
    .union(OFlags::DIRECT)
    .union(OFlags::NOATIME);
/// The flags that `F_GETFL` reports.
const REMEMBERED: OFlags = PASSED_ON
    .union(OFlags::NONBLOCK)
    .union(OFlags::NOFOLLOW)
    .union(OFlags::PATH)
    .union(OFlags::LARGEFILE);
const CHANGES: OFlags = OFlags::RWMODE.union(OFlags::TRUNC);

impl<M: GuestMemory> Request<'_, M> {
    pub fn open(&mut self, at: At, flags: i32, mode: u32) -> Reply {
        let opened = self.open_as_found(at, flags, mode);
        let is_images_loader = self.call.from_loader && self.files.state.successor.is_none();
        match self.files.load_record.clone().filter(|_| is_images_loader) {
            Some(load_record) => self.record_or_replay(&load_record, opened, at, flags),
            None => opened,
        }
    }

    fn open_as_found(&mut self, at: At, raw_flags: i32, mode: u32) -> Reply {
        let flags = sensible_flags(raw_flags)?;
        let text = self.read_path(at.1)?;
        let number = self.free_number(0)?;

        let intent = match flags {
            _ if flags.contains(OFlags::CREATE) => Intent::Create,
            _ if flags.intersects(CHANGES) => Intent::Write,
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

        let mut at_end_since = None;
        let object = match self.resolve_text(at.0, &text, last, intent)? {
            Target::Device(_) | Target::Descriptor(_) | Target::Generated(_) if exclusive => {
                Err(Errno::EXIST)?
            }
            Target::Device(_) if flags.contains(OFlags::DIRECTORY) => Err(Errno::NOTDIR)?,
            Target::Device(Device::Terminal) if !flags.contains(OFlags::PATH) => {
                let fd = self.controlling_terminal()?;
                return self.reopen_descriptor(fd, number, raw_flags);
            }
            Target::Device(device) => Object::Device(device),
            Target::Generated(file) if file.is_link() && !flags.contains(OFlags::PATH) => {
                Err(Errno::LOOP)?
            }
            Target::Generated(file) if flags.intersects(CHANGES) && !file.is_writable() => {
                Err(Errno::ACCESS)?
            }
            Target::Generated(file)
                if flags.contains(OFlags::DIRECTORY) && !file.is_directory() =>
            {
                Err(Errno::NOTDIR)?
            }
            Target::Generated(file) => Object::Generated(file),
            Target::Descriptor(fd) => return self.reopen_descriptor(fd, number, raw_flags),
            Target::Dentry(dentry) if flags.contains(OFlags::PATH) => {
                let is_other = dentry.file_type().is_some_and(|found| found != FileType::Directory);
                if is_other && flags.contains(OFlags::DIRECTORY) {
                    return Err(Errno::NOTDIR.into());
                }
                Object::Host(dentry.into_handle()?)
            }
            Target::Dentry(dentry) if may_only_read(&dentry, flags) => {
                let flags = flags - OFlags::RDWR;
                let fd = Arc::new(self.open_existing(&dentry, flags, mode)?.0);
                let open = Description::new(
                    Object::Host(Host::named(fd, Kind::File, &dentry)),
                    flags & REMEMBERED,
                );
                return self.install(Description { awaits_grant: true, ..open }, raw_flags);
            }
            Target::Dentry(dentry)
                if intent != Intent::Search && is_fifo_reader(&dentry, flags) =>
            {
                Object::Host(self.await_writer(&dentry, flags)?)
            }
            Target::Dentry(dentry) => {
                let (fd, status) = match intent {
                    Intent::Search => self.open_for_loader(&dentry, &text)?,
                    _ if dentry.found.is_some() => self.open_existing(&dentry, flags, mode)?,
                    _ => self.create(&dentry, flags, mode)?,
                };
                let kind = FileType::from_raw_mode(status.st_mode).into();
                let is_empty = status.st_size == 0 || flags.contains(OFlags::TRUNC);
                at_end_since = is_empty.then(cofferdam_os::fork::count);
                let dentry = Dentry { reach: dentry.reach.max(Reach::Public), ..dentry };
                Object::Host(Host::named(Arc::new(fd), kind, &dentry))
            }
        };
        let open = Description { at_end_since, ..Description::new(object, flags & REMEMBERED) };
        self.install(open, raw_flags)
    }

    /// What is behind `/dev/tty`: the host's controlling terminal, if the guest was given it.
    fn controlling_terminal(&mut self) -> Result<i32, Errno> {
        let is_it = |host: &Host| host.is_given() && rustix::termios::tcgetsid(&host.fd).is_ok();
        let found =
            self.table().iter().find(|(_, open)| open.host().is_some_and(is_it)).map(|it| it.0);
        found.ok_or_else(|| {
            self.record.refuse(Refusal::Read("/dev/tty".into()));
            Errno::NXIO
        })
    }

    /// Waits for a FIFO's writer. The FIFO stays open meanwhile, so that a writer finds a reader.
    fn await_writer(&mut self, dentry: &Dentry, flags: OFlags) -> Result<Host, Stall> {
        let fd = match self.call.opened.clone() {
            Some(fd) => fd,
            None => Arc::new(self.open_existing(dentry, flags, 0)?.0),
        };
        let fifo = Host::named(self.call.opened.insert(fd).clone(), Kind::Pipe, dentry);
        // An empty FIFO reads as ended only if it has no writer, and `tee` takes nothing out.
        let (_reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        let has_writer = rustix::pipe::tee(&fifo.fd, &writer, 1, SpliceFlags::NONBLOCK) != Ok(0);
        if has_writer || check_ready(&fifo, PollFlags::IN).is_ok() {
            Ok(fifo)
        } else {
            Err(again_soon())
        }
    }

    /// `/dev/fd/N` opens a file afresh, with no more access than `N` or a grant gives. Anything
    /// else has no position, and is only duplicated.
    fn reopen_descriptor(&mut self, fd: i32, number: usize, raw_flags: i32) -> Reply {
        let (open, id) = (self.table().get(fd)?.clone(), self.table().entry(fd)?.id);
        let flags = sensible_flags(raw_flags)?;
        if flags.contains(OFlags::DIRECTORY)
            && open.host().is_none_or(|host| host.kind != Kind::Directory)
        {
            return Err(Errno::NOTDIR.into());
        }
        let has_position = |host: &&Host| {
            host.kind == Kind::File || (host.kind == Kind::Directory && !host.is_given())
        };
        let afresh = open.host().filter(has_position).and_then(|host| {
            Some((host, beneath::magic_link(&self.files.grants.host_root, &host.fd).ok()?))
        });
        let reach = match afresh.as_ref().map(|(host, _)| (host.name(), host.is_made())) {
            Some((Some(name), _)) => name.reach,
            Some((None, true)) => Reach::Write,
            _ => Reach::Hidden,
        };
        let reads = !flags.intersects(OFlags::WRONLY | OFlags::PATH);
        let gains_writing = flags.intersects(CHANGES) && !open.writable();
        if (reads && !open.readable() && !reach.allows_reading())
            || (gains_writing && !reach.allows_writing())
        {
            return Err(match open.host().and_then(|host| Some((host.name()?, &host.fd))) {
                Some((name, file)) if gains_writing => self.deny_writing(&name.path, file),
                _ => self.unsupported("opening a descriptor again with more access", Errno::ACCESS),
            }
            .into());
        }
        if let Some((host, link)) = afresh.filter(|_| !is_unnamed(flags)) {
            if gains_writing {
                self.check_not_set_id(rustix::fs::fstat(&host.fd)?.st_mode)?;
            }
            let passed = flags & (PASSED_ON | OFlags::TRUNC | OFlags::PATH);
            let fd = Arc::new(reopen_by_link(host, &link, passed - OFlags::TRUNC)?);
            if passed.contains(OFlags::TRUNC) && host.kind == Kind::File {
                rustix::fs::ftruncate(reopen_by_link(host, &link, OFlags::WRONLY)?, 0)?;
            }
            self.files.memory_files.extend(host.is_made().then(|| Arc::downgrade(&fd)));
            let object = Object::Host(Host { fd, ..host.clone() });
            return self.install(
                Description {
                    is_stderr: open.is_stderr,
                    ..Description::new(object, flags & REMEMBERED)
                },
                raw_flags,
            );
        }
        if open.host().is_some_and(|host| matches!(host.kind, Kind::Pipe | Kind::Other)) {
            let flags =
                (open.flags & OFlags::RWMODE) | (flags & (OFlags::NONBLOCK | OFlags::APPEND));
            let new =
                Description { is_stderr: open.is_stderr, ..Description::new(open.object, flags) };
            return self.install(new, raw_flags);
        }
        self.table_mut()
            .alias(number, FdEntry { id, close_on_exec: flags.contains(OFlags::CLOEXEC) });
        Ok(number as u64)
    }

    pub fn open_existing(
        &mut self,
        dentry: &Dentry,
        flags: OFlags,
        mode: u32,
    ) -> Result<(Descriptor, Stat), Stall> {
        let found = dentry.found.as_ref().ok_or(Errno::NOENT)?;
        let (changes, is_unnamed) = (flags.intersects(CHANGES), is_unnamed(flags));
        let needed = if changes { Reach::Write } else { Reach::Public };
        let deny = |request: &mut Self| match changes {
            true => request.deny_writing(&dentry.path, &found.fd),
            false => request.deny_reading(&dentry.path, dentry.reach),
        };
        let refusal = match found.file_type() {
            _ if flags.contains(OFlags::CREATE | OFlags::EXCL) => Some(Errno::EXIST),
            FileType::Directory if !is_unnamed && flags.intersects(CHANGES | OFlags::CREATE) => {
                Some(Errno::ISDIR)
            }
            FileType::Symlink => Some(Errno::LOOP),
            _ if dentry.reach < needed => Some(deny(self)),
            // A disk or `/dev/mem` is far more than a grant of its directory meant to give.
            FileType::CharacterDevice | FileType::BlockDevice
                if !self.files.grants.names_file(&dentry.path, needed)
                    && !self.is_other_end(dentry) =>
            {
                Some(deny(self))
            }
            // For a privileged host, the kernel would leave the bits on the changed file.
            FileType::RegularFile if changes && found.mode & SET_ID != 0 => {
                Some(self.unsupported("writing to a set-id file", Errno::PERM))
            }
            _ => None,
        };
        if let Some(errno) = refusal {
            return Err(errno.into());
        }
        if dentry.reach != Reach::Scratch {
            self.note(Use::Read, &dentry.path);
        }
        if is_unnamed {
            return Ok(self.open_new(dentry, flags & (PASSED_ON | OFlags::EXCL), mode)?);
        }

        let blocks = !flags.contains(OFlags::NONBLOCK);
        let (fd, status) = match reopen(dentry, flags & PASSED_ON) {
            Err(Errno::NXIO) if blocks && found.file_type() == FileType::Fifo => Err(again_soon()),
            Err(Errno::AGAIN) if blocks => Err(again_soon()),
            result => result?.ok_or_else(again_at_once),
        }?;
        if flags.contains(OFlags::TRUNC) && found.file_type() == FileType::RegularFile {
            match flags.intersects(OFlags::RWMODE) {
                true => rustix::fs::ftruncate(&fd, 0)?,
                false => _ = self.open_existing(dentry, OFlags::WRONLY | OFlags::TRUNC, 0)?,
            }
        }
        Ok((fd, status))
    }

    fn create(
        &mut self,
        dentry: &Dentry,
        flags: OFlags,
        mode: u32,
    ) -> Result<(Descriptor, Stat), Stall> {
        if !flags.contains(OFlags::CREATE) {
            return Err(Errno::NOENT.into());
        }
        if dentry.trailing_slash {
            return Err(Errno::ISDIR.into());
        }
        if !dentry.reach.allows_writing() {
            return Err(self.deny_entry(dentry, true).into());
        }
        // Always exclusive: a file that has just appeared must go through `open_existing`.
        match self.open_new(dentry, flags & PASSED_ON | OFlags::CREATE | OFlags::EXCL, mode) {
            Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => Err(again_at_once()),
            result => Ok(result?),
        }
    }

    fn open_new(
        &mut self,
        dentry: &Dentry,
        flags: OFlags,
        mode: u32,
    ) -> Result<(Descriptor, Stat), Errno> {
        self.check_not_set_id(mode)?;
        // A file with no name is made in the directory that was found.
        let mode =
            self.new_mode(dentry.found.as_ref().map_or(&dentry.parent, |found| &found.fd), mode);
        let open = || beneath::open(&dentry.parent, &dentry.name, flags, mode.mode);
        let fd = Descriptor::for_guest(None, flags - OFlags::CREATE - OFlags::EXCL, open)?;
        let status = rustix::fs::fstat(&fd)?;
        self.settle_mode(&fd, status.st_mode, mode);
        Ok((fd, status))
    }

    /// Opens a library. Any other file reads as missing, so that the loader's search goes on.
    fn open_for_loader(
        &mut self,
        dentry: &Dentry,
        text: &[u8],
    ) -> Result<(Descriptor, Stat), Stall> {
        let reason = match dentry.file_type() {
            None => return Err(Errno::NOENT.into()),
            _ if text == b"/etc/ld.so.preload" => return Err(Errno::NOENT.into()),
            Some(FileType::RegularFile) => {
                let (fd, status) = reopen(dentry, OFlags::RDONLY)?.ok_or_else(again_at_once)?;
                let is_program = self.files.program() == Some(&dentry.path);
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
        self.record.reject(dentry.path.clone(), reason);
        Err(Errno::NOENT.into())
    }
}

/// Opens the file that the walk found. `None` if another file has replaced it since.
pub fn reopen(dentry: &Dentry, flags: OFlags) -> Result<Option<(Descriptor, Stat)>, Errno> {
    let found = dentry.found.as_ref().ok_or(Errno::NOENT)?;
    let open = || beneath::open(&dentry.parent, &dentry.name, flags, Mode::empty());
    let fd = match Descriptor::for_guest(Some(found.identity), flags, open) {
        Err(ON_PROCFS) => return Err(Errno::ACCESS),
        Err(Errno::NOENT | Errno::LOOP) => return Ok(None),
        fd => fd?,
    };
    let status = rustix::fs::fstat(&fd)?;
    Ok((beneath::identity(&status) == found.identity).then_some((fd, status)))
}

/// Opens the file that `host` is on once more, through its magic link.
pub fn reopen_by_link(host: &Host, link: &Path, flags: OFlags) -> Result<Descriptor, Errno> {
    let open = || rustix::fs::open(link, flags | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty());
    Descriptor::for_guest(Some(beneath::identity(&rustix::fs::fstat(&host.fd)?)), flags, open)
}

/// True if a file with only a grant to read is opened to read, write and create. Databases are
/// opened so even by programs that will only read them.
fn may_only_read(dentry: &Dentry, flags: OFlags) -> bool {
    flags & (CHANGES | OFlags::CREATE | OFlags::EXCL | OFlags::APPEND)
        == OFlags::RDWR | OFlags::CREATE
        && dentry.reach == Reach::Read
        && dentry.file_type() == Some(FileType::RegularFile)
}

fn is_fifo_reader(dentry: &Dentry, flags: OFlags) -> bool {
    dentry.file_type() == Some(FileType::Fifo)
        && !flags.intersects(OFlags::RWMODE | OFlags::NONBLOCK)
}

fn is_unnamed(flags: OFlags) -> bool {
    flags.contains(OFlags::TMPFILE)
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
