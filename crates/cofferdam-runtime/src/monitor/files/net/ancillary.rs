//! Control messages, and the descriptors that pass in them.

use std::os::fd::{AsRawFd, OwnedFd};

use cofferdam_os::descriptor::Descriptor;
use cofferdam_os::io::socket::{Control, Received};
use rustix::fs::{OFlags, SeekFrom};
use rustix::io::Errno;

use crate::memory::GuestMemory;
use crate::monitor::files::descriptors::description::{Description, Host, Kind};
use crate::monitor::files::descriptors::table::FdEntry;
use crate::monitor::files::paths::beneath::identity;
use crate::monitor::files::request::Request;
use crate::monitor::syscall::{Reply, Stall};

/// Linux's default limit on the control messages of one call.
pub const MAX_CONTROL: u64 = 128 << 10;

/// The control messages that only say how to send one datagram.
const PLAIN: [(i32, i32); 7] = [
    (libc::IPPROTO_IP, libc::IP_PKTINFO),
    (libc::IPPROTO_IP, libc::IP_TOS),
    (libc::IPPROTO_IP, libc::IP_TTL),
    (libc::IPPROTO_IPV6, libc::IPV6_HOPLIMIT),
    (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO),
    (libc::IPPROTO_IPV6, libc::IPV6_TCLASS),
    (libc::IPPROTO_UDP, libc::UDP_SEGMENT),
];

/// Control messages that have been checked, and are ready for the kernel.
#[derive(Default)]
pub struct Controls {
    pub bytes: Vec<u8>,
    /// The descriptors that the guest is sending to itself.
    pub returning: Vec<Description>,
}

impl<M: GuestMemory> Request<'_, M> {
    pub fn read_controls(
        &mut self,
        socket: &Host,
        address: u64,
        length: u64,
    ) -> Result<Controls, Stall> {
        let mut bytes =
            vec![0; Some(length).filter(|&it| it <= MAX_CONTROL).ok_or(Errno::NOBUFS)? as usize];
        self.memory.read(address, &mut bytes)?;
        let mut checked = Controls::default();
        for control in Control::parse_all(&bytes)? {
            let control = match (control.level, control.kind) {
                _ if control.carries_descriptors() => {
                    self.translate_descriptors(socket, &control, &mut checked.returning)?
                }
                (libc::SOL_SOCKET, libc::SCM_CREDENTIALS) => self.own_credentials(control)?,
                name if PLAIN.contains(&name) => control,
                _ => Err(self.unsupported("that kind of control message", Errno::INVAL))?,
            };
            checked.bytes.extend(control.encode());
        }
        if self.files.in_flight.len() + checked.returning.len() > self.descriptor_limit() {
            return Err(Errno::TOOMANYREFS.into());
        }
        Ok(checked)
    }

    fn translate_descriptors(
        &mut self,
        socket: &Host,
        control: &Control,
        returning: &mut Vec<Description>,
    ) -> Result<Control, Errno> {
        let peer = rustix::net::sockopt::socket_peercred(&socket.fd);
        let comes_back =
            socket.is_made() && peer.is_ok_and(|peer| peer.pid == rustix::process::getpid());
        let mut numbers = Vec::new();
        for fd in control.descriptors() {
            let open = self.table().get(fd)?.clone();
            // From a directory, the receiver could go anywhere.
            let can_pass = |host: &&Host| {
                !matches!(host.kind, Kind::Directory | Kind::Signals(_) | Kind::Process(_))
            };
            let Some(host) =
                open.host().filter(can_pass).filter(|_| !open.flags.contains(OFlags::PATH))
            else {
                return Err(
                    self.unsupported("sending a directory or a built-in device", Errno::PERM)
                );
            };
            if host.has_private_offset() {
                rustix::fs::seek(&host.fd, SeekFrom::Start(open.offset))?;
            }
            numbers.push(host.fd.as_raw_fd());
            returning.extend(comes_back.then_some(open));
        }
        Ok(Control::of_descriptors(&numbers))
    }

    /// Checks `SCM_CREDENTIALS`, since the kernel lets a privileged host claim to be anybody.
    fn own_credentials(&mut self, control: Control) -> Result<Control, Errno> {
        use rustix::process::{getegid, geteuid, getgid, getuid};
        let [id, user, group]: [u32; 3] =
            bytemuck::try_pod_read_unaligned(&control.data).or(Err(Errno::INVAL))?;
        let is_own = id == self.group.id()
            && [getuid(), geteuid()].iter().any(|own| own.as_raw() == user)
            && [getgid(), getegid()].iter().any(|own| own.as_raw() == group);
        let data = bytemuck::bytes_of(&[std::process::id(), user, group]).into();
        if is_own { Ok(Control { data, ..control }) } else { Err(Errno::PERM) }
    }

    /// Gives the guest what came with a message, and says how many bytes of `room` that took.
    pub fn write_controls(
        &mut self,
        received: &mut Received,
        into: u64,
        room: u64,
        flags: i32,
    ) -> Result<u64, Stall> {
        let on_exec = if flags & libc::MSG_CMSG_CLOEXEC != 0 { libc::O_CLOEXEC } else { 0 };
        let mut numbers = Vec::new();
        for file in std::mem::take(&mut received.descriptors) {
            let open = self.describe_received(file)?;
            match self.install_received(open, on_exec) {
                Ok(number) => numbers.push(number as i32),
                Err(_) => received.flags |= libc::MSG_CTRUNC,
            }
        }
        let descriptors = (!numbers.is_empty()).then(|| Control::of_descriptors(&numbers));
        let mut bytes: Vec<_> =
            received.controls.iter().chain(&descriptors).flat_map(Control::encode).collect();
        bytes.truncate(room as usize);
        self.memory.write(into, &bytes)?;
        Ok(bytes.len() as u64)
    }

    /// A file that the guest still has open shares its position and flags with the new descriptor.
    fn install_received(&mut self, open: Description, flags: i32) -> Reply {
        let file = |open: &Description| open.host().map(|host| std::sync::Arc::as_ptr(&host.fd));
        let same = self.table().descriptions().find(|(_, other)| file(other) == file(&open));
        let Some(id) = same.map(|it| it.0) else { return self.install(open, flags) };
        let (number, close_on_exec) = (self.free_number(0)?, flags & libc::O_CLOEXEC != 0);
        self.table_mut().alias(number, FdEntry { id, close_on_exec });
        Ok(number as u64)
    }

    /// A file that the guest sent to itself comes back as it was. Any other counts as given.
    fn describe_received(&mut self, file: OwnedFd) -> Result<Description, Errno> {
        let key = |fd: &OwnedFd| {
            Some((identity(&rustix::fs::fstat(fd).ok()?), rustix::fs::fcntl_getfl(fd).ok()?))
        };
        let (wanted, sent) = (key(&file), &mut self.files.in_flight);
        match sent.iter().position(|open| open.host().is_some_and(|host| key(&host.fd) == wanted)) {
            Some(index) => Ok(sent.remove(index)),
            None => Description::given(0, &Descriptor::shared(file)),
        }
    }
}
