//! What the tests of vaults share.

use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;

use cofferdam::{Technique, Vault, VaultBuilder};

use crate::child;

/// The techniques that this machine has.
pub fn techniques() -> Vec<Technique> {
    [faulting_techniques(), vec![Technique::Cipher]].concat()
}

/// The techniques under which touching a closed vault is a fault.
pub fn faulting_techniques() -> Vec<Technique> {
    [Technique::Keys, Technique::Pages].into_iter().filter(|each| each.is_available()).collect()
}

pub fn using(technique: Technique) -> VaultBuilder {
    Vault::builder(&format!("test of {technique}")).technique(technique)
}

/// 32 bytes, the first eight of which are `number`.
pub fn numbered(builder: &VaultBuilder, number: usize) -> Vault {
    let mut vault = builder.bytes(32).unwrap();
    set(&mut vault, number);
    vault
}

pub fn set(vault: &mut Vault, number: usize) {
    vault.write(|bytes| bytes[..8].copy_from_slice(&number.to_ne_bytes())).unwrap();
}

pub fn get(vault: &Vault) -> usize {
    vault.read(number_in).unwrap()
}

pub fn number_in(bytes: &[u8]) -> usize {
    usize::from_ne_bytes(*bytes.first_chunk().unwrap())
}

pub fn address(vault: &Vault) -> usize {
    vault.as_ptr().cast::<u8>().expose_provenance()
}

/// What a stray read of a word would get, unless it would fault.
pub fn peek(address: usize) -> Option<usize> {
    let mut word = 0;
    copy(address, (&raw mut word).expose_provenance()).then_some(word)
}

/// True if a stray write would go through. The memory is left as it is.
pub fn is_writable(address: usize) -> bool {
    copy(address, address)
}

pub fn poke(address: usize, word: usize) {
    // SAFETY: none. It plays a stray write, to memory that nothing refers to.
    unsafe { (address as *mut usize).write_volatile(word) };
}

fn copy(from: usize, to: usize) -> bool {
    let (reader, writer) = std::io::pipe().unwrap();
    // SAFETY: the kernel checks both addresses, and the callers write a local or the same bytes.
    unsafe {
        libc::write(writer.as_raw_fd(), from as _, 8) == 8
            && libc::read(reader.as_raw_fd(), to as _, 8) == 8
    }
}

/// Runs `body` in a forked child, which must die of `SIGSEGV`. Returns its standard error.
#[track_caller]
pub fn last_words(body: impl FnOnce()) -> String {
    let (reader, writer) = std::io::pipe().unwrap();
    let mut status = 0;
    // SAFETY: the child never returns, and the status is a local.
    let words = unsafe {
        let forked = libc::fork();
        if forked == 0 {
            libc::dup2(writer.as_raw_fd(), libc::STDERR_FILENO);
            child::finish(body);
        }
        drop(writer);
        let words = std::io::read_to_string(reader).unwrap();
        libc::waitpid(forked, &mut status, 0);
        words
    };
    let status = std::process::ExitStatus::from_raw(status);
    assert_eq!(status.signal(), Some(libc::SIGSEGV), "{status}: {words}");
    words
}

/// Makes this process an ordinary user's, which may lock `bytes`, or less if that is its limit.
pub fn become_ordinary(bytes: u64) {
    // Some kernels count secret memory by user, so each test is another.
    let user = 40_000 + std::process::id() % 20_000;
    let most = rustix::process::getrlimit(rustix::process::Resource::Memlock).maximum;
    child::set_limit(libc::RLIMIT_MEMLOCK, bytes.min(most.unwrap_or(bytes)));
    if crate::needs::is_root() {
        // SAFETY: they take only numbers.
        unsafe {
            assert_eq!((libc::setgid(user), libc::setuid(user)), (0, 0));
            libc::prctl(libc::PR_SET_DUMPABLE, 1);
        }
    }
}

/// Has every idle secret vault parked, in a process that may lock 1 MiB.
pub fn park_all() {
    drop(using(Technique::Pages).bytes(900 << 10).unwrap());
}

/// Leaves Cofferdam as it is on a CPU without protection keys.
pub fn take_all_keys() {
    // SAFETY: the keys are never used.
    while unsafe { libc::syscall(libc::SYS_pkey_alloc, 0, 1) } >= 0 {}
}

pub fn on_another_thread<R: Send>(
    body: impl FnOnce() -> R + Send,
    around: impl FnOnce(&mut dyn FnMut()),
) -> R {
    // The thread starts first, since a thread that starts inside a scope shares that scope.
    let turn = std::sync::Barrier::new(2);
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| (turn.wait(), body(), turn.wait()).1);
        around(&mut || _ = (turn.wait(), turn.wait()));
        thread.join().unwrap()
    })
}
