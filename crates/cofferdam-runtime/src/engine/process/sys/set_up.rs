//! A new child's program: the stub, and the steps by which it maps its memory and confines itself.
//!
//! No guest code has run yet, so these steps need no approval.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;

use cofferdam_os::pages::Source;
use object::elf;
use rustix::fs::MemfdFlags;
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::ProtFlags;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

use super::handle::{Lifeline, socket_pair};
use super::mailbox::{Mailbox, SIGNAL_STACK};
use super::{
    INTERRUPT, LARGEST_PAGE, Listener, MAILBOX_ADDRESS, Process, STEPS_ADDRESS, Step, cpu, filter,
};

const HANDLED: [i32; 7] = [
    libc::SIGSYS,
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGTRAP,
    INTERRUPT,
];

const SA_RESTORER: i32 = 0x0400_0000;

/// Where the data that steps point to lies, just below the steps.
const DATA_ADDRESS: u64 = STEPS_ADDRESS - DATA_BYTES as u64;
const DATA_BYTES: usize = 2048;

/// A child that is about to be started.
pub(crate) struct Launch<'a> {
    mailbox: &'a Mailbox,
    steps: Vec<Step>,
    data: Vec<u8>,
    /// The descriptors that the child has under the host's numbers, until it is set up.
    inherited: Vec<RawFd>,
}

impl<'a> Launch<'a> {
    pub fn new(mailbox: &'a Mailbox) -> Self {
        let mut launch = Self { mailbox, steps: vec![], data: vec![], inherited: vec![] };
        let source = Source::Shared(mailbox.file().as_fd(), 0);
        let range = MAILBOX_ADDRESS..MAILBOX_ADDRESS + Mailbox::BYTES;
        launch.map(range, ProtFlags::READ | ProtFlags::WRITE, source);
        launch
    }

    pub fn map(&mut self, range: Range<u64>, rights: ProtFlags, source: Source<'a>) {
        let number = source.file().map(|file| file.as_raw_fd());
        self.inherited.extend(number.filter(|number| !self.inherited.contains(number)));
        self.steps.push(Step::map(range, rights, source, number.unwrap_or(-1)));
    }

    /// Keeps all that has been mapped so far out of core dumps.
    pub fn keep_out_of_core_dumps(&mut self) {
        let marks: Vec<_> = self.steps.iter().filter_map(Step::keep_out_of_core_dumps).collect();
        self.steps.extend(marks);
    }

    /// Starts the child, and waits until it is confined. The child keeps the memory file under the
    /// host's number for it. Also returns a number under which it may be lent other files.
    pub fn start(mut self) -> io::Result<(Process, Listener, RawFd)> {
        let (lifeline, childs_lifeline) = Lifeline::new()?;
        let (handover, childs_handover) = socket_pair()?;
        let kept = [childs_lifeline.as_fd(), childs_handover.as_fd(), self.mailbox.file().as_fd()]
            .map(|file| file.as_raw_fd());
        let mut unused = (0..).filter(|number| !kept.contains(number));
        let [listener, spare] = std::array::from_fn(|_| unused.next().unwrap_or(-1));
        self.inherited.extend(kept);

        self.shed_inheritance(kept);
        self.catch_signals();
        self.confine(childs_handover.as_raw_fd(), listener);
        let program = self.program()?;
        let process = super::spawn::spawn(program.as_fd(), (lifeline, kept[0]), &self.inherited)?;
        retry_on_intr(|| process.watch(handover.as_fd(), None))?;
        let listener = receive_descriptor(handover.as_fd())
            .map_err(|errno| self.mailbox.failure().unwrap_or(errno))?;
        Ok((process, Listener(listener.into()), spare))
    }

    /// Gives up all that `exec` left or made: descriptors, a stack, the vDSO, core dumps.
    fn shed_inheritance(&mut self, mut kept: [RawFd; 3]) {
        kept.sort_unstable();
        let mut next = 0;
        for end in kept.map(|number| number as u64).into_iter().chain([u32::MAX.into()]) {
            if next < end {
                self.step(libc::SYS_close_range, &[next, end - 1]);
            }
            next = end + 1;
        }
        let name = self.place(b"cofferdam-guest\0");
        self.step(libc::SYS_prctl, &[libc::PR_SET_NAME as u64, name]);
        self.step(libc::SYS_prctl, &[libc::PR_SET_DUMPABLE as u64, 0]);
        // A kernel that seals the vDSO refuses to unmap, and then the stack must at least not grow.
        let nothing = self.place(&[0u64; 2]);
        self.step(libc::SYS_prlimit64, &[0, libc::RLIMIT_STACK.into(), nothing]);
        let above = |&end| Step::unmap(MAILBOX_ADDRESS + Mailbox::BYTES..end).optional();
        self.steps.extend(cpu::ADDRESS_SPACE_ENDS.iter().map(above));
    }

    /// Handles faults and the interrupt. Other signals stay blocked, since the host acts on those.
    fn catch_signals(&mut self) {
        let stub = cpu::stub();
        let flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART | SA_RESTORER;
        let action = self.place(&[stub.handler, flags as u64, stub.restorer, u64::MAX]);
        let (stack, blocked) = (self.place(&SIGNAL_STACK), self.place(&BLOCKED));
        self.step(libc::SYS_sigaltstack, &[stack]);
        for signal in HANDLED {
            self.step(libc::SYS_rt_sigaction, &[signal as u64, action, 0, 8]);
        }
        self.step(libc::SYS_rt_sigprocmask, &[libc::SIG_SETMASK as u64, blocked, 0, 8]);
    }

    /// Installs the filter, whose listener gets the lowest free number, and sends that to the host.
    fn confine(&mut self, handover: RawFd, listener: RawFd) {
        let instructions = filter::program(handover, listener);
        let first = self.place_bytes(bytemuck::cast_slice(&instructions));
        let program = self.place(&[instructions.len() as u64, first]);
        let mode = libc::SECCOMP_SET_MODE_FILTER.into();
        self.step(libc::SYS_seccomp, &[mode, filter::flags(), program]);

        // An `iovec` of any one byte, a `cmsghdr` with the descriptor, and the `msghdr`.
        let text = self.place(&[DATA_ADDRESS, 1]);
        let rights = self.place(&[20, 0, libc::SOL_SOCKET, libc::SCM_RIGHTS, listener, 0]);
        let message = self.place(&[0, 0, text, 1, rights, 24, 0]);
        self.step(libc::SYS_sendmsg, &[handover as u64, message]);
        self.step(libc::SYS_close, &[handover as u64]);
        self.step(libc::SYS_close, &[listener as u64]);
    }

    fn step(&mut self, number: i64, args: &[u64]) {
        self.steps.push(Step::new(number, args));
    }

    /// Adds `value` to the data, and returns the address that it will have in the child.
    fn place<T: bytemuck::Pod>(&mut self, value: &T) -> u64 {
        self.place_bytes(bytemuck::bytes_of(value))
    }

    fn place_bytes(&mut self, bytes: &[u8]) -> u64 {
        let address = DATA_ADDRESS + self.data.len() as u64;
        self.data.extend(bytes);
        assert!(self.data.len() <= DATA_BYTES && bytes.len().is_multiple_of(8));
        address
    }

    /// A static executable with two segments: the stub, and the steps with their data.
    fn program(&mut self) -> io::Result<File> {
        self.data.resize(DATA_BYTES, 0);
        self.steps.push(Step::END);
        self.data.extend(bytemuck::cast_slice(&self.steps));
        let (stub, file) = (cpu::stub(), executable_file()?);

        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let mut headers = vec![
            u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0"),
            0,
            pair(u32::from(elf::ET_EXEC) | u32::from(crate::arch::ELF_MACHINE) << 16, 1),
            stub.entry,
            64,
            0,
            pair(0, 64 | 56 << 16),
            3,
        ];
        let segments = [
            (stub.start(), stub.bytes, elf::PF_R | elf::PF_X),
            (DATA_ADDRESS, &self.data, elf::PF_R),
        ];
        let mut end = 0u64;
        for (address, bytes, flags) in segments {
            let offset = end.next_multiple_of(LARGEST_PAGE) + address % LARGEST_PAGE;
            let (kind, size) = (pair(elf::PT_LOAD, flags), bytes.len() as u64);
            headers.extend([kind, offset, address, address, size, size, LARGEST_PAGE]);
            file.write_all_at(bytes, offset)?;
            end = offset + size;
        }
        headers.extend([pair(elf::PT_GNU_STACK, elf::PF_R | elf::PF_W), 0, 0, 0, 0, 0, 0]);
        file.write_all_at(bytemuck::cast_slice(&headers), 0)?;
        Ok(file)
    }
}

/// The steps that remove what a start leaves in the child. Its list of steps shows the mappings that
/// the guest had then. Its first stack is writable, and stays if the kernel has sealed the vDSO,
/// in which case these steps fail.
pub(crate) fn leftovers() -> Vec<Step> {
    let above = |&end| Step::unmap(MAILBOX_ADDRESS + Mailbox::BYTES..end);
    let list = Step::unmap(STEPS_ADDRESS - LARGEST_PAGE..MAILBOX_ADDRESS);
    cpu::ADDRESS_SPACE_ENDS.iter().map(above).chain([list]).collect()
}

/// The signal mask while the guest runs.
pub(super) const BLOCKED: u64 = {
    let (mut mask, mut index) = (u64::MAX, 0);
    while index < HANDLED.len() {
        mask &= !(1 << (HANDLED[index] - 1));
        index += 1;
    }
    mask
};

fn executable_file() -> io::Result<File> {
    let create = |flags| rustix::fs::memfd_create("cofferdam-guest", MemfdFlags::CLOEXEC | flags);
    // Before Linux 6.3 the flag is unknown, and not needed.
    let file = match create(MemfdFlags::EXEC) {
        Err(Errno::INVAL) => create(MemfdFlags::empty()),
        created => created,
    };
    Ok(file?.into())
}

fn receive_descriptor(socket: BorrowedFd<'_>) -> Result<OwnedFd, Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut byte, mut control) = ([0], RecvAncillaryBuffer::new(&mut space));
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut byte)], &mut control, flags)
        .map_err(|_| Errno::SRCH)?;
    match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(mut files)) => files.next().ok_or(Errno::MFILE),
        _ => Err(Errno::MFILE),
    }
}
