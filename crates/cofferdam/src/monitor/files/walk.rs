//! Finding out which file a path means.
//!
//! The walk follows links and `..` itself, to arrive at a canonical path that can be matched with
//! a grant. It is not trusted: all that it hands out was opened by `beneath`, from the directory
//! of the grant that matched, so a mistake or a race here ends in an error and not outside.
//!
//! Outside the grants, every name that is not a link is taken for a directory, whether or not it
//! exists. So `/secret/../usr` says nothing about `/secret`.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::FileType;
use rustix::io::Errno;

use super::Files;
use super::beneath::{self, ON_PROCFS, Pinned};
use super::description::{Device, Host, Name, Origin};
use super::grants::{Reach, Route, SCRATCH};
use super::scratch::Scratch;

pub(super) const MAX_PATH: usize = 4095;
pub(super) const OWN_PROGRAM: &[u8] = b"/proc/self/exe";
const MAX_LINKS: usize = 40;
/// Bounds the work of one call, which links could otherwise multiply.
const MAX_STEPS: usize = 1024;

/// What to do if the last name in a path is a link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Last {
    Follow,
    /// Stop at the link, unless a slash comes after it.
    NoFollow,
    /// Stop at the link in any case: the call is about the directory entry.
    Entry,
}

pub(super) enum Target {
    Place(Place),
    Device(Device),
    Descriptor(i32),
    /// A read-only file or directory that the monitor has made up, such as one in `/proc`.
    Generated(Host),
}

/// A name in a directory that exists.
pub(super) struct Place {
    pub path: PathBuf,
    pub reach: Reach,
    pub parent: Arc<OwnedFd>,
    /// One component. It is `.` at the top of a grant, where the real parent is out of reach.
    pub name: PathBuf,
    pub found: Option<Pinned>,
    /// The grant is for this name alone.
    pub single_file: bool,
    pub trailing_slash: bool,
    /// The path ended in `.` or `..`, so it names a directory but no entry.
    pub dotted: bool,
}

impl Place {
    pub fn file_type(&self) -> Option<FileType> {
        self.found.as_ref().map(Pinned::file_type)
    }

    /// The file that is here, on an `O_PATH` descriptor.
    pub fn into_handle(self) -> Result<Host, Errno> {
        let found = self.found.ok_or(Errno::NOENT)?;
        let origin = Origin::Named(Name { path: self.path.into(), reach: self.reach });
        Ok(Host { kind: found.file_type().into(), fd: Arc::new(found.fd), origin })
    }
}

/// Why a walk did not arrive.
pub(super) enum Stop {
    Hidden(PathBuf),
    Procfs(PathBuf),
    Failed(Errno),
}

impl From<Errno> for Stop {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno)
    }
}

pub(super) struct Walk<'a> {
    files: &'a mut Files,
    /// Canonical, and as far as the walk has come.
    path: PathBuf,
    /// The names still to go, the next one last.
    pending: Vec<Box<[u8]>>,
    trailing_slash: bool,
    links: usize,
    steps: usize,
    /// The loader's search sees hidden places. Its caller decides what may be done there.
    sees_hidden: bool,
}

impl<'a> Walk<'a> {
    pub fn new(files: &'a mut Files, start: &Path, text: &[u8], sees_hidden: bool) -> Self {
        let (path, pending) = (start.to_owned(), Vec::new());
        let mut walk =
            Self { files, path, pending, trailing_slash: false, links: 0, steps: 0, sees_hidden };
        walk.go_by(text);
        walk
    }

    pub fn finish(mut self, last: Last) -> Result<Target, Stop> {
        loop {
            let (place, dotted) = match self.shortcut() {
                Some(place) => (Ok(place), false),
                None => {
                    let dotted = self.step_to_last_name()?;
                    if let Some(target) = built_in(&self.path) {
                        return if self.trailing_slash { Err(Errno::NOTDIR)? } else { Ok(target) };
                    }
                    if self.path.as_os_str().as_bytes() == OWN_PROGRAM && last != Last::Entry {
                        let program = self.files.program().cloned().ok_or(Errno::NOENT)?;
                        self.follow(program.as_os_str().as_bytes())?;
                        continue;
                    }
                    (self.files.locate(&self.path), dotted)
                }
            };
            let mut place = place.map_err(|errno| self.stop(errno))?;
            let follows = last == Last::Follow || (last == Last::NoFollow && self.trailing_slash);
            let link = place.found.as_ref().filter(|found| found.file_type() == FileType::Symlink);
            if let Some(link) = link.filter(|_| follows) {
                self.follow(&beneath::link_target(&link.fd)?)?;
                continue;
            }
            if place.reach == Reach::Hidden && !self.sees_hidden {
                // `realpath` must be able to read the links that `open` would follow.
                if link.is_none() || last == Last::Entry || self.finish(Last::Follow).is_err() {
                    return Err(Stop::Hidden(place.path));
                }
                place.reach = Reach::Passage;
                return Ok(Target::Place(place));
            }
            let is_other = place.file_type().is_some_and(|found| found != FileType::Directory);
            if self.trailing_slash && is_other {
                return Err(Errno::NOTDIR.into());
            }
            (place.trailing_slash, place.dotted) = (self.trailing_slash, dotted);
            return Ok(Target::Place(place));
        }
    }

    /// Most paths are canonical already, and the kernel can confirm that in one step.
    fn shortcut(&mut self) -> Option<Place> {
        let mut path = self.path.clone();
        for name in self.pending.iter().rev() {
            if matches!(&**name, b"." | b"..") {
                return None;
            }
            path.push(OsStr::from_bytes(name));
        }
        if path.starts_with("/dev") || path.as_os_str().len() > MAX_PATH {
            return None;
        }
        let place = self.files.locate(&path).ok()?;
        self.path = path;
        self.pending.clear();
        Some(place)
    }

    /// Goes through all the pending names, without looking at the last. Says if that was a dot.
    fn step_to_last_name(&mut self) -> Result<bool, Stop> {
        let mut dotted = false;
        while let Some(name) = self.pending.pop() {
            dotted = matches!(&*name, b"." | b"..");
            match &*name {
                b"." => {}
                b".." => _ = self.path.pop(),
                name => self.path.push(OsStr::from_bytes(name)),
            }
            self.steps += 1;
            if self.steps > MAX_STEPS || self.path.as_os_str().len() > MAX_PATH {
                return Err(self.stop(Errno::NAMETOOLONG));
            }
            if !dotted && !self.pending.is_empty() {
                match self.link_on_the_way() {
                    Ok(Some(target)) => self.follow(&target)?,
                    Ok(None) => {}
                    Err(_) if self.is_hidden() => {}
                    Err(errno) => return Err(self.stop(errno)),
                }
            }
        }
        Ok(dotted)
    }

    /// Checks that the walk can go on from here, and gives the target if this is a link.
    fn link_on_the_way(&mut self) -> Result<Option<Vec<u8>>, Errno> {
        if self.path == Path::new("/dev/fd") || self.path.starts_with("/proc") {
            return Ok(None);
        }
        let route = self.files.route(&self.path)?;
        // A host that dropped its privileges may be unable to search the way to its own grants.
        if route.reach == Reach::Passage || route.rest.as_os_str().is_empty() {
            return Ok(None);
        }
        let found = Pinned::new(&route.base, route.rest)?;
        match found.file_type() {
            FileType::Directory => Ok(None),
            FileType::Symlink => beneath::link_target(&found.fd).map(Some),
            _ => Err(Errno::NOTDIR),
        }
    }

    fn follow(&mut self, target: &[u8]) -> Result<(), Stop> {
        self.links += 1;
        if self.links > MAX_LINKS {
            return Err(self.stop(Errno::LOOP));
        }
        self.path.pop();
        self.go_by(target);
        Ok(())
    }

    fn go_by(&mut self, text: &[u8]) {
        if text.starts_with(b"/") {
            self.path = "/".into();
        }
        self.trailing_slash |= self.pending.is_empty() && text.ends_with(b"/");
        let names = text.rsplit(|&byte| byte == b'/').filter(|name| !name.is_empty());
        self.pending.extend(names.map(Box::from));
    }

    fn is_hidden(&self) -> bool {
        let route = self.files.grants.route(&self.path);
        !self.sees_hidden && route.is_some_and(|route| route.reach == Reach::Hidden)
    }

    fn stop(&self, errno: Errno) -> Stop {
        match errno {
            ON_PROCFS => Stop::Procfs(self.path.clone()),
            // These are about the host, and a grant would not help.
            Errno::MFILE | Errno::NFILE | Errno::INTR => Stop::Failed(errno),
            _ if self.is_hidden() => Stop::Hidden(self.path.clone()),
            _ => Stop::Failed(errno),
        }
    }
}

impl Files {
    /// Opens the directory that holds a canonical path, and looks at what is there.
    pub(super) fn locate(&mut self, path: &Path) -> Result<Place, Errno> {
        if path.starts_with("/proc") {
            return Err(ON_PROCFS);
        }
        let Route { reach, base, rest, single_file } = self.route(path)?;
        let parent = match rest.parent().filter(|parent| !parent.as_os_str().is_empty()) {
            Some(parent) => Arc::new(beneath::directory(&base, parent)?),
            None => base,
        };
        let name = PathBuf::from(rest.file_name().unwrap_or(".".as_ref()));
        let found = match Pinned::new(&parent, &name) {
            Err(Errno::NOENT) => None,
            found => Some(found?),
        };
        let (path, trailing_slash, dotted) = (path.to_owned(), false, false);
        Ok(Place { path, reach, parent, name, found, single_file, trailing_slash, dotted })
    }

    fn route<'a>(&mut self, path: &'a Path) -> Result<Route<'a>, Errno> {
        if let Some(route) = self.grants.route(path) {
            return Ok(route);
        }
        let scratch = match &mut self.scratch {
            Some(scratch) => scratch,
            unmade => {
                let parent = self.grants.scratch_parent.as_ref().ok_or(Errno::ACCESS)?;
                unmade.insert(Scratch::create(parent, &self.grants.host_root)?)
            }
        };
        let rest = path.strip_prefix(SCRATCH).map_err(|_| Errno::ACCESS)?;
        let base = Arc::clone(&scratch.directory);
        Ok(Route { reach: Reach::Scratch, base, rest, single_file: false })
    }
}

/// The paths that the monitor answers without the host's file system.
fn built_in(path: &Path) -> Option<Target> {
    Some(match path.to_str()? {
        "/dev/null" => Target::Device(Device::Null),
        "/dev/zero" => Target::Device(Device::Zero),
        "/dev/full" => Target::Device(Device::Full),
        "/dev/random" => Target::Device(Device::Random),
        "/dev/urandom" => Target::Device(Device::Urandom),
        "/dev/stdin" => Target::Descriptor(0),
        "/dev/stdout" => Target::Descriptor(1),
        "/dev/stderr" => Target::Descriptor(2),
        // glibc changes modes through the second spelling.
        path => {
            let number = path.strip_prefix("/dev/fd/").or(path.strip_prefix("/proc/self/fd/"))?;
            Target::Descriptor(number.parse().ok()?)
        }
    })
}
