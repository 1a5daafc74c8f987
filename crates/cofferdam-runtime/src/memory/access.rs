//! The one way in which the host reaches guest memory: by copying.

use bytemuck::Pod;

use super::Mapping;

/// The guest itself could not have made this access. Holds the first address at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BadAddress(pub u64);

/// Checked copies to and from a guest. No reference into its memory ever exists.
pub trait GuestMemory {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), BadAddress>;

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), BadAddress>;

    /// The error to report if a write has just failed because its page could not be kept out of swap.
    fn take_lock_failure(&mut self) -> Option<crate::Error> {
        None
    }

    /// Checks a buffer before an effect that could not be undone, such as draining a pipe.
    fn check_writable(&self, address: u64, length: u64) -> Result<(), BadAddress>;

    /// What is mapped, in ascending order.
    fn mappings(&self) -> &[Mapping];

    /// The policy's limit on memory.
    fn limit(&self) -> u64;

    /// The bytes that the mappings leave of the limit.
    fn room(&self) -> u64 {
        super::limit_in_force(self.limit())
            .saturating_sub(self.mappings().iter().map(Mapping::charge).sum())
    }

    fn read_value<T: Pod>(&self, address: u64) -> Result<T, BadAddress> {
        let mut value = T::zeroed();
        self.read(address, bytemuck::bytes_of_mut(&mut value))?;
        Ok(value)
    }

    fn write_value<T: Pod>(&mut self, address: u64, value: &T) -> Result<(), BadAddress> {
        self.write(address, bytemuck::bytes_of(value))
    }

    /// Reads up to a NUL, which is left out. `None` if the string is longer than `limit` bytes.
    fn read_c_string(&self, address: u64, limit: usize) -> Result<Option<Vec<u8>>, BadAddress> {
        // An aligned chunk never crosses into a page that the string does not reach.
        const CHUNK: u64 = 256;
        let mut text = Vec::new();
        while text.len() <= limit {
            let start = text.len();
            let next = address.wrapping_add(start as u64);
            text.resize(start + (CHUNK - next % CHUNK) as usize, 0);
            self.read(next, &mut text[start..])?;
            if let Some(end) = text[start..].iter().position(|&byte| byte == 0) {
                text.truncate(start + end);
                return Ok((text.len() <= limit).then_some(text));
            }
        }
        Ok(None)
    }
}
