//! Keeping vaults out of swap, within the limit on locked memory.

use cofferdam::{ErrorKind, Technique, Vault};
use rustix::thread::CapabilitySet;
use testkit::over_read::{Mapping, mappings};
use testkit::vaults::*;
use testkit::{child, needs};

pub fn mapping_at(address: usize) -> Mapping {
    mappings().into_iter().find(|mapping| mapping.range.contains(&address)).unwrap()
}

fn assert_locked_and_not_dumped(is_hidden: bool) {
    for technique in techniques() {
        let vault = numbered(&using(technique), 7);
        for _ in 0..2 {
            let mapping = vault.read(|_| mapping_at(address(&vault))).unwrap();
            assert!(mapping.is_locked() && mapping.flags.contains(" dd"), "{}", mapping.flags);
            assert_eq!((mapping.is_hidden(), get(&vault)), (is_hidden, 7));
            park_all();
            assert!(!mapping_at(address(&vault)).is_locked());
        }
    }
}

#[test]
fn a_secret_is_in_secret_memory_where_the_kernel_has_it() {
    // To become a user whose secret memory is all unused.
    needs::root();
    child::passes(|| {
        become_ordinary(1 << 20);
        // SAFETY: it takes only a number.
        assert_locked_and_not_dumped(unsafe { libc::syscall(libc::SYS_memfd_secret, 0) } >= 0);
    });
}

#[test]
fn a_secret_is_locked_where_there_is_no_secret_memory() {
    child::passes(|| {
        become_ordinary(1 << 20);
        // Secret memory is a file, which cannot grow past this.
        child::set_limit(libc::RLIMIT_FSIZE, 4000);
        assert_locked_and_not_dumped(false);
    });
}

#[test]
fn a_secret_is_locked_when_another_process_has_the_users_secret_memory() {
    child::passes(|| {
        become_ordinary(1 << 20);
        let _parents = Vault::new("parent's", 700 << 10).unwrap();
        child::passes_in_fork(|| {
            let mut vault = Vault::new("child's", 700 << 10).unwrap();
            vault.write(|bytes| bytes.fill(1)).unwrap();
            assert!(mapping_at(address(&vault)).is_locked());
        });
    });
}

#[test]
fn a_failure_to_lock_is_an_error_unless_swap_is_allowed() {
    child::passes(|| {
        become_ordinary(0);
        for technique in techniques() {
            let refusal = using(technique).bytes(32).unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::System);
            assert!(refusal.to_string().contains("raise `ulimit -l`"), "{refusal}");
            let vault = numbered(&using(technique).allow_swap(), 7);
            let mapping = mapping_at(address(&vault));
            assert!(get(&vault) == 7 && !mapping.is_locked() && mapping.flags.contains(" dd"));
        }
        become_ordinary(1 << 20);
        let small = Vault::new("small", 32).unwrap();
        assert!(Vault::new("large", 2 << 20).is_err());
        assert!(mapping_at(address(&small)).is_locked(), "a hopeless request parked it");
    });
}

#[test]
fn a_vault_that_only_root_can_lock_outlasts_root() {
    needs::capability(CapabilitySet::IPC_LOCK);
    child::passes(|| {
        let large = techniques().into_iter().map(|technique| {
            let mut vault = using(technique).bytes(7 << 20).unwrap();
            set(&mut vault, 7);
            vault
        });
        let large: Vec<_> = large.collect();
        let as_a_worker = || {
            become_ordinary(1 << 20);
            let small = numbered(&using(Technique::Auto), 1);
            park_all();
            for vault in &large {
                assert_eq!(small.read(|_| get(vault)).unwrap(), 7);
                let mapping = mapping_at(address(vault));
                assert!(mapping.flags.contains(" dd"), "{}", mapping.flags);
                assert!(is_in_locked_segment(address(vault)));
            }
        };
        child::passes_in_fork(as_a_worker);
        as_a_worker();
    });
}

/// A System V segment shows its lock in its mode, and its id as the mapping's inode.
fn is_in_locked_segment(address: usize) -> bool {
    const SHM_LOCKED: u32 = 0o2000;
    let table = |path| std::fs::read_to_string(path).unwrap();
    let field = |line: &str, index| line.split_whitespace().nth(index).unwrap().to_owned();
    let (maps, start) =
        (table("/proc/self/maps"), format!("{:x}-", mapping_at(address).range.start));
    let id = field(maps.lines().find(|line| line.starts_with(&start)).unwrap(), 4);
    let is_locked = |line: &str| u32::from_str_radix(&field(line, 2), 8).unwrap() & SHM_LOCKED != 0;
    table("/proc/sysvipc/shm").lines().any(|line| field(line, 1) == id && is_locked(line))
}

#[test]
fn a_vault_that_could_not_be_locked_again_is_not_parked() {
    child::passes(|| {
        become_ordinary(1 << 20);
        // This rules out secret memory, which some kernels count apart.
        child::set_limit(libc::RLIMIT_FSIZE, 4000);
        let mut large = Vault::new("large", 512 << 10).unwrap();
        set(&mut large, 7);
        child::set_limit(libc::RLIMIT_MEMLOCK, 256 << 10);
        let refusal = Vault::new("small", 32).unwrap_err();
        assert!(refusal.to_string().contains("raise `ulimit -l`"), "{refusal}");
        assert_eq!(get(&large), 7);
    });
}

#[test]
fn open_and_pinned_vaults_are_never_parked_or_left_unlocked() {
    child::passes(|| {
        become_ordinary(256 << 10);
        let vaults: Vec<_> = (0..200).map(|n| numbered(&using(Technique::Pages), n)).collect();
        vaults[0].set_pinned(true).unwrap();
        let opened = vaults[1..].iter().take_while(|vault| vault.open_raw(false).is_ok()).count();
        let refusal = vaults[199].read(|_| ()).unwrap_err();
        assert!(refusal.to_string().contains("fewer vaults open"), "{refusal}");
        let locked: Vec<_> = mappings().into_iter().filter(Mapping::is_locked).collect();
        let is_locked = |vault| locked.iter().any(|each| each.range.contains(&address(vault)));
        assert!(opened > 0 && vaults[..=opened].iter().all(is_locked));

        vaults[0].set_pinned(false).unwrap();
        assert_eq!((get(&vaults[199]), get(&vaults[0])), (199, 0));
    });
}
