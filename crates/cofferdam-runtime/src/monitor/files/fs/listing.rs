//! Listing directories. No listing has an entry that the guest could not reach by its name.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_os::descriptor::Descriptor;
use cofferdam_os::io::read_directory;
use rustix::fs::{Mode, OFlags, SeekFrom};
use rustix::io::Errno;

use crate::Refusal;
use crate::memory::GuestMemory;
use crate::monitor::files::descriptors::description::{Kind, Name, Object};
use crate::monitor::files::io::buffers::CHUNK;
use crate::monitor::files::paths::beneath;
use crate::monitor::files::paths::distribution::is_dispensable;
use crate::monitor::files::paths::grants::Reach;
use crate::monitor::files::paths::walk::{Last, Walk, WalkError};
use crate::monitor::files::request::{Request, again_at_once};
use crate::monitor::syscall::Reply;

// In a `linux_dirent64`, after the inode and the next entry's position.
const LENGTH_AT: usize = 16;
const NAME_AT: usize = 19;

/// A position above that of any generated entry whose name is not a number.
const FIRST_NUMBERED: u64 = 1 << 20;

/// Past this many, it is easier to grant their directory.
const MAX_NAMED_OMISSIONS: usize = 3;

impl<M: GuestMemory> Request<'_, M> {
    pub fn list_directory(&mut self, fd: i32, into: u64, size: u32) -> Reply {
        let object = self.table().usable(fd)?.object.clone();
        let mut entries = vec![0; CHUNK.min(size as usize)];
        self.memory.check_writable(into, entries.len() as u64)?;
        let entries = match object {
            Object::Generated(file) if file.is_directory() => {
                self.list_generated(fd, &file.path, entries.len())?
            }
            Object::Host(host) if host.kind == Kind::Directory => {
                let name = host.name().cloned();
                let path = name
                    .as_ref()
                    .map(|name| self.files.path_of(&host).unwrap_or(name.path.clone()));
                drop(host);
                let length = self.read_entries(fd, &mut entries)?;
                entries.truncate(length);
                if let Some((Name { reach, .. }, path)) = name.zip(path) {
                    self.note_listing(&path);
                    entries = self.without_unseen(entries, &Name { path, reach });
                }
                if entries.is_empty() && length > 0 {
                    return Err(again_at_once());
                }
                entries
            }
            _ => return Err(Errno::NOTDIR.into()),
        };
        self.memory.write(into, &entries)?;
        Ok(entries.len() as u64)
    }

    fn read_entries(&mut self, fd: i32, into: &mut [u8]) -> Result<usize, Errno> {
        let open = self.table_mut().get_mut(fd)?;
        let Object::Host(host) = &mut open.object else { return Err(Errno::NOTDIR) };
        if host.has_private_offset() {
            // Listing has no form that takes a position, so it needs a descriptor of our own.
            if Arc::strong_count(&host.fd) > 1 {
                let own = beneath::open(&host.fd, Path::new("."), OFlags::DIRECTORY, Mode::empty());
                host.fd = Descriptor::shared(own?);
            }
            rustix::fs::seek(&host.fd, SeekFrom::Start(open.offset))?;
        }
        let length = read_directory(host.fd.as_fd(), into)?;
        open.offset = rustix::fs::tell(&host.fd)?;
        Ok(length)
    }

    fn without_unseen(&mut self, entries: Vec<u8>, directory: &Name) -> Vec<u8> {
        let grants = Arc::clone(&self.files.grants);
        if directory.reach != Reach::Public
            && grants.hidden_within(&directory.path).next().is_none()
        {
            return entries;
        }
        let (mut shown, mut omitted, mut rest) = (Vec::new(), Vec::new(), &entries[..]);
        while let Some(&[low, high]) = rest.get(LENGTH_AT..LENGTH_AT + 2) {
            let entry;
            (entry, rest) = rest.split_at(u16::from_ne_bytes([low, high]).into());
            let name = entry[NAME_AT..].split(|&byte| byte == 0).next().unwrap_or_default();
            match self.hides_entry(&directory.path, name) {
                None => shown.extend_from_slice(entry),
                Some(ungranted) => omitted.extend(ungranted),
            }
        }
        omitted.retain(|path| !is_dispensable(path));
        if omitted.len() > MAX_NAMED_OMISSIONS {
            omitted = vec![directory.path.to_path_buf()];
        }
        omitted.iter().for_each(|path| self.report(Refusal::Read, path));
        shown
    }

    /// `None` if the entry is shown. Otherwise the path that lacks a grant, unless it is hidden.
    fn hides_entry(&mut self, directory: &Path, name: &[u8]) -> Option<Option<PathBuf>> {
        let (path, grants) = (directory.join(OsStr::from_bytes(name)), &self.files.grants);
        if matches!(name, b"." | b"..") || grants.granted(&path).is_some() {
            return None;
        }
        if grants.hides(&path) {
            return (!grants.is_passage(&path, &self.files.hosts_directory())).then_some(None);
        }
        if grants.distribution().names(&path) {
            return None;
        }
        match Walk::new(self.files, self.group, directory, name, false).finish(Last::NoFollow) {
            Ok(_) => None,
            Err(WalkError::Unseen(_, Some(dentry))) if dentry.reach == Reach::Hidden => Some(None),
            Err(WalkError::Unseen(end, dentry)) => {
                Some(Some(dentry.map_or(end, |dentry| dentry.path)))
            }
            Err(_) => Some(Some(path)),
        }
    }

    /// Lists a directory of `/proc` or `/sys`. A descriptor's or a thread's position follows from its
    /// number, so none is missed when earlier ones go during the listing.
    fn list_generated(&mut self, fd: i32, directory: &Path, room: usize) -> Result<Vec<u8>, Errno> {
        let children = self.generated_entries(directory);
        let children = children.iter().map(|child| {
            let (name, status) = (child.path.file_name().unwrap_or_default(), child.status());
            (name.as_bytes(), status.inode, (status.mode >> 12) as u8)
        });
        let dots = [&b"."[..], b".."].map(|name| (name, 1, libc::DT_DIR));
        let (offset, mut entries) = (&mut self.table_mut().get_mut(fd)?.offset, Vec::new());
        let all = (0..).zip(dots.into_iter().chain(children)).map(|(index, entry)| {
            let number = str::from_utf8(entry.0).ok().and_then(|name| name.parse::<u64>().ok());
            (number.map_or(index, |number| FIRST_NUMBERED + number), entry)
        });
        let mut rest = Vec::from_iter(all.filter(|&(position, _)| position >= *offset));
        rest.sort_unstable();
        for (position, (name, inode, kind)) in rest {
            let (start, length) = (entries.len(), (NAME_AT + name.len() + 1).next_multiple_of(8));
            if start + length > room {
                return if start == 0 { Err(Errno::INVAL) } else { Ok(entries) };
            }
            *offset = position + 1;
            entries.extend([inode, *offset].map(u64::to_ne_bytes).as_flattened());
            entries.extend((length as u16).to_ne_bytes().iter().chain(&[kind]).chain(name));
            entries.resize(start + length, 0);
        }
        Ok(entries)
    }
}
