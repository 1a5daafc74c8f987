//! Extended attributes, and the ACLs that are kept in them.

use std::path::PathBuf;

use rustix::fs::XattrFlags;
use rustix::io::Errno;

use crate::memory::GuestMemory;
use crate::monitor::files::arguments::Subject;
use crate::monitor::files::descriptors::description::{Host, Object};
use crate::monitor::files::paths::beneath::magic_link;
use crate::monitor::files::request::{Intent, Request};
use crate::monitor::syscall::{Reply, Stall};

/// Linux's limits.
const MAX_NAME: usize = 255;
const MAX_VALUE: u64 = 64 << 10;

/// Only a privileged process sees attributes with this prefix, and no guest is one.
const TRUSTED: &[u8] = b"trusted.";

/// The prefixes that a guest may change. Others grant privileges, or steer security modules.
const CHANGEABLE: [&[u8]; 3] = [b"user.", b"system.posix_acl_", b"system.nfs4_acl"];

impl<M: GuestMemory> Request<'_, M> {
    pub fn get_attribute(&mut self, subject: Subject, name: u64, into: u64, size: u64) -> Reply {
        let name = self.attribute_name(name)?;
        let host =
            self.readable(subject)?.filter(|_| !name.starts_with(TRUSTED)).ok_or(Errno::NODATA)?;
        let mut value = vec![0; MAX_VALUE as usize];
        let length = rustix::fs::getxattr(self.path_for_kernel(&host)?, name, &mut value[..])?;
        self.give(&value[..length], into, size)
    }

    pub fn list_attributes(&mut self, subject: Subject, into: u64, size: u64) -> Reply {
        let Some(host) = self.readable(subject)? else { return Ok(0) };
        let mut all = vec![0; MAX_VALUE as usize];
        let length = rustix::fs::listxattr(self.path_for_kernel(&host)?, &mut all[..])?;
        let names = all[..length].split_inclusive(|&byte| byte == 0);
        let names = names.filter(|name| !name.starts_with(TRUSTED)).collect::<Vec<_>>().concat();
        self.give(&names, into, size)
    }

    /// Copies a result to the guest. A size of zero asks only for its length.
    fn give(&mut self, bytes: &[u8], into: u64, size: u64) -> Reply {
        match size {
            0 => {}
            _ if size < bytes.len() as u64 => return Err(Errno::RANGE.into()),
            _ => self.memory.write(into, bytes)?,
        }
        Ok(bytes.len() as u64)
    }

    pub fn set_attribute(
        &mut self,
        subject: Subject,
        [name, from, size, flags]: [u64; 4],
    ) -> Reply {
        let (host, name) = self.changeable(subject, name)?;
        let mut value =
            vec![0; Some(size).filter(|&size| size <= MAX_VALUE).ok_or(Errno::TOOBIG)? as usize];
        self.memory.read(from, &mut value)?;
        let flags = XattrFlags::from_bits_retain(flags as u32);
        rustix::fs::setxattr(self.path_for_kernel(&host)?, name, &value, flags)?;
        Ok(0)
    }

    pub fn remove_attribute(&mut self, subject: Subject, name: u64) -> Reply {
        let (host, name) = self.changeable(subject, name)?;
        rustix::fs::removexattr(self.path_for_kernel(&host)?, name)?;
        Ok(0)
    }

    /// A path to `host`, for a call that takes no descriptor. Valid while `host` is open.
    pub fn path_for_kernel(&mut self, host: &Host) -> Result<PathBuf, Errno> {
        magic_link(&self.files.grants.host_root, &host.fd)
            .map_err(|errno| self.unsupported("a call that needs the host to have /proc", errno))
    }

    /// The file whose attributes to show, or `None` if it has none that the guest may see.
    fn readable(&mut self, subject: Subject) -> Result<Option<Host>, Stall> {
        Ok(match self.find(subject, Intent::Read)? {
            Object::Host(host) if host.name().is_none_or(|name| name.reach.allows_reading()) => {
                Some(host)
            }
            _ => None,
        })
    }

    fn changeable(&mut self, subject: Subject, name: u64) -> Result<(Host, Vec<u8>), Stall> {
        let (name, host) = (self.attribute_name(name)?, self.alterable(subject)?);
        if !CHANGEABLE.iter().any(|start| name.starts_with(start)) {
            return Err(self.unsupported("changing a privileged attribute", Errno::PERM).into());
        }
        Ok((host, name))
    }

    fn attribute_name(&self, address: u64) -> Result<Vec<u8>, Stall> {
        Ok(self
            .memory
            .read_c_string(address, MAX_NAME)?
            .filter(|it| !it.is_empty())
            .ok_or(Errno::RANGE)?)
    }
}
