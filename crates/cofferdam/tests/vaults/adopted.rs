//! Protecting memory that the host already has.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;

use cofferdam::{Access, ErrorKind, Technique, Vault, VaultBuilder};
use rustix::mm::{MapFlags, ProtFlags};
use testkit::child;
use testkit::vaults::*;

use crate::locking::mapping_at;

const LENGTH: usize = 128 << 10;

/// A file that starts with the number 7, and where it is mapped.
fn mapped_file(protection: ProtFlags) -> (File, usize) {
    let file = tempfile::tempfile().unwrap();
    file.set_len(LENGTH as u64).and(file.write_all_at(&7usize.to_ne_bytes(), 0)).unwrap();
    // SAFETY: the kernel chooses the address.
    let start = unsafe {
        rustix::mm::mmap(std::ptr::null_mut(), LENGTH, protection, MapFlags::SHARED, &file, 0)
    };
    (file, start.unwrap().expose_provenance())
}

fn adopt(
    builder: VaultBuilder,
    at: usize,
    length: usize,
    access: Access,
) -> cofferdam::Result<Vault> {
    let memory = NonNull::slice_from_raw_parts(NonNull::new(at as *mut u8).unwrap(), length);
    // SAFETY: the tests never unmap their files, and refer to them in no other way.
    unsafe { builder.adopt(memory, access) }
}

#[test]
fn a_mapped_file_is_closed_in_place_and_given_back_intact() {
    child::passes(|| {
        become_ordinary(2 << 20);
        for technique in faulting_techniques() {
            let (file, at) = mapped_file(ProtFlags::READ | ProtFlags::WRITE);
            let mut vault = adopt(using(technique), at, LENGTH, Access::ReadWrite).unwrap();
            assert_eq!((address(&vault), peek(at), get(&vault)), (at, None, 7));
            assert!(mapping_at(at).is_locked() && mapping_at(at).flags.contains(" dd"));
            set(&mut vault, 8);
            drop(Vault::new("one that parks the others", 1500 << 10).unwrap());
            assert!(last_words(|| poke(at, 9)).contains(&format!("test of {technique}")));
            child::passes_in_fork(|| assert!(mapping_at(at).is_locked() && peek(at).is_none()));
            assert_eq!(vault.alloc(1).unwrap_err().kind(), ErrorKind::InvalidInput);

            drop(vault);
            let mut saved = [0; 8];
            file.read_exact_at(&mut saved, 0).unwrap();
            assert_eq!((number_in(&saved), peek(at), is_writable(at)), (8, Some(8), true));
            assert!(!mapping_at(at).is_locked() && !mapping_at(at).flags.contains(" dd"));
        }
    });
}

#[test]
fn adopted_memory_can_be_integrity_only_or_read_only() {
    for technique in faulting_techniques() {
        let (_, at) = mapped_file(ProtFlags::READ | ProtFlags::WRITE);
        let mut vault =
            adopt(using(technique).integrity_only(), at, LENGTH, Access::ReadWrite).unwrap();
        set(&mut vault, 8);
        assert_eq!((peek(at), is_writable(at)), (Some(8), false));

        let (_, at) = mapped_file(ProtFlags::READ);
        let mut vault = adopt(using(technique), at, LENGTH, Access::Read).unwrap();
        assert!(vault.write(|_| ()).unwrap_err().to_string().contains("read-only"));
        assert_eq!((get(&vault), peek(at)), (7, None));
        drop(vault);
        assert_eq!((peek(at), is_writable(at)), (Some(7), false));
    }
}

#[test]
fn a_refusal_leaves_the_memory_as_it_was() {
    child::passes(|| {
        let (_, at) = mapped_file(ProtFlags::READ | ProtFlags::WRITE);
        let refuses = |technique, start, length, words: &str| {
            let refusal = adopt(using(technique), start, length, Access::ReadWrite).unwrap_err();
            assert!(refusal.to_string().contains(words), "{refusal}");
            assert!(is_writable(at) && !mapping_at(at).flags.contains(" dd"));
        };
        refuses(Technique::Cipher, at, LENGTH, "never encrypted");
        refuses(Technique::Auto, at + 1, LENGTH / 2, "not whole pages");
        refuses(Technique::Auto, at, 100, "not whole pages");
        refuses(Technique::Auto, at, 0, "not whole pages");
        refuses(Technique::Auto, at, 1 << 46, "mapped");
        let half = adopt(using(Technique::Auto), at + LENGTH / 2, LENGTH / 2, Access::ReadWrite);
        refuses(Technique::Auto, at, LENGTH, "another vault");
        drop(half.unwrap());
        become_ordinary(0);
        refuses(Technique::Auto, at, LENGTH, "ulimit -l");
        let swappable = adopt(using(Technique::Auto).allow_swap(), at, LENGTH, Access::ReadWrite);
        assert_eq!((peek(at), get(&swappable.unwrap())), (None, 7));
    });
}
