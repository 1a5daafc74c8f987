//! The distribution's own files, which need no grant since anybody could download them.
//!
//! Being root's and readable by all is not enough: containers keep applications and their secrets
//! under `/usr` in just that way.

mod dpkg;
#[cfg(test)]
mod tests;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};

pub(in crate::monitor) use self::dpkg::take_indexing_time;
use super::beneath::{self, PathHandle, relative};

/// Data that every distribution has, with all that is below it.
const DATA: [&str; 19] = [
    "/etc/ld.so.cache",
    "/etc/locale.alias",
    "/etc/localtime",
    "/etc/nsswitch.conf",
    "/etc/terminfo",
    "/etc/timezone",
    "/lib/terminfo",
    "/usr/lib/fontconfig/cache",
    "/usr/lib/gconv",
    "/usr/lib/locale",
    "/usr/lib/terminfo",
    "/usr/lib/aarch64-linux-gnu/gconv",
    "/usr/lib/x86_64-linux-gnu/gconv",
    "/usr/lib64/gconv",
    "/usr/share/fonts",
    "/usr/share/locale",
    "/usr/share/terminfo",
    "/usr/share/zoneinfo",
    "/var/cache/fontconfig",
];

const LOCAL_FONTS: &str = "/usr/local/share/fonts";

const LIBRARIES: [&str; 5] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib"];

/// Packages make their directories here from scripts, so no list has them.
const LOCAL: &str = "/usr/local";
const MAX_LOCAL_DEPTH: u32 = 4;

/// True if a program that the guest chose may link the file at this canonical path with no grant.
pub fn is_system_library(path: &Path) -> bool {
    path == Path::new("/etc/ld.so.cache") || LIBRARIES.iter().any(|top| path.starts_with(top))
}

/// True if programs give the same answer without this path: a cache, a runtime's counters for
/// outside tools, or a setting of the kernel.
pub fn is_dispensable(path: &Path) -> bool {
    let names: Vec<_> = path.iter().map(|name| name.as_bytes()).collect();
    let is_font_cache = |pair: &[&[u8]]| matches!(pair, [b"cache" | b".cache", b"fontconfig"]);
    path.starts_with("/sys")
        || names.iter().any(|name| matches!(*name, b"__pycache__" | b".fontconfig"))
        || matches!(names[..], [b"/", b"tmp", top, ..] if top.starts_with(b"hsperfdata_"))
        || names.windows(2).any(is_font_cache)
        || matches!(
            names[..],
            [.., b".cache"] | [.., b"fonts", b".uuid"] | [.., b"fonts", _, b".uuid"]
        )
}

/// The distribution, as it lies beneath the host's root.
#[derive(Clone, Copy)]
pub struct Distribution<'a> {
    pub root: &'a OwnedFd,
    /// The index of packages may be kept in the cache on disk.
    pub uses_disk: bool,
}

impl Distribution<'_> {
    /// True if `found`, which is at this canonical path, is the distribution's, and open to all.
    pub fn has(self, path: &Path, found: &PathHandle) -> bool {
        let is_data = DATA.iter().chain([&LOCAL_FONTS]).any(|data| path.starts_with(data));
        found.mode & libc::S_IROTH != 0
            && !path.starts_with("/sys")
            && path.ancestors().skip(1).all(|directory| self.is_open_to_all(directory))
            && match found.file_type() {
                FileType::Directory => is_data || self.has_directory(path),
                FileType::Symlink => is_data || self.names(path),
                FileType::RegularFile => is_data || self.has_file(path, found),
                _ => false,
            }
    }

    /// Like [`has`](Self::has), for a path that may have links in it.
    pub fn has_end_of(self, path: &Path) -> bool {
        path.canonicalize().is_ok_and(|path| self.has_path(&path))
    }

    /// True if a package has something of this name, whatever has become of it.
    pub fn names(self, path: &Path) -> bool {
        dpkg::Index::current(self).is_some_and(|index| index.lists(path))
    }

    fn has_path(self, path: &Path) -> bool {
        PathHandle::new(self.root, &relative(path)).is_ok_and(|found| self.has(path, &found))
    }

    fn is_open_to_all(self, directory: &Path) -> bool {
        let status =
            rustix::fs::statat(self.root, &*relative(directory), AtFlags::SYMLINK_NOFOLLOW);
        status.is_ok_and(|status| status.st_mode & libc::S_IXOTH != 0)
    }

    fn has_directory(self, path: &Path) -> bool {
        let mut known = DATA.iter().chain(&LIBRARIES).chain([&LOCAL_FONTS, &"/usr/bin"]);
        known.any(|known| Path::new(known).starts_with(path))
            || (path.starts_with(LOCAL) && self.holds_no_file(path, MAX_LOCAL_DEPTH))
            || self.names(path)
            || (path.ends_with("__pycache__") && path.parent().is_some_and(|it| self.names(it)))
    }

    fn holds_no_file(self, directory: &Path, depth: u32) -> bool {
        let listing =
            beneath::open(self.root, &relative(directory), OFlags::DIRECTORY, Mode::empty());
        let is_bare = |name: &[u8]| {
            matches!(name, b"." | b"..")
                || (depth > 0
                    && self.holds_no_file(
                        &directory.join(std::ffi::OsStr::from_bytes(name)),
                        depth - 1,
                    ))
        };
        listing.and_then(Dir::new).is_ok_and(|mut entries| {
            entries.all(|entry| entry.is_ok_and(|entry| is_bare(entry.file_name().to_bytes())))
        })
    }

    fn has_file(self, path: &Path, found: &PathHandle) -> bool {
        let open = || {
            let file =
                beneath::open(self.root, &relative(path), OFlags::RDONLY, Mode::empty()).ok()?;
            (beneath::identity(&rustix::fs::fstat(&file).ok()?) == found.identity).then_some(file)
        };
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_library =
            || open().is_some_and(|file| crate::elf::check_library(file.as_fd()).is_ok());
        if is_system_library(path) && name.contains(".so") && is_library() {
            return true;
        }
        if let Some(cache) = path.parent().filter(|parent| parent.ends_with("__pycache__"))
            && let Some((module, _)) = name.split_once('.').filter(|_| name.ends_with(".pyc"))
            && self.has_path(&cache.with_file_name(format!("{module}.py")))
        {
            return true;
        }
        dpkg::Index::current(self)
            .is_some_and(|index| index.is_unchanged(self.root, path, found, open))
    }
}
