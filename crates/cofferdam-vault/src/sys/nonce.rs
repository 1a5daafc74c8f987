//! Nonces: a count from a random 96-bit start, which each forked child draws anew.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cofferdam_os::pkey::Key;
use rustix::io::{Result, retry_on_intr};
use rustix::mm::{Advice, ProtFlags};
use rustix::rand::{GetRandomFlags, getrandom};

use super::WRITABLE;
use super::area::Area;

pub(super) type Nonce = [u8; 12];

/// The counter's page, which the kernel zeroes in any child, even one that ran no fork handler.
pub(super) struct Nonces(Area);

#[repr(C)]
struct Counter {
    /// The random start, or zero before its first use.
    start: [AtomicU64; 2],
    count: AtomicU64,
}

impl Nonces {
    pub fn new() -> Result<Self> {
        let area = Area::new(size_of::<Counter>(), ProtFlags::empty())?;
        // SAFETY: the area is new, and zeros are what a child's counter is to hold.
        unsafe {
            area.advise(Advice::LinuxWipeOnFork)?;
            area.protect(WRITABLE, Key::HOST)?;
        }
        Ok(Self(area))
    }

    #[inline]
    pub fn next(&self) -> Nonce {
        let counter = self.counter();
        let [low, high] = [drawn(&counter.start[0]), drawn(&counter.start[1])].map(u128::from);
        let sum = (high << 64 | low).wrapping_add(counter.count.fetch_add(1, Relaxed).into());
        *sum.to_le_bytes().first_chunk().expect("a nonce is shorter")
    }

    /// Forces a new random start, for a child under an emulator that ignores `MADV_WIPEONFORK`.
    pub fn reseed(&self) {
        self.counter().start.iter().for_each(|word| word.store(0, Relaxed));
    }

    #[inline(always)]
    fn counter(&self) -> &Counter {
        // SAFETY: the page is writable, and holds only the counter.
        unsafe { &*self.0.pointer().cast() }
    }
}

impl Drop for Nonces {
    fn drop(&mut self) {
        // SAFETY: no reference outlives `self`.
        unsafe { self.0.empty() };
    }
}

#[inline(always)]
fn drawn(word: &AtomicU64) -> u64 {
    #[cold]
    fn draw(word: &AtomicU64) -> u64 {
        let mut bytes = [0; 8];
        fill_randomly(&mut bytes).expect("the kernel has given random bytes before");
        let new = u64::from_ne_bytes(bytes).max(1);
        word.compare_exchange(0, new, Relaxed, Relaxed).err().unwrap_or(new)
    }
    match word.load(Relaxed) {
        0 => draw(word),
        value => value,
    }
}

/// The kernel gives up to 256 bytes whole or not at all.
pub(super) fn fill_randomly(bytes: &mut [u8]) -> Result<()> {
    assert!(bytes.len() <= 256);
    retry_on_intr(|| getrandom(&mut *bytes, GetRandomFlags::empty())).map(drop)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::io::{Read, Write};

    use super::*;

    #[test]
    fn nonces_differ_between_threads_and_in_a_child_that_ran_no_fork_handler() {
        let nonces = Nonces::new().unwrap();
        let hundred = || std::array::from_fn::<_, 100, _>(|_| nonces.next());
        let mut all = hundred().to_vec();
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        // SAFETY: the child takes no lock, and ends at once.
        unsafe {
            let child = libc::syscall(libc::SYS_clone, libc::SIGCHLD as usize, 0usize) as i32;
            if child == 0 {
                libc::_exit(writer.write_all(hundred().as_flattened()).is_err().into());
            }
            assert_eq!(libc::waitpid(child, std::ptr::null_mut(), 0), child);
        }
        let mut childs = [Nonce::default(); 100];
        reader.read_exact(childs.as_flattened_mut()).unwrap();
        all.extend(childs);
        std::thread::scope(|scope| {
            let threads = [scope.spawn(hundred), scope.spawn(hundred)];
            all.extend(threads.into_iter().flat_map(|thread| thread.join().unwrap()));
        });
        assert_eq!(all.into_iter().collect::<HashSet<_>>().len(), 400);
    }
}
