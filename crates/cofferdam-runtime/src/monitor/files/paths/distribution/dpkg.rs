//! What `dpkg` has installed, and whether it is still as the package had it.

use std::cell::Cell;
use std::ffi::CString;
use std::fs::File;
use std::hash::BuildHasher;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cofferdam_os::fork::Mutex;
use md5::{Digest, Md5};
use memchr::memmem;
use rustc_hash::{FxBuildHasher, FxHashMap};
use rustix::fs::{AtFlags, Dir, Mode, OFlags, Stat};

use super::{Distribution, PathHandle};
use crate::disk::{DiskCache, digest};

const STATUS: &str = "var/lib/dpkg/status";
const INFO: &str = "var/lib/dpkg/info";

const SUM_DIGITS: usize = 32;

/// Built at the first need, and again after packages have changed.
static LATEST: Mutex<Option<Arc<Index>>> = Mutex::new(None);

thread_local! {
    static INDEXING_TIME: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// The time that this thread has spent on building an index since it last asked.
pub(in crate::monitor) fn take_indexing_time() -> Duration {
    INDEXING_TIME.take()
}

/// A file's device, inode and size, and the time of its last change.
type Version = (u64, u64, i64, [i64; 2]);

/// The two halves of a path's hash, and a package's number.
type Owner = [u32; 3];

pub(super) struct Index {
    of_status: Version,
    packages: Vec<Vec<u8>>,
    /// The hash of each path and its package's number, sorted. A file's sum confirms its path.
    owners: Vec<Owner>,
    /// For each file checked, by the hash of its path: its version, and true if it was unchanged.
    verdicts: Mutex<FxHashMap<u64, (Version, bool)>>,
}

impl Index {
    pub fn current(Distribution { root, uses_disk }: Distribution<'_>) -> Option<Arc<Self>> {
        let of_status = version(&rustix::fs::statat(root, STATUS, AtFlags::empty()).ok()?);
        let known = LATEST.lock().clone().filter(|index| index.of_status == of_status);
        known.or_else(|| {
            let start = Instant::now();
            let index = Arc::new(match DiskCache::current().filter(|_| uses_disk) {
                Some(disk) => Self::stored_or_built(&disk, root, of_status)?,
                None => Self::build(root, of_status)?,
            });
            INDEXING_TIME.set(start.elapsed());
            Some(LATEST.lock().insert(index).clone())
        })
    }

    /// A stored index is its owners, its packages' names with a NUL after each, and then the
    /// number of owners.
    fn stored_or_built(disk: &DiskCache, root: &OwnedFd, of_status: Version) -> Option<Self> {
        // The sample shows a change of the hash function.
        let name = digest(&[b"dpkg", bytemuck::bytes_of(&hash(INFO.as_bytes()))]);
        let version = digest(&[format!("{of_status:?}").as_bytes()]);
        let parse = |mut owners: Vec<Owner>| {
            let [count, ..] = owners.pop()?;
            let names: &[u8] = bytemuck::cast_slice(owners.get(count as usize..)?);
            let packages = names.split(|&byte| byte == 0).map(Vec::from).collect();
            owners.truncate(count as usize);
            Some(Self { of_status, packages, owners, verdicts: Mutex::default() })
        };
        disk.read(name, || version).and_then(parse).or_else(|| {
            let index = Self::build(root, of_status)?;
            if disk.is_writable() {
                let mut bytes =
                    [bytemuck::cast_slice(&index.owners), &*index.packages.join(&0)].concat();
                bytes.resize(bytes.len().next_multiple_of(size_of::<Owner>()), 0);
                bytes.extend(bytemuck::bytes_of(&[index.owners.len() as u32, 0, 0]));
                _ = disk.write(name, version, &bytes);
                disk.trim();
            }
            Some(index)
        })
    }

    fn build(root: &OwnedFd, of_status: Version) -> Option<Self> {
        let (mut packages, mut owners) = (Vec::new(), Vec::new());
        for entry in Dir::new(open(root, INFO.as_bytes())?).ok()? {
            let entry = entry.ok()?;
            let Some(package) = entry.file_name().to_bytes().strip_suffix(b".list") else {
                continue;
            };
            let (list, mut start) = (read_info(root, package, "list")?, 0);
            for end in memchr::memchr_iter(b'\n', &list) {
                let hash = hash(&list[start..end]);
                owners.push([(hash >> 32) as u32, hash as u32, packages.len() as u32]);
                start = end + 1;
            }
            packages.push(package.to_vec());
        }
        owners.sort_unstable_by_key(hash_of);
        Some(Self { of_status, packages, owners, verdicts: Mutex::default() })
    }

    pub fn lists(&self, path: &Path) -> bool {
        self.entries_for(path).next().is_some()
    }

    /// True if a package has this file, with the contents that `open` gives.
    pub fn is_unchanged(
        &self,
        root: &OwnedFd,
        path: &Path,
        found: &PathHandle,
        open: impl FnOnce() -> Option<OwnedFd>,
    ) -> bool {
        let status = self.lists(path).then(|| rustix::fs::fstat(&found.fd).ok()).flatten();
        let Some(now) = status.as_ref().map(version) else { return false };
        let key = hash(path.as_os_str().as_bytes());
        if let Some(&(_, verdict)) = self.verdicts.lock().get(&key).filter(|known| known.0 == now) {
            return verdict;
        }
        let mut hasher = Md5::new();
        if open().is_none_or(|file| std::io::copy(&mut File::from(file), &mut hasher).is_err()) {
            return false;
        }
        let sum = format!("{:x}", hasher.finalize());
        let expected =
            self.entries_for(path).map(|(name, package)| expected_sum(root, name, package));
        let Some(expected) = expected.collect::<Option<Vec<_>>>() else { return false };
        let verdict = expected.iter().any(|expected| expected == sum.as_bytes());
        self.verdicts.lock().insert(key, (now, verdict));
        verdict
    }

    /// The packages that list a canonical path, each with its own spelling of it. Where `/lib` is a
    /// link to `/usr/lib`, they may use either.
    fn entries_for<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        let path = path.as_os_str().as_bytes();
        let is_merged =
            |rest: &&[u8]| [&b"/bin"[..], b"/sbin", b"/lib"].iter().any(|it| rest.starts_with(it));
        [path].into_iter().chain(path.strip_prefix(b"/usr").filter(is_merged)).flat_map(
            move |name| {
                let wanted = hash(name);
                let first = self.owners.partition_point(|owner| hash_of(owner) < wanted);
                let owners =
                    self.owners[first..].iter().take_while(move |it| hash_of(it) == wanted);
                owners.filter_map(move |it| Some((name, &**self.packages.get(it[2] as usize)?)))
            },
        )
    }
}

/// A file's MD5 sum. Empty if the package gives none, and `None` if its lists cannot be read now.
fn expected_sum(root: &OwnedFd, path: &[u8], package: &[u8]) -> Option<Vec<u8>> {
    // Each line is a sum, two spaces, and a path with no leading slash.
    let sums = read_info(root, package, "md5sums").unwrap_or_default();
    if let Some(end) = memmem::find(&sums, &[b"  ", &path[1..], b"\n"].concat()) {
        return Some(sums[end.checked_sub(SUM_DIGITS)?..end].to_vec());
    }
    // The sums of settings are in the status file, each on a line after its path.
    let (status, line) = (read(root, STATUS.as_bytes())?, [b"\n ", path, b" "].concat());
    let sum =
        memmem::find(&status, &line).and_then(|at| status[at + line.len()..].get(..SUM_DIGITS));
    sum.map(<[u8]>::to_vec).or_else(|| (!sums.is_empty()).then(Vec::new))
}

fn version(status: &Stat) -> Version {
    (status.st_dev, status.st_ino, status.st_size, [status.st_ctime, status.st_ctime_nsec as i64])
}

fn hash_of(&[high, low, _]: &Owner) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

fn hash(path: &[u8]) -> u64 {
    FxBuildHasher.hash_one(path)
}

fn read_info(root: &OwnedFd, package: &[u8], suffix: &str) -> Option<Vec<u8>> {
    read(root, &[INFO.as_bytes(), b"/", package, b".", suffix.as_bytes()].concat())
}

fn read(root: &OwnedFd, path: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    File::from(open(root, path)?).read_to_end(&mut bytes).ok().map(|_| bytes)
}

fn open(root: &OwnedFd, path: &[u8]) -> Option<OwnedFd> {
    let path = CString::new(path).ok()?;
    rustix::io::retry_on_intr(|| rustix::fs::openat(root, &*path, OFlags::CLOEXEC, Mode::empty()))
        .ok()
}
