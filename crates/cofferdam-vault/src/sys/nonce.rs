//! Nonces: a count from a random 96-bit start, which each forked child draws anew.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cofferdam_os::checked::CheckedWord;
use cofferdam_os::pkey::Key;
use rustix::io::{Result, retry_on_intr};
use rustix::mm::{Advice, ProtFlags};
use rustix::rand::{GetRandomFlags, getrandom};

use super::WRITABLE;
use super::area::Area;

pub(super) type Nonce = [u8; 12];

pub(super) struct Nonces {
    /// Holds the start. The kernel zeroes it in any child, even one that ran no fork handler.
    page: Area,
    /// Turning it back would repeat nonces. It lasts for decades of nothing but encrypting.
    count: CheckedWord<52>,
}

impl Nonces {
    pub fn new() -> Result<Self> {
        let area = Area::new(size_of::<Nonce>(), ProtFlags::empty())?;
        // SAFETY: the area is new, and zeros are what a child's start is to be.
        unsafe {
            area.advise(Advice::LinuxWipeOnFork)?;
            area.protect(WRITABLE, Key::HOST)?;
        }
        Ok(Self { page: area, count: CheckedWord::new(0) })
    }

    #[inline]
    pub fn next(&self) -> Nonce {
        let [low, high] = self.start().each_ref().map(|word| u128::from(drawn(word)));
        let sum = (high << 64 | low).wrapping_add(self.count.add(1).into());
        *sum.to_le_bytes().first_chunk().expect("a nonce is shorter")
    }

    /// Forces a new random start, for a child under an emulator that ignores `MADV_WIPEONFORK`.
    pub fn reseed(&self) {
        self.start().iter().for_each(|word| word.store(0, Relaxed));
    }

    /// The random start, or zeros before its first use.
    #[inline(always)]
    fn start(&self) -> &[AtomicU64; 2] {
        // SAFETY: the page is writable, and holds nothing else.
        unsafe { &*self.page.pointer().cast() }
    }
}

impl Drop for Nonces {
    fn drop(&mut self) {
        // SAFETY: no reference outlives `self`.
        unsafe { self.page.empty() };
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
