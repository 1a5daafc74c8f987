//! The guest's side of host calls.

use bytemuck::Pod;
use cofferdam::embed::{REFUSED, host_call};

use crate::last_error::{self, Part};
use crate::status::Status;

/// The service that fetches part of the guest's latest failure. The core's are all below it.
pub const ERROR_SERVICE: u64 = 0x100;

/// The service that runs the function with this name. Its number is a hash, and not a position in a
/// list, because a guest may link another version of this library.
pub const fn service(name: &str) -> u64 {
    let (mut hash, mut bytes) = (0xcbf2_9ce4_8422_2325_u64, name.as_bytes());
    while let [byte, rest @ ..] = bytes {
        (hash, bytes) = ((hash ^ *byte as u64).wrapping_mul(0x100_0000_01b3), rest);
    }
    hash | 1 << 63
}

/// A function's arguments, one after another.
pub struct Request {
    pub bytes: [u8; 64],
    position: usize,
}

impl Request {
    pub fn new() -> Self {
        Self { bytes: [0; 64], position: 0 }
    }

    pub fn put<T: Pod>(&mut self, argument: T) {
        self.next::<T>().copy_from_slice(bytemuck::bytes_of(&argument));
    }

    pub fn take<T: Pod>(&mut self) -> T {
        bytemuck::pod_read_unaligned(self.next::<T>())
    }

    fn next<T>(&mut self) -> &mut [u8] {
        self.position += size_of::<T>();
        &mut self.bytes[self.position - size_of::<T>()..self.position]
    }

    /// # Safety
    /// The host may write wherever the function for `service` writes, given these arguments.
    pub(super) unsafe fn send(&self, service: u64) -> Status {
        // SAFETY: the host writes only where the function's caller has asked it to.
        match unsafe {
            host_call(service, [self.bytes.as_ptr().expose_provenance() as u64, 0, 0, 0, 0])
        } {
            0 => Status::OK,
            REFUSED => last_error::set(Status::UNAVAILABLE.because(
                "a guest can use the C API only during a call that was made through it, and not \
                 in a constructor",
            )),
            status => {
                last_error::set_in_the_host();
                Status(status as i32)
            }
        }
    }
}

pub fn fetch_error(part: Part, index: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0u8; 256];
    loop {
        let (address, space) = (bytes.as_mut_ptr().expose_provenance() as u64, bytes.len() as u64);
        // SAFETY: the host writes at most `space` bytes.
        let length =
            unsafe { host_call(ERROR_SERVICE, [part as u64, index as u64, address, space, 0]) };
        bytes.resize(Some(length).filter(|&length| length != REFUSED)? as usize, 0);
        if length <= space {
            return Some(bytes);
        }
    }
}
