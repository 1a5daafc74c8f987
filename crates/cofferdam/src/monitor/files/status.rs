//! Looking at files and directories without changing them.

use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{Access, AtFlags, Mode, OFlags, SeekFrom, StatxFlags};
use rustix::io::Errno;

use super::beneath;
use super::buffers::CHUNK;
use super::description::{Host, Kind, Object};
use super::grants::Reach;
use super::request::{At, Intent, Request, Subject, only};
use super::walk::{Last, OWN_PROGRAM, Target};
use crate::arch::linux::GuestStat;
use crate::memory::GuestMemory;
use crate::monitor::syscall::{Reply, Stall};
use crate::sys::io::{check_access, read_directory};

/// `struct statx`. A time's nanoseconds and their padding make one little-endian word.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct GuestStatx {
    mask: u32,
    block_size: u32,
    attributes: u64,
    links: u32,
    user: u32,
    group: u32,
    mode: u32,
    inode: u64,
    size: u64,
    blocks: u64,
    attributes_mask: u64,
    accessed: [i64; 2],
    born: [i64; 2],
    changed: [i64; 2],
    modified: [i64; 2],
    special_device: [u32; 2],
    device: [u32; 2],
    reserved: [u64; 14],
}

const _: () = assert!(size_of::<GuestStatx>() == 256);

impl GuestStat {
    fn of(object: &Object) -> Result<Self, Errno> {
        let status = match object {
            Object::Host(host) => rustix::fs::fstat(&host.fd)?,
            &Object::Device(device) => {
                return Ok(Self {
                    inode: device as u64,
                    links: 1,
                    mode: libc::S_IFCHR | 0o666,
                    special_device: rustix::fs::makedev(1, device as u32),
                    block_size: 4096,
                    ..Self::default()
                });
            }
        };
        Ok(Self {
            device: status.st_dev,
            inode: status.st_ino,
            links: status.st_nlink as _,
            mode: status.st_mode,
            user: status.st_uid,
            group: status.st_gid,
            special_device: status.st_rdev,
            size: status.st_size as u64,
            block_size: status.st_blksize as _,
            blocks: status.st_blocks as u64,
            accessed: [status.st_atime, status.st_atime_nsec as i64],
            modified: [status.st_mtime, status.st_mtime_nsec as i64],
            changed: [status.st_ctime, status.st_ctime_nsec as i64],
            ..Self::default()
        })
    }
}

impl<M: GuestMemory> Request<'_, M> {
    pub fn stat(&mut self, subject: Subject, into: u64) -> Reply {
        let intent = if self.call.from_loader { Intent::Search } else { Intent::Read };
        let is_repeat = self.files.blueprint.as_ref().is_some_and(|first| first.is_complete());
        let status = match self.find(subject, intent) {
            // The loader gives up on a directory that has gone, and the blueprint has its files.
            Err(Stall::Failed(_)) if is_repeat && self.call.from_loader => {
                GuestStat { mode: libc::S_IFDIR | 0o555, ..GuestStat::default() }
            }
            found => GuestStat::of(&found?)?,
        };
        self.memory.write_value(into, &status)?;
        Ok(0)
    }

    pub fn statx(&mut self, subject: Subject, mask: u32, into: u64) -> Reply {
        let object = self.find(subject, Intent::Read)?;
        let status = GuestStat::of(&object)?;
        let split = |device| [rustix::fs::major(device), rustix::fs::minor(device)];
        let mut extended = GuestStatx {
            mask: StatxFlags::BASIC_STATS.bits(),
            block_size: status.block_size as u32,
            links: status.links as u32,
            user: status.user,
            group: status.group,
            mode: status.mode,
            inode: status.inode,
            size: status.size,
            blocks: status.blocks,
            accessed: status.accessed,
            changed: status.changed,
            modified: status.modified,
            special_device: split(status.special_device),
            device: split(status.device),
            ..GuestStatx::default()
        };
        let birth = StatxFlags::BTIME;
        if let Object::Host(host) = &object
            && mask & birth.bits() != 0
            && let Ok(more) = rustix::fs::statx(&host.fd, c"", AtFlags::EMPTY_PATH, birth)
        {
            extended.mask |= more.stx_mask & birth.bits();
            extended.born = [more.stx_btime.tv_sec, more.stx_btime.tv_nsec.into()];
        }
        self.memory.write_value(into, &extended)?;
        Ok(0)
    }

    pub fn stat_file_system(&mut self, subject: Subject, into: u64) -> Reply {
        let mut words = [0; 15];
        words[..11].copy_from_slice(&match self.find(subject, Intent::Read)? {
            Object::Device(_) => [libc::TMPFS_MAGIC as u64, 4096, 0, 0, 0, 0, 0, 0, 255, 4096, 0],
            Object::Host(host) => {
                let system = rustix::fs::fstatfs(&host.fd)?;
                [
                    system.f_type as u64,
                    system.f_bsize as u64,
                    system.f_blocks,
                    system.f_bfree,
                    system.f_bavail,
                    system.f_files,
                    system.f_ffree,
                    rustix::fs::fstatvfs(&host.fd)?.f_fsid,
                    system.f_namelen as u64,
                    system.f_frsize as u64,
                    system.f_flags as u64,
                ]
            }
        });
        self.memory.write_value(into, &words)?;
        Ok(0)
    }

    pub fn check_access(&mut self, subject: Subject, mode: i32) -> Reply {
        let mode = only(mode, libc::R_OK | libc::W_OK | libc::X_OK)?;
        let (intent, needed) = match mode {
            _ if mode & libc::W_OK != 0 => (Intent::Write, Reach::Write),
            _ if mode & libc::R_OK != 0 => (Intent::Read, Reach::Read),
            _ => (Intent::Read, Reach::Passage),
        };
        match self.find(subject, intent)? {
            Object::Device(_) if mode & libc::X_OK != 0 => Err(Errno::ACCESS.into()),
            Object::Device(_) => Ok(0),
            Object::Host(host) => match host.name() {
                Some(name) if name.reach < needed => Err(self.deny(&*name.path, intent).into()),
                _ if mode == libc::F_OK => Ok(0),
                _ => {
                    check_access(host.fd.as_fd(), Access::from_bits_retain(mode as _))?;
                    Ok(0)
                }
            },
        }
    }

    pub fn read_link(&mut self, At(directory, address): At, into: u64, size: i32) -> Reply {
        let size = usize::try_from(size).ok().filter(|&size| size > 0).ok_or(Errno::INVAL)?;
        let text = self.read_path(address)?;
        let bytes = |path: &Path| path.as_os_str().as_bytes().to_vec();
        let target = if text == OWN_PROGRAM {
            bytes(self.files.program().ok_or(Errno::NOENT)?)
        } else if text.is_empty() {
            let link = self.table().get(directory).ok().and_then(|open| open.host());
            beneath::link_target(
                &link.filter(|host| host.kind == Kind::Link).ok_or(Errno::NOENT)?.fd,
            )?
        } else {
            match self.resolve_text(directory, &text, Last::NoFollow, Intent::Read)? {
                Target::Device(_) | Target::Generated(_) => return Err(Errno::INVAL.into()),
                Target::Descriptor(fd) => bytes(
                    &self.table().get(fd)?.host().and_then(Host::name).ok_or(Errno::INVAL)?.path,
                ),
                Target::Place(place) => match place.into_handle()? {
                    link if link.kind == Kind::Link => beneath::link_target(&link.fd)?,
                    _ => return Err(Errno::INVAL.into()),
                },
            }
        };
        let target = &target[..target.len().min(size)];
        self.memory.write(into, target)?;
        Ok(target.len() as u64)
    }

    pub fn list_directory(&mut self, fd: i32, into: u64, size: u32) -> Reply {
        self.table().usable(fd)?;
        let mut entries = vec![0; CHUNK.min(size as usize)];
        self.memory.check_writable(into, entries.len() as u64)?;

        let open = self.table_mut().get_mut(fd)?;
        let host = match &mut open.object {
            Object::Host(host) if host.kind == Kind::Directory => host,
            _ => return Err(Errno::NOTDIR.into()),
        };
        if host.has_private_offset() {
            // Listing has no form that takes a position, so it needs a descriptor of our own.
            if Arc::strong_count(&host.fd) > 1 {
                let own = beneath::open(&host.fd, Path::new("."), OFlags::DIRECTORY, Mode::empty());
                host.fd = Arc::new(own?);
            }
            rustix::fs::seek(&host.fd, SeekFrom::Start(open.offset))?;
        }
        let length = read_directory(host.fd.as_fd(), &mut entries)?;
        open.offset = rustix::fs::tell(&host.fd)?;
        self.memory.write(into, &entries[..length])?;
        Ok(length as u64)
    }

    pub fn working_directory(&mut self, into: u64, size: u64) -> Reply {
        let text = [self.files.state.working_directory.as_os_str().as_bytes(), b"\0"].concat();
        if text.len() as u64 > size {
            return Err(Errno::RANGE.into());
        }
        self.memory.write(into, &text)?;
        Ok(text.len() as u64)
    }

    pub fn change_directory(&mut self, subject: Subject) -> Reply {
        let host = match self.find(subject, Intent::Read)? {
            Object::Host(host) if host.kind == Kind::Directory => host,
            _ => return Err(Errno::NOTDIR.into()),
        };
        let Some(name) = host.name() else {
            return Err(self.unsupported("entering a given descriptor", Errno::ACCESS).into());
        };
        check_access(host.fd.as_fd(), Access::EXEC_OK)?;
        self.files.state_mut().working_directory = Arc::clone(&name.path);
        Ok(0)
    }
}
