//! Finding out which file a path means.
//!
//! The walk follows links and `..` itself, to arrive at a canonical path that can be matched with
//! a grant. It is not trusted: all that it hands out was opened by `beneath`, from the directory
//! of the grant that matched, so a mistake or a race here ends in an error and not outside.
//!
//! Outside the grants, every name that is not a link is taken for a directory, whether or not it
//! exists. So `/secret/../usr` says nothing about `/secret`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_os::descriptor::Descriptor;
use rustix::fs::FileType;
use rustix::io::Errno;

use super::beneath::{self, ON_PROCFS, PathHandle};
use super::grants::Reach;
use crate::monitor::files::Files;
use crate::monitor::files::descriptors::description::{Device, Host, Name, Origin};
use crate::monitor::files::procfs::{self, Generated, Node};
use crate::monitor::threads::ThreadGroup;

pub const MAX_PATH: usize = 4095;
const MAX_LINKS: usize = 40;
/// Bounds the work of one call, which links could otherwise multiply.
const MAX_STEPS: usize = 1024;

/// What to do if the last name in a path is a link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Last {
    Follow,
    /// Stop at the link, unless a slash comes after it.
    NoFollow,
    /// Stop at the link in any case: the call is about the directory entry.
    Entry,
}

pub enum Target {
    Dentry(Dentry),
    Device(Device),
    Descriptor(i32),
    Generated(Arc<Generated>),
}

/// A name in a directory. The directory exists, and the name need not.
pub struct Dentry {
    pub path: PathBuf,
    pub reach: Reach,
    pub parent: Arc<Descriptor>,
    /// One component, or `.` at the top of a grant, where the real parent is out of reach.
    pub name: PathBuf,
    pub found: Option<PathHandle>,
    /// The grant is for this name alone.
    pub single_file: bool,
    pub trailing_slash: bool,
    /// The path ended in `.` or `..`, so it names a directory but no entry.
    pub dotted: bool,
}

impl Dentry {
    pub fn file_type(&self) -> Option<FileType> {
        self.found.as_ref().map(PathHandle::file_type)
    }

    /// The file that is here, on an `O_PATH` descriptor.
    pub fn into_handle(self) -> Result<Host, Errno> {
        let found = self.found.ok_or(Errno::NOENT)?;
        let origin = Origin::Named(Name { path: self.path.into(), reach: self.reach });
        Ok(Host { kind: found.file_type().into(), fd: Descriptor::shared(found.fd), origin })
    }
}

/// Why a walk did not arrive.
pub enum WalkError {
    /// The guest may not know of the path. The entry is where it leads, if its directory exists.
    Unseen(PathBuf, Option<Box<Dentry>>),
    /// The path is in `/proc`, or among the CPU's files, and the monitor has no such file.
    NotGenerated(PathBuf),
    Failed(Errno),
}

impl From<Errno> for WalkError {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno)
    }
}

pub struct Walk<'a> {
    files: &'a mut Files,
    group: &'a mut ThreadGroup,
    /// Canonical, and as far as the walk has come.
    path: PathBuf,
    /// The names still to go, the next one last.
    pending: Vec<Box<[u8]>>,
    trailing_slash: bool,
    links: usize,
    steps: usize,
    /// The loader's search sees every path. Its caller decides what may be done there.
    sees_all: bool,
}

impl<'a> Walk<'a> {
    pub fn new(
        files: &'a mut Files,
        group: &'a mut ThreadGroup,
        start: &Path,
        text: &[u8],
        sees_all: bool,
    ) -> Self {
        let (path, pending) = (start.to_owned(), Vec::new());
        let mut walk = Self {
            files,
            group,
            path,
            pending,
            trailing_slash: false,
            links: 0,
            steps: 0,
            sees_all,
        };
        walk.go_by(text);
        walk
    }

    pub fn finish(mut self, last: Last) -> Result<Target, WalkError> {
        loop {
            let shortcut = self.shortcut();
            let dotted = shortcut.is_none() && self.step_to_last_name()?;
            let follows = last == Last::Follow || (last == Last::NoFollow && self.trailing_slash);
            let dentry = match (shortcut, device(&self.path)) {
                (Some(dentry), _) => dentry,
                (_, Some(_)) if self.trailing_slash => return Err(Errno::NOTDIR.into()),
                (_, Some(Device::Terminal))
                    if self.files.grants.names_file(&self.path, Reach::Read) =>
                {
                    self.files.locate(&self.path)?
                }
                (_, Some(device)) => return Ok(Target::Device(device)),
                _ if procfs::is_generated(&self.path) => match self.generated()? {
                    Node::Link(target) if follows => {
                        self.follow(target.as_os_str().as_bytes())?;
                        continue;
                    }
                    Node::Descriptor(fd) if follows => return Ok(Target::Descriptor(fd)),
                    node => {
                        return Ok(Target::Generated(Arc::new(Generated {
                            path: self.path,
                            node,
                        })));
                    }
                },
                _ => self.files.locate(&self.path).map_err(|errno| self.stop(errno))?,
            };
            match dentry.found.as_ref().filter(|found| found.file_type() == FileType::Symlink) {
                Some(link) if follows => self.follow(&beneath::link_target(&link.fd)?)?,
                _ => return self.arrive(Dentry { dotted, ..dentry }, last),
            }
        }
    }

    fn arrive(self, mut dentry: Dentry, last: Last) -> Result<Target, WalkError> {
        dentry.trailing_slash = self.trailing_slash;
        if !self.sees_all {
            self.files.admit_if_public(&mut dentry);
        }
        if !dentry.reach.is_visible() && !self.sees_all {
            // A link is judged by where it ends, so `realpath` reads those that `open` follows.
            let is_link = dentry.file_type() == Some(FileType::Symlink) && last != Last::Entry;
            match is_link.then(|| self.finish(Last::Follow)) {
                Some(Ok(_)) => dentry.reach = Reach::Passage,
                Some(Err(WalkError::Unseen(_, Some(end))))
                    if end.found.is_some() && dentry.reach != Reach::Hidden =>
                {
                    return Err(WalkError::Unseen(dentry.path, Some(end)));
                }
                _ => return Err(WalkError::Unseen(dentry.path.clone(), Some(Box::new(dentry)))),
            }
            return Ok(Target::Dentry(dentry));
        }
        let is_other = dentry.file_type().is_some_and(|found| found != FileType::Directory);
        if dentry.trailing_slash && is_other {
            Err(Errno::NOTDIR.into())
        } else {
            Ok(Target::Dentry(dentry))
        }
    }

    fn generated(&mut self) -> Result<Node, WalkError> {
        match procfs::look_up(self.files, self.group, &self.path) {
            Some(link @ (Node::Link(_) | Node::Descriptor(_))) => Ok(link),
            _ if self.files.grants.hides(&self.path) => Err(Errno::NOENT.into()),
            node => node.ok_or_else(|| WalkError::NotGenerated(self.path.clone())),
        }
    }

    /// Most paths are canonical already, and the kernel can confirm that in one step.
    fn shortcut(&mut self) -> Option<Dentry> {
        let mut path = self.path.clone();
        for name in self.pending.iter().rev() {
            if matches!(&**name, b"." | b"..") {
                return None;
            }
            path.push(OsStr::from_bytes(name));
        }
        if path.starts_with("/dev")
            || procfs::is_generated(&path)
            || path.as_os_str().len() > MAX_PATH
        {
            return None;
        }
        let dentry = self.files.locate(&path).ok()?;
        self.path = path;
        self.pending.clear();
        Some(dentry)
    }

    /// Goes through all the pending names, without looking at the last. True if that was a dot.
    fn step_to_last_name(&mut self) -> Result<bool, WalkError> {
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
                    Err(_) if self.is_unseen() => {}
                    Err(errno) => return Err(self.stop(errno)),
                }
            }
        }
        Ok(dotted)
    }

    /// Checks that the walk can go on from here, and gives the target if this is a link.
    fn link_on_the_way(&mut self) -> Result<Option<Vec<u8>>, Errno> {
        if procfs::is_generated(&self.path) {
            let target = match procfs::look_up(self.files, self.group, &self.path) {
                Some(Node::Link(target)) => target.into(),
                Some(Node::Descriptor(fd)) => {
                    let host = self.files.state.table.get(fd)?.host().cloned();
                    self.files.path_of(&host.filter(|it| !it.is_given()).ok_or(Errno::NOENT)?)?
                }
                _ => return Ok(None),
            };
            return Ok(Some(target.as_os_str().as_bytes().into()));
        }
        let route = self.files.route(&self.path)?;
        // A host that dropped its privileges may be unable to search the way to its own grants.
        if route.reach == Reach::Passage || route.rest.as_os_str().is_empty() {
            return Ok(None);
        }
        let found = PathHandle::new(&route.base, route.rest)?;
        match found.file_type() {
            FileType::Directory => Ok(None),
            FileType::Symlink => beneath::link_target(&found.fd).map(Some),
            _ => Err(Errno::NOTDIR),
        }
    }

    fn follow(&mut self, target: &[u8]) -> Result<(), WalkError> {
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

    fn is_unseen(&mut self) -> bool {
        !self.sees_all && self.files.route(&self.path).is_ok_and(|route| !route.reach.is_visible())
    }

    fn stop(&mut self, errno: Errno) -> WalkError {
        match errno {
            ON_PROCFS => WalkError::NotGenerated(self.path.clone()),
            // These errors are about the host, and a grant would not help.
            Errno::MFILE | Errno::NFILE | Errno::INTR | Errno::BADF => WalkError::Failed(errno),
            _ if self.is_unseen() => WalkError::Unseen(self.path.clone(), None),
            _ => WalkError::Failed(errno),
        }
    }
}

/// The emulated device at this path.
fn device(path: &Path) -> Option<Device> {
    Some(match path.to_str()? {
        "/dev/null" => Device::Null,
        "/dev/zero" => Device::Zero,
        "/dev/full" => Device::Full,
        "/dev/random" => Device::Random,
        "/dev/urandom" => Device::Urandom,
        "/dev/tty" => Device::Terminal,
        _ => return None,
    })
}
