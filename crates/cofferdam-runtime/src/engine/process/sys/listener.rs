//! The host's end of the filter, where the child's steps wait for approval.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use cofferdam_os::descriptor::Descriptor;
use libc::{seccomp_notif, seccomp_notif_addfd, seccomp_notif_resp};
use rustix::io::{Errno, Result};
use rustix::ioctl::{IntegerSetter, Opcode, Updater, ioctl, opcode};

use super::{Step, cpu};

const RECEIVE: Opcode = opcode::read_write::<seccomp_notif>(b'!', 0);
const SEND: Opcode = opcode::read_write::<seccomp_notif_resp>(b'!', 1);
const IS_VALID: Opcode = opcode::write::<u64>(b'!', 2);
const ADD_DESCRIPTOR: Opcode = opcode::write::<seccomp_notif_addfd>(b'!', 3);
const SET_FLAGS: Opcode = opcode::write::<u64>(b'!', 4);

pub(crate) struct Listener(pub(super) Descriptor);

/// The kernel's word that the child's only thread is waiting in a system call.
pub(crate) struct Request {
    id: u64,
    step: Step,
    /// The address at which the thread will go on.
    next: u64,
}

impl Request {
    pub fn is_for(&self, step: &Step) -> bool {
        self.step == *step && self.next == cpu::stub().after_step
    }

    pub fn is_to_park(&self) -> bool {
        Some(self.next) == cpu::stub().after_park
    }
}

/// Each method fails with `ENOENT` if the child has left its system call meanwhile.
impl Listener {
    /// Takes the next request. The descriptor must be readable, or this blocks.
    pub fn receive(&self) -> Result<Request> {
        // SAFETY: the structure is plain integers, and is the one that the opcode names.
        let seccomp_notif { id, data, .. } =
            unsafe { self.control::<RECEIVE, _>(std::mem::zeroed()) }?;
        let step = Step::new(data.nr.into(), &data.args);
        Ok(Request { id, step, next: data.instruction_pointer })
    }

    pub fn is_waiting(&self, request: &Request) -> bool {
        // SAFETY: the opcode takes the request's number.
        unsafe { self.control::<IS_VALID, _>(request.id) }.is_ok()
    }

    /// Has each side wake the other on its own CPU, or on any. It fails before Linux 6.6.
    pub fn set_same_cpu(&self, is_same: bool) -> Result<()> {
        // SAFETY: the opcode takes its flags by value, and this is the only one.
        unsafe { ioctl(&self.0, IntegerSetter::<SET_FLAGS>::new_usize(is_same.into())) }
    }

    /// Gives the child `file` as its descriptor `number`.
    pub fn lend(&self, request: &Request, file: BorrowedFd<'_>, number: RawFd) -> Result<()> {
        let addition = seccomp_notif_addfd {
            id: request.id,
            flags: libc::SECCOMP_ADDFD_FLAG_SETFD as u32,
            srcfd: file.as_raw_fd() as u32,
            newfd: number as u32,
            newfd_flags: 0,
        };
        // SAFETY: the structure is the one that the opcode names.
        unsafe { self.control::<ADD_DESCRIPTOR, _>(addition) }.map(drop)
    }

    /// Lets the call go ahead. No step has a pointer in it, so nothing can change after the check.
    pub fn approve(&self, request: Request) -> Result<()> {
        self.respond(request, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32)
    }

    /// Ends the call without carrying it out.
    pub fn dismiss(&self, request: Request) -> Result<()> {
        self.respond(request, 0)
    }

    fn respond(&self, request: Request, flags: u32) -> Result<()> {
        let response = seccomp_notif_resp { id: request.id, val: 0, error: 0, flags };
        // SAFETY: the structure is the one that the opcode names.
        unsafe { self.control::<SEND, _>(response) }.map(drop)
    }

    /// # Safety
    /// `T` is the structure that `OPCODE` takes.
    unsafe fn control<const OPCODE: Opcode, T>(&self, mut argument: T) -> Result<T> {
        loop {
            // SAFETY: passed on to the caller.
            match unsafe { ioctl(&self.0, Updater::<OPCODE, T>::new(&mut argument)) } {
                Err(Errno::INTR) => {}
                done => return done.and(Ok(argument)),
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
