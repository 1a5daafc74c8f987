//! Very many vaults, as an ordinary user with the kernel's default limits.

use cofferdam::Technique;
use testkit::vaults::*;
use testkit::{child, needs};

const DEFAULT_LOCK_LIMIT: u64 = 8 << 20;

fn hundred_thousand(technique: Technique) {
    become_ordinary(DEFAULT_LOCK_LIMIT);
    for builder in [using(technique), using(technique).integrity_only()] {
        let vaults: Vec<_> = (1..=100_000).map(|number| numbered(&builder, number)).collect();
        assert!((1..).zip(&vaults).all(|(number, vault)| get(vault) == number));
        assert!(child::mappings().lines().count() < 5000);
        let (open, other) = (&vaults[50_000], address(&vaults[99_999]));
        let reach = open.with_raw(true, || is_writable(other) && peek(other) != Some(0)).unwrap();
        assert!(!reach || technique == Technique::Cipher && peek(other) == Some(100_000));
    }
}

#[test]
fn a_hundred_thousand_under_keys() {
    needs::keys();
    child::passes(|| hundred_thousand(Technique::Keys));
}

#[test]
fn a_hundred_thousand_under_pages() {
    child::passes(|| hundred_thousand(Technique::Pages));
}

#[test]
fn a_hundred_thousand_under_the_cipher() {
    child::passes(|| hundred_thousand(Technique::Cipher));
}

#[test]
fn a_million_secrets_fit_in_a_few_vaults() {
    child::passes(|| {
        become_ordinary(DEFAULT_LOCK_LIMIT);
        let kinds = techniques();
        let fill = |group: usize| {
            let mut vault = using(kinds[group % kinds.len()]).bytes(2 << 20).unwrap();
            let blocks: Vec<_> = std::iter::from_fn(|| vault.alloc(32).ok()).collect();
            let number = |bytes: &mut [u8]| {
                for (number, block) in (group << 16..).zip(&blocks) {
                    bytes[block.clone()][..8].copy_from_slice(&number.to_ne_bytes());
                }
            };
            vault.write(number).unwrap();
            (vault, blocks)
        };
        let mut count = 0;
        for (vault, blocks) in (0..16).map(fill).collect::<Vec<_>>() {
            let check = |bytes: &[u8]| {
                for block in blocks {
                    assert_eq!(number_in(&bytes[block]), count);
                    count += 1;
                }
            };
            vault.read(check).unwrap();
        }
        assert_eq!(count, 1 << 20);
    });
}
