//! The cache on disk: one private directory of files that only save time.
//!
//! A file is written under another name and then renamed, so readers never see part of one. It is
//! read into memory and checked before use, so nothing that happens to it later matters. Any
//! failure is a miss.

mod location;

use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use cofferdam_os::descriptor::above_streams;
use cofferdam_os::sealed::check_file_size;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::process::geteuid;
use twox_hash::XxHash3_128;

pub(crate) use self::location::known_paths;
use crate::{Error, Result};

/// A file starts with the version of what it was made from, and the checksum of the rest.
type Header = [u128; 2];

const NAME_DIGITS: usize = 32;

/// A hash of several parts. It tells honest inputs apart, and is no defence against a forger.
pub(crate) fn digest(parts: &[&[u8]]) -> u128 {
    let each: Vec<_> = parts.iter().map(|part| XxHash3_128::oneshot(part)).collect();
    XxHash3_128::oneshot(bytemuck::cast_slice(&each))
}

/// The directory in which translations are kept between processes.
///
/// It is `$COFFERDAM_CACHE`, or else `cofferdam` under `$XDG_CACHE_HOME` or `~/.cache`.
#[derive(Clone, Debug)]
pub struct DiskCache {
    path: PathBuf,
    limit: u64,
}

impl DiskCache {
    /// The cache that the environment names. `None` if it is turned off, there is no home
    /// directory, or the process is set-user-id.
    pub fn current() -> Option<Self> {
        Some(Self { path: location::chosen()?, limit: location::limit() })
    }

    /// The directory, which need not exist yet.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The most bytes that it keeps: `$COFFERDAM_CACHE_SIZE`, or 256 MiB.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// How many files it has, and their bytes. Fails, with the reason, if it cannot be used.
    pub fn usage(&self) -> Result<(usize, u64)> {
        let files = self.files().map_err(|cause| self.error("use", cause))?;
        Ok((files.len(), files.iter().map(|(_, status)| status.len()).sum()))
    }

    /// Removes its files, and leaves any others in the directory alone.
    pub fn clear(&self) -> Result<()> {
        let files = self.files().map_err(|cause| self.error("clear", cause))?;
        files.iter().try_for_each(|(path, _)| match fs::remove_file(path) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(self.error("clear", cause))
            }
            _ => Ok(()),
        })
    }

    /// What was stored under `name`, if it is whole and was made from this `version`.
    pub(crate) fn read<T: bytemuck::Pod>(
        &self,
        name: u128,
        version: impl FnOnce() -> u128,
    ) -> Option<Vec<T>> {
        let mut file = open_in(&self.open().ok()?, &file_name(name), OFlags::RDONLY).ok()?;
        let status = file.metadata().ok().filter(|it| it.is_file() && is_private(it))?;
        let mut header = Header::default();
        file.read_exact(bytemuck::bytes_of_mut(&mut header)).ok()?;
        if header[0] != version() || status.len() > self.limit {
            return None;
        }
        let count = (status.len() as usize).checked_sub(size_of::<Header>())? / size_of::<T>();
        let mut contents = bytemuck::try_zeroed_vec(count).ok()?;
        let bytes = bytemuck::cast_slice_mut(&mut contents);
        cofferdam_os::pages::populate(bytes);
        file.read_exact(bytes).ok()?;
        (digest(&[bytes]) == header[1]).then_some(contents)
    }

    /// True if files can be stored. This makes the directory.
    pub(crate) fn is_writable(&self) -> bool {
        let is_ready = || {
            let flags = AtFlags::EACCESS;
            self.open().is_ok_and(|directory| {
                rustix::fs::accessat(directory, ".", rustix::fs::Access::WRITE_OK, flags).is_ok()
            })
        };
        is_ready() || (self.create().is_ok() && is_ready())
    }

    /// Stores `bytes` in place of whatever has this name. [`trim`](Self::trim) must follow.
    pub(crate) fn write(&self, name: u128, version: u128, bytes: &[u8]) -> io::Result<()> {
        static WRITES: AtomicU32 = AtomicU32::new(0);
        let size = (size_of::<Header>() + bytes.len()) as u64;
        check_file_size(size)?;
        if size > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let (directory, name) = (self.open()?, file_name(name));
        let draft = format!("{name}.{}.{}", std::process::id(), WRITES.fetch_add(1, Relaxed));
        let mut file = open_in(&directory, &draft, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
        (file.write_all(bytemuck::bytes_of(&[version, digest(&[bytes])])))
            .and_then(|()| file.write_all(bytes))
            .and_then(|()| Ok(rustix::fs::renameat(&directory, &draft, &directory, name)?))
            .inspect_err(|_| _ = rustix::fs::unlinkat(&directory, &draft, AtFlags::empty()))
    }

    /// Removes the files that were used longest ago, until the rest are within the limit.
    pub(crate) fn trim(&self) {
        let mut files = self.files().unwrap_or_default();
        files.sort_by_key(|(_, it)| {
            (it.atime(), it.atime_nsec()).max((it.mtime(), it.mtime_nsec()))
        });
        let mut kept = 0;
        for (path, status) in files.iter().rev() {
            kept += status.len();
            if kept > self.limit {
                _ = fs::remove_file(path);
            }
        }
    }

    /// Opens the directory, if nobody else can have put anything in it.
    fn open(&self) -> io::Result<File> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let directory = File::from(rustix::fs::open(&self.path, flags, Mode::empty())?);
        let why = "it is another user's, or others may write to it: set COFFERDAM_CACHE";
        is_private(&directory.metadata()?).then_some(directory).ok_or_else(|| io::Error::other(why))
    }

    /// Makes the directory, but not in another user's home, where `sudo` may have left `HOME`.
    fn create(&self) -> io::Result<()> {
        let above = self.path.ancestors().find_map(|it| it.metadata().ok());
        let is_shared = |status: &Metadata| status.mode() & libc::S_ISVTX != 0;
        match above.is_some_and(|it| it.uid() == geteuid().as_raw() || is_shared(&it)) {
            true => DirBuilder::new().recursive(true).mode(0o700).create(&self.path),
            false => Err(io::ErrorKind::PermissionDenied.into()),
        }
    }

    /// The cache's own files, drafts included.
    fn files(&self) -> io::Result<Vec<(PathBuf, Metadata)>> {
        match self.open() {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            opened => drop(opened?),
        }
        let ours = fs::read_dir(&self.path)?.flatten().filter(|entry| {
            let name = entry.file_name();
            let parts = name.to_str().and_then(|name| name.split_at_checked(NAME_DIGITS));
            parts.is_some_and(|(hash, rest)| {
                hash.bytes().all(|digit| digit.is_ascii_hexdigit())
                    && rest.starts_with(".cofferdam")
            })
        });
        Ok(ours.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?))).collect())
    }

    fn error(&self, verb: &str, cause: io::Error) -> Error {
        Error::system(&format!("{verb} the cache in {}", self.path.display()), cause)
    }
}

fn file_name(name: u128) -> String {
    format!("{name:0NAME_DIGITS$x}.cofferdam")
}

fn open_in(directory: &File, name: &str, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(above_streams(rustix::fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR)?).into())
}

fn is_private(status: &Metadata) -> bool {
    status.uid() == geteuid().as_raw() && status.mode() & (libc::S_IWGRP | libc::S_IWOTH) == 0
}
