//! An over-read of the whole process, and a core dump, find neither a secret nor a key to it.

use std::hint::black_box;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use cofferdam::{Seal, Technique, Vault};
use testkit::over_read::{Scanner, Secret};
use testkit::vaults::*;
use testkit::{child, needs};

const NOWHERE: [&str; 0] = [];

/// Makes the keyring, and gives a new secret and a scanner for both.
fn secret_and_scanner() -> (Secret, Scanner) {
    become_ordinary(1 << 20);
    drop(using(Technique::Cipher).bytes(1).unwrap());
    let secret = Secret::new(64);
    let scanner = Scanner::new(&[&secret, &Secret::of_keyring()]);
    (secret, scanner)
}

/// Takes the secret through every path that handles it or a key, and looks after each.
fn use_in_every_way(technique: Technique, secret: &Secret, look: impl Fn(&str)) -> Vault {
    let mut vault = using(technique).bytes(4096).unwrap();
    vault.write(|bytes| secret.write_to(bytes)).unwrap();
    look("a write");
    park_all();
    look("parking");
    assert!(vault.read(|bytes| secret.is(&bytes[..64])).unwrap());
    look("unparking");
    set_aside_in_registers(&mut vault);
    child::passes_in_fork(|| look("a fork, in the child"));
    look("a fork");
    let seal = Seal::new(&()).unwrap();
    assert!(seal.pointer(1).open(1).is_ok());
    look("sealing");
    let mut stack = using(technique).stack(64 << 10).unwrap();
    stack.run(|| vault.read(spill)).unwrap().unwrap();
    look("spilling");
    set_aside_in_registers(&mut vault);
    vault
}

/// `memmove` leaves the bytes in vector registers.
fn set_aside_in_registers(vault: &mut Vault) {
    vault.write(|bytes| bytes.copy_within(..black_box(64), 1024)).unwrap();
}

fn spill(bytes: &[u8]) {
    black_box([[0; 64], *bytes.first_chunk::<64>().unwrap(), [0; 64]]);
}

pub fn handle(signal: i32, flags: i32) {
    extern "C" fn note(_: i32) {
        HAS_COME.store(true, SeqCst);
    }
    // SAFETY: the handler is async-signal-safe.
    unsafe {
        let sa_sigaction = note as *const () as usize;
        let action = libc::sigaction { sa_sigaction, sa_flags: flags, ..std::mem::zeroed() };
        assert_eq!(libc::sigaction(signal, &action, std::ptr::null_mut()), 0);
    }
}

static HAS_COME: AtomicBool = AtomicBool::new(false);

/// Runs `body` so far down the stack that looking afterwards overwrites nothing that it left.
#[inline(never)]
pub fn far_down<R>(body: impl FnOnce() -> R) -> R {
    let padding = black_box([0u8; 16 << 10]);
    (body(), black_box(&padding)).0
}

#[test]
fn with_no_vault_the_over_read_finds_the_secret() {
    child::passes(|| {
        let (secret, scanner) = secret_and_scanner();
        assert_eq!(scanner.find_in_process(), NOWHERE);
        let mut plain = vec![0; 65];
        secret.write_to(&mut plain[1..]);
        assert!(!scanner.find_in_process().is_empty());
        plain.fill(0);
        assert_eq!(scanner.find_in_process(), NOWHERE);

        // It finds a part of the keys too, and what a scope spills on an ordinary stack.
        Secret::of_keyring().write_to(black_box(&mut plain));
        assert!(!scanner.find_in_process().is_empty());
        black_box(&mut plain).fill(0);
        let mut vault = Vault::new("spilt", 64).unwrap();
        vault
            .write(|bytes| _ = (secret.write_to(bytes), far_down(|| far_down(|| spill(bytes)))))
            .unwrap();
        assert!(!scanner.find_in_process().is_empty());
    });
}

fn assert_nothing_is_found(techniques: Vec<Technique>) {
    let (secret, scanner) = secret_and_scanner();
    handle(libc::SIGUSR1, libc::SA_ONSTACK);
    let look = |after: &str| {
        // A signal writes all the registers to memory.
        // SAFETY: it has a handler.
        unsafe { libc::raise(libc::SIGUSR1) };
        // Another thread looks, so as to overwrite nothing on this one's stack.
        let finds = std::thread::scope(|scope| scope.spawn(|| scanner.find_in_data()).join());
        assert_eq!(finds.unwrap(), NOWHERE, "after {after}");
    };
    for technique in techniques {
        let vault = use_in_every_way(technique, &secret, look);
        look("a copy");
        assert_eq!(scanner.find_in_process(), NOWHERE);
        drop(vault);
    }
    look("dropping");
}

#[test]
fn with_any_technique_it_finds_neither_the_secret_nor_a_key() {
    child::passes(|| assert_nothing_is_found(techniques()));
}

#[test]
fn nor_does_it_where_the_keyring_has_no_protection_key() {
    child::passes(|| {
        take_all_keys();
        assert_nothing_is_found(vec![Technique::Auto, Technique::Cipher]);
    });
}

#[test]
fn a_secret_from_a_file_passes_through_no_other_memory() {
    child::passes(|| {
        let (secret, scanner) = secret_and_scanner();
        let (reader, mut writer) = std::io::pipe().unwrap();
        let send = |bytes: &mut [u8]| {
            secret.write_to(bytes);
            std::io::Write::write_all(&mut writer, bytes)
        };
        Vault::new("source", 64).unwrap().write(send).unwrap().unwrap();
        drop(writer);
        let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&reader));
        let vault = far_down(|| Vault::builder("from a pipe").file(path).unwrap());
        assert_eq!(scanner.find_in_process(), NOWHERE);
        assert!(vault.read(|bytes| secret.is(bytes)).unwrap());
    });
}

#[test]
fn a_signal_in_the_midst_of_the_cipher_leaves_no_key_in_its_frame() {
    child::passes(|| {
        let (secret, scanner) = secret_and_scanner();
        // The child has one thread, so that is the one that gets the timer's signals.
        child::passes_in_fork(|| {
            let mut vault = using(Technique::Cipher).bytes(256 << 10).unwrap();
            vault
                .write(|bytes| bytes.chunks_mut(64).for_each(|part| secret.write_to(part)))
                .unwrap();
            let alternate = vec![0u8; 64 << 10].leak().as_mut_ptr_range();
            let stack =
                libc::stack_t { ss_sp: alternate.start.cast(), ss_flags: 0, ss_size: 64 << 10 };
            // SAFETY: the stack is never freed.
            unsafe { libc::sigaltstack(&stack, std::ptr::null_mut()) };
            for round in 0..100 {
                handle(libc::SIGALRM, [0, libc::SA_ONSTACK][round % 2]);
                let mut timer = [libc::timeval { tv_sec: 0, tv_usec: 0 }; 2];
                timer[1].tv_usec = 100 + 3 * round as i64;
                // SAFETY: that is the layout of an `itimerval`.
                unsafe { libc::syscall(libc::SYS_setitimer, libc::ITIMER_REAL, &timer, 0) };
                far_down(|| {
                    while !HAS_COME.swap(false, SeqCst) {
                        vault.write(|_| ()).unwrap();
                    }
                });
                for top in [(&raw const timer).addr() & !7, alternate.end.addr()] {
                    // SAFETY: both stacks reach that far down.
                    let used =
                        unsafe { std::slice::from_raw_parts((top - (60 << 10)) as _, 60 << 10) };
                    assert_eq!(scanner.find_in(used), None, "in round {round}");
                }
            }
        });
    });
}

/// Crashes a forked child that holds what `before_crash` returns, and searches its core dump.
pub fn find_in_dump<T>(scanner: &Scanner, before_crash: &dyn Fn() -> T) -> Option<usize> {
    let directory = tempfile::tempdir().unwrap();
    last_words(|| {
        std::env::set_current_dir(&directory).unwrap();
        child::set_limit(libc::RLIMIT_CORE, libc::RLIM_INFINITY);
        let _held = far_down(before_crash);
        poke(8, 0);
    });
    let dump = directory.path().read_dir().unwrap().next().expect("no core was dumped");
    scanner.find_in_file(&dump.unwrap().path())
}

#[test]
fn a_core_dump_holds_neither() {
    needs::core_dumps();
    child::passes(|| {
        let (secret, scanner) = secret_and_scanner();
        let find_in_dump =
            |before_crash: &dyn Fn() -> Option<Vault>| find_in_dump(&scanner, before_crash);
        let with_no_vault = || {
            secret.write_to(black_box(vec![0; 64].leak()));
            None
        };
        assert!(find_in_dump(&with_no_vault).is_some());
        for technique in techniques() {
            let closed = || Some(use_in_every_way(technique, &secret, |_| ()));
            let open = || closed().inspect(|vault| vault.open_raw(false).unwrap());
            assert_eq!((find_in_dump(&closed), find_in_dump(&open)), (None, None), "{technique}");
        }
    });
}
