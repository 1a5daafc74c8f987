//! System calls with wild arguments, and with arguments that change while they are checked.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::time::Duration;

use cofferdam::{Access, ErrorKind, Image, Ptr, Region};
use testkit::{child, guest_library, policy};

use crate::witness::{SECRET, Witness};

/// Past the last number that Linux has given out.
const NUMBERS: u64 = 480;

/// What the kernel knows of this process, less what changes by itself.
fn process_state() -> String {
    let kept = ["Umask", "Uid", "Gid", "SigIgn", "SigCgt", "Cap", "NoNewPrivs", "Cpus_allowed"];
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let status = status.lines().filter(|line| kept.iter().any(|name| line.starts_with(name)));
    let limits = fs::read_to_string("/proc/self/limits").unwrap();
    format!("{:?}", (Vec::from_iter(status), limits, std::env::current_dir(), child::descriptors()))
}

/// `COFFERDAM_WILD_ROUNDS` makes it longer.
#[test]
fn every_number_with_wild_arguments() {
    child::passes(|| {
        type Syscall = fn(u64, u64, u64, u64, u64, u64, u64) -> u64;
        let witness = Witness::new();
        let libc = Image::open_with("libc.so.6", &policy().read(witness.file())).unwrap();
        let syscall = libc.function::<Syscall>("syscall").unwrap();
        let mut domain = libc.spawn().unwrap();
        let path = domain.copy_in_c_string(witness.file().as_os_str().as_bytes()).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        // Pointers to pointers, lengths and flags, as the structures of real calls hold.
        let buffer = domain.alloc::<u64>(1024).unwrap();
        let plausible = [path.address(), buffer.address(), witness.address(), 1, 8, 4096];
        let extreme = [0, 0, 0, 2, 3, -100_i64 as u64, u64::MAX, 1 << 31, 1 << 32, 1 << 63];
        let value = |random: &mut fastrand::Rng| match random.u8(..8) {
            0..3 => random.choice(plausible).unwrap(),
            3..5 => random.choice(extreme).unwrap(),
            5 => buffer.address() + random.u64(..8192),
            6 => random.u64(..32),
            _ => random.u64(..) >> random.u32(..64),
        };
        domain.checkpoint().unwrap();
        let getpid = (libc::SYS_getpid as u64, 0, 0, 0, 0, 0, 0);
        // The first call starts the watchdog, and the process engine's child.
        domain.canceller().and_then(|_| domain.call(&syscall, getpid)).unwrap();
        domain.set_timeout(Some(Duration::from_millis(20)));
        let before = process_state();

        let rounds = std::env::var("COFFERDAM_WILD_ROUNDS").map_or(8, |text| text.parse().unwrap());
        let mut returned = 0;
        for (_, number) in (0..rounds).flat_map(|round| (0..NUMBERS).map(move |each| (round, each)))
        {
            let words: Vec<_> = (0..1024).map(|_| value(&mut random)).collect();
            let [a, b, c, d, e, f] = [(); 6].map(|()| value(&mut random));
            let call = format!("system call {number} with {:x?}", [a, b, c, d, e, f]);
            if domain.write_slice(buffer, &words).is_err() {
                domain.rollback().unwrap();
            }
            match domain.call(&syscall, (number, a, b, c, d, e, f)) {
                Ok(_) => returned += 1,
                Err(error) => assert!(error.kind().ends_call(), "{call}: {error:#}"),
            }
            let read = domain.copy_out(buffer, 1024).unwrap_or_default();
            assert!(!read.contains(&SECRET), "{call} read the secret");
            witness.saw_no_change(&call);
        }
        assert!(returned > rounds * NUMBERS / 2, "only {returned} calls returned");
        domain.rollback().unwrap();
        domain.set_timeout(None);
        assert_ne!(domain.call(&syscall, getpid).unwrap(), 0);
        assert_eq!(process_state(), before);
    });
}

#[test]
fn a_path_that_another_thread_changes_leads_only_where_it_may() {
    let witness = Witness::new();
    let directory = tempfile::tempdir().unwrap();
    let [allowed, hidden] = ["a", "b"].map(|name| directory.path().join(name));
    fs::write(&allowed, "0").and_then(|()| fs::hard_link(witness.file(), &hidden)).unwrap();
    let file = guest_library("guards/greedy.c", &["-pthread"]);
    let image = Image::open_with(file, &policy().read(&allowed).hide(hidden)).unwrap();
    let first_digits = image.function::<fn(Ptr<u8>, i32) -> i32>("first_digits").unwrap();

    let (region, path) = (Region::new(4096).unwrap(), allowed.as_os_str().as_bytes());
    region.bytes_mut().unwrap()[..path.len()].copy_from_slice(path);
    let mut domain = image.spawn().unwrap();
    domain.grant(&region, Access::Read).unwrap();
    // SAFETY: the byte is in the Region, and the host uses it only atomically.
    let last = unsafe { AtomicU8::from_ptr(region.as_host_ptr().add(path.len() - 1)) };
    let is_over = AtomicBool::new(false);
    let seen = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                last.fetch_xor(b'a' ^ b'b', Relaxed);
            }
        });
        // The path changes all the time, so this many attempts meet both.
        let (mut seen, mut rounds): (Result<_, ErrorKind>, _) = (Ok(0), 0);
        while seen == Ok(0) || seen == Ok(1) && rounds < 5 {
            rounds += 1;
            let more = domain.call(&first_digits, (region.ptr(), 2000));
            seen = more.map(|more| more | seen.unwrap_or(0)).map_err(|error| error.kind());
        }
        is_over.store(true, Relaxed);
        seen
    });
    assert_eq!(seen, Ok(1));
    witness.saw_no_change("the race");
}
