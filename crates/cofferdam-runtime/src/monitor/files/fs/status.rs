//! Looking at files and directories without changing them.

use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam_os::io::check_access;
use rustix::fs::{Access, AtFlags, StatxFlags};
use rustix::io::Errno;

use crate::arch::linux::GuestStat;
use crate::memory::GuestMemory;
use crate::monitor::files::arguments::{At, Subject};
use crate::monitor::files::descriptors::description::{Kind, Object};
use crate::monitor::files::paths::beneath;
use crate::monitor::files::paths::routes::Entered;
use crate::monitor::files::procfs::Node;
use crate::monitor::files::request::{Intent, Request, only};
use crate::monitor::syscall::{Reply, Stall};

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
            Object::Standard(stream) => rustix::fs::fstat(stream.fd()?)?,
            Object::Generated(file) => return Ok(file.status()),
            &Object::Device(device) => {
                return Ok(Self {
                    inode: device as u64 + 1,
                    links: 1,
                    mode: libc::S_IFCHR | 0o666,
                    special_device: device.number(),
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
        let is_repeat = self.files.load_record.as_ref().is_some_and(|first| first.is_complete());
        let status = match self.find(subject, intent) {
            // The loader would skip a directory that has gone, but the first load kept its files.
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
        let empty = |magic: i64| [magic as u64, 4096, 0, 0, 0, 0, 0, 0, 255, 4096, 0];
        words[..11].copy_from_slice(&match self.find(subject, Intent::Read)? {
            Object::Generated(file) if file.path.starts_with("/proc") => {
                empty(libc::PROC_SUPER_MAGIC)
            }
            Object::Generated(file) if file.path.starts_with("/sys") => empty(libc::SYSFS_MAGIC),
            Object::Device(_) | Object::Generated(_) | Object::Standard(_) => {
                empty(libc::TMPFS_MAGIC)
            }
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
        let intent = if mode & libc::W_OK != 0 { Intent::Write } else { Intent::Read };
        let host = match self.find(subject, intent)? {
            Object::Host(host) => host,
            // The bits of `mode` are those of a file's owner.
            other if (GuestStat::of(&other)?.mode >> 6) as i32 & mode == mode => return Ok(0),
            _ => return Err(Errno::ACCESS.into()),
        };
        match host.name() {
            Some(name) if mode & libc::W_OK != 0 && !name.reach.allows_writing() => {
                Err(self.deny_writing(&name.path, &host.fd).into())
            }
            Some(name) if mode & libc::R_OK != 0 && !name.reach.allows_reading() => {
                Err(self.deny_reading(&name.path, name.reach).into())
            }
            _ if mode == libc::F_OK => Ok(0),
            _ => Ok(check_access(host.fd.as_fd(), Access::from_bits_retain(mode as _)).map(|()| 0)?),
        }
    }

    pub fn read_link(&mut self, at: At, into: u64, size: i32) -> Reply {
        let size = usize::try_from(size).ok().filter(|&size| size > 0).ok_or(Errno::INVAL)?;
        let flags = libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH;
        let bytes = |path: &Path| path.as_os_str().as_bytes().to_vec();
        let target = match self.find(Subject::Path(at, flags), Intent::Read)? {
            Object::Host(link) if link.kind == Kind::Link => beneath::link_target(&link.fd)?,
            Object::Generated(file) => match &file.node {
                Node::Link(target) => bytes(target),
                &Node::Descriptor(fd) => bytes(&self.name_of(fd)?),
                _ => return Err(Errno::INVAL.into()),
            },
            _ if self.read_path(at.1)?.is_empty() => return Err(Errno::NOENT.into()),
            _ => return Err(Errno::INVAL.into()),
        };
        let target = &target[..target.len().min(size)];
        self.memory.write(into, target)?;
        Ok(target.len() as u64)
    }

    /// Where a descriptor's link in `/proc` points. The path of a given file stays hidden.
    fn name_of(&mut self, fd: i32) -> Result<PathBuf, Errno> {
        let open = self.table().get(fd)?;
        match (&open.object, open.behind()?) {
            (Object::Device(device), _) => Ok(format!("/dev/{}", device.name()).into()),
            (Object::Generated(file), _) => Ok(file.path.clone()),
            (_, Some(host)) => match host.name() {
                Some(name) => {
                    Ok(self.files.path_of(&host).unwrap_or(name.path.clone()).to_path_buf())
                }
                None if host.is_given() && matches!(host.kind, Kind::File | Kind::Directory) => {
                    Err(Errno::INVAL)
                }
                None => beneath::kernels_name(&self.files.grants.host_root, &host.fd)
                    .or(Err(Errno::INVAL)),
            },
            (_, None) => Err(Errno::INVAL),
        }
    }

    pub fn working_directory(&mut self, into: u64, size: u64) -> Reply {
        let text = [self.files.working_directory()?.as_os_str().as_bytes(), b"\0"].concat();
        if text.len() as u64 > size {
            return Err(Errno::RANGE.into());
        }
        self.memory.write(into, &text)?;
        Ok(text.len() as u64)
    }

    pub fn change_directory(&mut self, subject: Subject) -> Reply {
        let directory = match self.find(subject, Intent::Read)? {
            Object::Host(host) if host.kind == Kind::Directory && !host.is_given() => host,
            Object::Host(host) if host.kind == Kind::Directory => {
                return Err(self.unsupported("entering a given descriptor", Errno::ACCESS).into());
            }
            Object::Generated(file) if file.is_directory() => {
                return Err(self.unsupported("entering /proc or /sys", Errno::ACCESS).into());
            }
            _ => return Err(Errno::NOTDIR.into()),
        };
        check_access(directory.fd.as_fd(), Access::EXEC_OK)?;
        let instead_of = self.files.hosts_directory();
        self.files.state_mut().entered = Some(Entered { directory, instead_of });
        Ok(0)
    }
}
