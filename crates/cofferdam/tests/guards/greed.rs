//! Guests that fill what the host keeps for them, and what they leave to the next.

use cofferdam::{Engine, Image, Ptr};
use testkit::{child, guest_library, needs, open};

use crate::witness::{SECRET, Witness};

fn greedy() -> Image {
    open(guest_library("guards/greedy.c", &["-pthread"]))
}

fn resident_bytes() -> usize {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * 4096
}

#[test]
fn a_full_code_cache_is_replaced() {
    /// More than the look-up table may have pages.
    const FUNCTIONS: i64 = 33_000;
    // Only that engine has a code cache.
    needs::engine(&[Engine::Translate]);
    child::passes(|| {
        let (image, witness) = (greedy(), Witness::new());
        let spread_code = image.function::<fn(i64) -> i64>("spread_code").unwrap();
        let (mut domain, before) = (image.spawn().unwrap(), resident_bytes());
        assert_eq!(domain.call(&spread_code, (FUNCTIONS,)).unwrap(), FUNCTIONS);
        // The guest's own 16 MiB, and not the full table's 128.
        assert!(resident_bytes() < before + (48 << 20));
        witness.saw_no_change("filling the cache");
    });
}

#[test]
fn the_monitor_keeps_only_so_much_of_anything() {
    const MOST: i64 = 6000;
    child::passes(|| {
        let (image, witness) = (greedy(), Witness::new());
        let hoard = image.function::<fn(i32, i64) -> i64>("hoard").unwrap();
        let mut domain = image.spawn().unwrap();
        let limited = ["mappings", "descriptors", "threads", "queued signals"];
        let forgotten = ["standard error", "refused paths", "unknown calls"];
        for (kind, name) in (0..).zip(limited.into_iter().chain(forgotten)) {
            let before = resident_bytes();
            let count = domain.call(&hoard, (kind, MOST)).unwrap();
            assert!(count > 100 && (count < MOST) == limited.contains(&name), "{count} {name}");
            assert!(resident_bytes() < before + (10 << 20), "{name}");
            witness.saw_no_change(name);
            domain.rollback().unwrap();
        }
    });
}

#[test]
fn nothing_of_a_domain_reaches_the_next_user_of_its_slot() {
    let image = greedy();
    let swap_traces = image.function::<fn(u64, Ptr<u64>) -> i64>("swap_traces").unwrap();
    for _ in 0..4 {
        let mut domain = image.spawn().unwrap();
        let malloc = domain.function::<fn(usize) -> Ptr<u64>>("malloc").unwrap();
        let heap = domain.call(&malloc, (1000,)).unwrap();
        assert_eq!(domain.call(&swap_traces, (SECRET, heap)).unwrap(), 0);
        assert!(domain.call(&swap_traces, (SECRET, heap)).unwrap() >= 4);
    }
}
