//! How large a file may grow, and getting its contents to the disk.

use std::path::Path;
use std::sync::Arc;

use cofferdam_os::descriptor::Descriptor;
use cofferdam_os::io::without_signals;
use rustix::fs::{Advice, FallocateFlags, MemfdFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::Refusal;
use crate::memory::GuestMemory;
use crate::monitor::files::arguments::At;
use crate::monitor::files::descriptors::description::{Description, Host, Kind, Object};
use crate::monitor::files::paths::beneath;
use crate::monitor::files::paths::walk::{Last, Target};
use crate::monitor::files::request::{Intent, Request, non_negative, only};
use crate::monitor::syscall::{Reply, Wait};
use crate::monitor::time::usage::memory_figures;

const STEP: u64 = 8 << 20;

/// Linux's limit.
const MAX_MEMORY_FILE_NAME: usize = 249;

impl<M: GuestMemory> Request<'_, M> {
    pub fn make_memory_file(&mut self, name: u64, flags: u32) -> Reply {
        if flags & libc::MFD_HUGETLB != 0 {
            return Err(self.unsupported("huge pages", Errno::INVAL).into());
        }
        let name = self.memory.read_c_string(name, MAX_MEMORY_FILE_NAME)?.ok_or(Errno::INVAL)?;
        let file = rustix::fs::memfd_create(
            name,
            MemfdFlags::from_bits_retain(flags) | MemfdFlags::CLOEXEC,
        )?;
        let open = Description::made(file, Kind::File, OFlags::RDWR | OFlags::LARGEFILE);
        self.files.memory_files.retain(|file| file.strong_count() > 0);
        self.files.memory_files.extend(open.host().map(|host| Arc::downgrade(&host.fd)));
        self.install(open, if flags & libc::MFD_CLOEXEC != 0 { libc::O_CLOEXEC } else { 0 })
    }

    /// Checks that a regular file may be `size` long, and says how long it may become. `size` is
    /// asked for only if there is a limit.
    pub fn size_limit(
        &mut self,
        file: &Host,
        size: impl FnOnce() -> Result<u64, Errno>,
    ) -> Result<u64, Errno> {
        let limit = self.group.limits.of(libc::RLIMIT_FSIZE);
        if file.kind != Kind::File || (limit == libc::RLIM_INFINITY && !file.is_made()) {
            return Ok(u64::MAX);
        }
        let size = size()?;
        if size > limit {
            if self.call.transferred == 0 {
                self.group.raise_here(libc::SIGXFSZ);
            }
            return Err(Errno::FBIG);
        }
        if !file.is_made() {
            return Ok(limit);
        }
        // Files in memory get what all processes' mappings have left of the memory limit.
        let length = rustix::fs::fstat(&file.fd)?.st_size as u64;
        let left = memory_figures(self.memory)[1].min(self.memory.room());
        let room = left.saturating_sub(self.files.measure()) + length;
        if size > room {
            self.record.refuse(Refusal::Limit("memory"));
            return Err(Errno::NOSPC);
        }
        self.files.held += room - length;
        Ok(room.min(limit))
    }

    pub fn truncate_path(&mut self, at: At, length: u64) -> Reply {
        non_negative(length)?;
        match self.resolve(at, Last::Follow, Intent::Write)? {
            Target::Device(_) => Err(Errno::INVAL.into()),
            Target::Generated(_) => Err(Errno::ACCESS.into()),
            Target::Descriptor(fd) => self.truncate(fd, length),
            Target::Dentry(dentry) => {
                if matches!(dentry.file_type().map(Kind::from), Some(Kind::Pipe | Kind::Other)) {
                    return Err(Errno::INVAL.into());
                }
                let (file, _) = self.open_existing(&dentry, OFlags::WRONLY, 0)?;
                self.set_length(&Host::named(Arc::new(file), Kind::File, &dentry), length)
            }
        }
    }

    // The kernel allows `truncate` and `allocate` only on a descriptor that is open for writing.

    pub fn truncate(&mut self, fd: i32, length: u64) -> Reply {
        self.files.refuse_late(fd as u64, self.record).map_or(Ok(()), Err)?;
        let host = self.table().usable(fd)?.host().cloned().ok_or(Errno::INVAL)?;
        self.leave_end(fd)?;
        self.set_length(&host, non_negative(length)?)
    }

    pub fn allocate(&mut self, fd: i32, mode: u32, offset: u64, length: u64) -> Reply {
        self.files.refuse_late(fd as u64, self.record).map_or(Ok(()), Err)?;
        let host = self.table().usable(fd)?.host().cloned().ok_or(Errno::NODEV)?;
        let mode = FallocateFlags::from_bits_retain(mode);
        if host.is_made() && mode == FallocateFlags::KEEP_SIZE {
            return Err(self
                .unsupported("pages beyond the end of a file in memory", Errno::NOTSUP)
                .into());
        }
        if !mode.contains(FallocateFlags::KEEP_SIZE) {
            self.check_growth(&host, non_negative(offset)?.saturating_add(non_negative(length)?))?;
        }
        self.leave_end(fd)?;
        // A file in memory gets real pages, which takes long enough for a deadline to pass.
        let is_stepped = host.is_made() && mode.is_empty();
        let (done, most) = (self.call.transferred, if is_stepped { STEP } else { u64::MAX });
        let step = (length - done).min(most);
        without_signals(|| rustix::fs::fallocate(&host.fd, mode, offset + done, step))?;
        self.call.transferred += step;
        match self.call.transferred < length {
            true => Err(Wait { uninterruptible: true, ..Wait::a_moment() }.into()),
            false => Ok(0),
        }
    }

    fn set_length(&mut self, host: &Host, length: u64) -> Reply {
        self.check_growth(host, length)?;
        without_signals(|| rustix::fs::ftruncate(&host.fd, length))?;
        Ok(0)
    }

    fn check_growth(&mut self, host: &Host, length: u64) -> Result<u64, Errno> {
        let if_longer =
            || Ok(if length > rustix::fs::fstat(&host.fd)?.st_size as u64 { length } else { 0 });
        self.size_limit(host, if_longer)
    }

    pub fn synchronise(&mut self, fd: i32, how: fn(Arc<Descriptor>) -> Result<(), Errno>) -> Reply {
        how(self.table().usable(fd)?.behind()?.ok_or(Errno::INVAL)?.fd)?;
        Ok(0)
    }

    /// Writing the whole file's data does all that the call asks, and more.
    pub fn synchronise_range(&mut self, fd: i32, flags: i32) -> Reply {
        const WAITS: u32 = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
        let flags = only(flags, (WAITS | libc::SYNC_FILE_RANGE_WRITE) as i32)? as u32;
        match flags & WAITS {
            0 => self.advise(fd, [0, 0], libc::POSIX_FADV_NORMAL),
            _ => self.synchronise(fd, rustix::fs::fdatasync),
        }
    }

    /// Writes out the file systems that the guest can write to. It has no data on the others.
    pub fn synchronise_all(&mut self) -> Reply {
        let grants = self.files.grants.writable_directories();
        for directory in grants.chain(self.files.scratch.iter().map(|scratch| &scratch.directory)) {
            let open = beneath::open(directory, Path::new("."), OFlags::DIRECTORY, Mode::empty());
            // `sync` reports no errors.
            let _ = open.and_then(rustix::fs::syncfs);
        }
        let files =
            self.table().iter().filter(|(_, open)| open.writable()).filter_map(|(_, it)| it.host());
        files
            .filter(|host| host.kind == Kind::File)
            .for_each(|host| _ = rustix::fs::fsync(&host.fd));
        Ok(0)
    }

    pub fn advise(&mut self, fd: i32, [offset, length]: [u64; 2], advice: i32) -> Reply {
        let advice = match advice {
            libc::POSIX_FADV_NORMAL => Advice::Normal,
            libc::POSIX_FADV_RANDOM => Advice::Random,
            libc::POSIX_FADV_SEQUENTIAL => Advice::Sequential,
            libc::POSIX_FADV_WILLNEED => Advice::WillNeed,
            libc::POSIX_FADV_DONTNEED => Advice::DontNeed,
            libc::POSIX_FADV_NOREUSE => Advice::NoReuse,
            _ => return Err(Errno::INVAL.into()),
        };
        if let Object::Host(host) = &self.table().usable(fd)?.object {
            rustix::fs::fadvise(&host.fd, offset, length.try_into().ok(), advice)?;
        }
        Ok(0)
    }
}
