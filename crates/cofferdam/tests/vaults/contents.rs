//! What vaults hold: bytes, values, files and blocks.

use std::io::Write;
use std::os::fd::AsRawFd;

use cofferdam::{ErrorKind, Technique, Vault};
use testkit::child;
use testkit::vaults::*;

#[test]
fn vaults_of_any_size_start_as_zeros_and_keep_their_bytes_while_parked() {
    child::passes(|| {
        become_ordinary(1 << 20);
        for builder in techniques().into_iter().flat_map(|t| [using(t), using(t).integrity_only()])
        {
            for length in [0, 1, 15, 16, 17, 4095, 4096, 4097, 300_001] {
                let mut expected = vec![0; length];
                let mut vault = builder.bytes(length).unwrap();
                for round in 0..2 {
                    assert!(vault.read(|bytes| bytes == expected).unwrap());
                    fastrand::Rng::with_seed(round).fill(&mut expected);
                    vault.write(|bytes| bytes.copy_from_slice(&expected)).unwrap();
                    park_all();
                }
                assert!(vault.read(|bytes| bytes == expected).unwrap());
                assert_eq!(address(&vault) % 16, 0);
            }
        }
    });
}

#[test]
fn a_vault_holds_a_typed_value() {
    #[derive(Clone, Copy)]
    #[repr(align(256))]
    struct Account {
        is_admin: bool,
        check: fn(u64) -> bool,
    }
    for technique in techniques() {
        let initial = Account { is_admin: false, check: u64::is_power_of_two };
        let mut vault = using(technique).value(initial).unwrap();
        vault.write(|account| account.is_admin = true).unwrap();
        assert!(vault.read(|account| account.is_admin && (account.check)(8)).unwrap());
        assert!(vault.as_ptr().is_aligned());
        using(technique).value(()).unwrap().read(|()| ()).unwrap();
    }
}

#[test]
fn debug_shows_no_contents() {
    let vault = Vault::builder("pin\n").technique(Technique::Pages).value(1234).unwrap();
    assert_eq!(format!("{vault:?}"), r#"Vault { name: "pin\n", technique: Pages, .. }"#);
}

#[test]
fn files_and_pipes_are_read_whole() {
    for (technique, length) in techniques().into_iter().zip([200_000, 1, 0]) {
        let expected: Vec<u8> = (0..length).map(|index| (index % 251) as u8).collect();
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(&expected).unwrap();
        let (reader, mut writer) = std::io::pipe().unwrap();
        std::thread::scope(|scope| {
            let expected = &expected;
            scope.spawn(move || writer.write_all(expected).unwrap());
            for path in [file.path(), format!("/proc/self/fd/{}", reader.as_raw_fd()).as_ref()] {
                let vault = using(technique).file(path).unwrap();
                assert!(vault.read(|bytes| bytes == expected).unwrap());
            }
        });
    }
}

#[test]
fn bad_requests_name_the_cause() {
    let (builder, directory) = (Vault::builder("odd"), tempfile::tempdir().unwrap());
    let refusals = [
        (builder.bytes(usize::MAX).err(), ErrorKind::InvalidInput, "limit of 4 GiB"),
        (Vault::new(&"n".repeat(257), 1).err(), ErrorKind::InvalidInput, "256 bytes"),
        ("mpx".parse::<Technique>().err(), ErrorKind::InvalidInput, "keys, pages or cipher"),
        (builder.file(directory.path().join("absent")).err(), ErrorKind::NotFound, "absent"),
        (builder.file(directory.path()).err(), ErrorKind::System, "directory"),
        (builder.file("/dev/zero").err(), ErrorKind::InvalidInput, "over 16 MiB"),
        (builder.stack(100).err(), ErrorKind::InvalidInput, "16384 bytes"),
        (builder.integrity_only().stack(1 << 16).err(), ErrorKind::InvalidInput, "integrity-only"),
    ];
    for (refusal, kind, words) in refusals {
        let refusal = refusal.expect(words);
        assert!(refusal.kind() == kind && refusal.to_string().contains(words), "{refusal}");
    }
}

#[test]
fn blocks_never_overlap_and_are_wiped_when_freed() {
    for technique in techniques() {
        let (mut random, mut blocks) = (fastrand::Rng::with_seed(1), Vec::new());
        let mut vault = using(technique).bytes(4001).unwrap();
        for mark in (1..=255).cycle().take(1000) {
            if let Ok(block) = vault.alloc(random.usize(..300)) {
                let claim = |bytes: &mut [u8]| {
                    assert!(block.start % 16 == 0 && bytes[block.clone()].iter().all(|&b| b == 0));
                    bytes[block.clone()].fill(mark);
                };
                vault.write(claim).unwrap();
                blocks.push((block, mark));
            } else {
                let (block, mark) = blocks.swap_remove(random.usize(..blocks.len()));
                assert!(vault.read(|all| all[block.clone()].iter().all(|&b| b == mark)).unwrap());
                vault.free(block.start).unwrap();
            }
        }
        blocks.into_iter().for_each(|(block, _)| vault.free(block.start).unwrap());
        assert_eq!(vault.alloc(4002).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(vault.alloc(4001).unwrap(), 0..4001);
    }
}

#[test]
fn only_a_live_block_can_be_freed() {
    let mut vault = Vault::new("blocks", 256).unwrap();
    let (block, other) = (vault.alloc(64).unwrap(), vault.alloc(1).unwrap());
    vault.free(other.start).unwrap();
    for start in [other.start, block.start + 1, block.start + 16, 256, usize::MAX] {
        assert_eq!(vault.free(start).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert_eq!(vault.alloc(usize::MAX).unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
fn a_dropped_vault_leaves_nothing_for_the_next() {
    child::passes(|| {
        for builder in techniques().into_iter().flat_map(|t| [using(t), using(t).integrity_only()])
        {
            let vault = numbered(&builder, 7);
            let at = address(&vault);
            vault.open_raw(false).unwrap();
            drop(vault);
            assert_eq!(peek(at).unwrap_or(0), 0);
            let next = builder.bytes(32).unwrap();
            assert_eq!((address(&next), get(&next)), (at, 0));
        }
    });
}
