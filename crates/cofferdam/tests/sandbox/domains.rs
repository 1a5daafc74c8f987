//! State, sharing, options and threads.

use std::cell::Cell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Barrier, OnceLock};
use std::thread;
use std::time::Duration;

use cofferdam::ErrorKind::*;
use cofferdam::sandbox::configure;
use cofferdam::{OverBudget, Policy, Result, guest, sandbox};
use testkit::child::{is_child, rerun, this_program};
use testkit::fails;

use crate::{crash, start};

static COUNT: AtomicU32 = AtomicU32::new(0);

fn count(dies: bool) -> Result<u32> {
    if dies { crash() } else { Ok(COUNT.fetch_add(1, Relaxed) + 1) }
}

fn start_at_ten() {
    COUNT.fetch_add(10, Relaxed);
}

#[test]
fn a_prepared_domain_has_run_init_and_no_call() {
    #[sandbox(persistent, init = start_at_ten)]
    fn prepared_count() -> Result<u32> {
        count(false)
    }
    start();
    cofferdam::sandbox::prepare("prepared_count").unwrap();
    assert_eq!(prepared_count().unwrap(), 11);
    cofferdam::sandbox::prepare("prepared_count").unwrap();
    assert_eq!(prepared_count().unwrap(), 12);
    fails(cofferdam::sandbox::prepare("unheard_of"), InvalidInput, "no sandbox is called");
}

#[test]
fn an_unfinished_line_is_not_lost_to_the_rollback() {
    #[sandbox]
    fn say(word: &str) -> Result<()> {
        print!("<{word}>");
        Ok(())
    }
    if is_child() {
        return ["one", "two"].into_iter().try_for_each(say).unwrap();
    }
    let name = "domains::an_unfinished_line_is_not_lost_to_the_rollback";
    assert!(rerun(name, &mut this_program()).contains("<one><two>"));
}

#[test]
fn statics_are_the_domains_own_and_a_transient_one_forgets_them() {
    #[sandbox]
    fn forgetful() -> Result<u32> {
        count(false)
    }
    start();
    COUNT.store(1000, Relaxed);
    assert_eq!([(); 3].map(|()| forgetful().unwrap()), [1; 3]);
    assert_eq!(COUNT.load(Relaxed), 1000);
}

#[test]
fn a_persistent_domain_returns_to_its_init_after_a_failure() {
    #[sandbox(persistent, init = start_at_ten)]
    fn lasting(dies: bool) -> Result<u32> {
        count(dies)
    }
    start();
    assert_eq!([(); 2].map(|()| lasting(false).unwrap()), [11, 12]);
    fails(lasting(true), BadWrite, "lasting");
    assert_eq!(lasting(false).unwrap(), 11);
}

#[test]
fn a_named_domain_is_one_state_for_all_its_functions_and_threads() {
    thread_local!(static TOTAL: Cell<u32> = const { Cell::new(0) });
    #[sandbox(domain = "total")]
    fn add(amount: u32) {
        TOTAL.set(total() + amount);
    }
    #[sandbox(domain = "total", init = || TOTAL.set(5))]
    fn total() -> u32 {
        TOTAL.get()
    }
    #[sandbox(domain = "another total")]
    fn another() -> u32 {
        TOTAL.get()
    }
    start();
    thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(|| (0..100).for_each(|_| add(1)))));
    assert_eq!((total(), another()), (805, 0));
}

#[test]
fn calls_from_many_threads_overlap_and_keep_their_own_data() {
    /// Returns once every caller has come, so the calls must be in progress at once.
    #[sandbox(timeout = "1m")]
    fn meet(directory: &str, me: usize, everybody: usize) -> Result<(usize, u32)> {
        std::fs::write(format!("{directory}/{me}"), "").unwrap();
        while std::fs::read_dir(directory).unwrap().count() < everybody {
            thread::sleep(Duration::from_millis(2));
        }
        Ok((me, count(false)?))
    }
    start();
    let directory = tempfile::tempdir().unwrap();
    let granted = directory.path().to_owned();
    configure("meet", move |policy| policy.write(&granted)).unwrap();
    let directory = directory.path().to_str().unwrap();
    thread::scope(|scope| {
        (0..5).for_each(|me| {
            _ = scope.spawn(move || assert_eq!(meet(directory, me, 5).unwrap(), (me, 1)))
        });
    });
}

#[test]
fn there_are_never_more_instances_than_were_asked_for() {
    #[sandbox(persistent, instances = 2)]
    fn calls_so_far() -> Result<u32> {
        thread::sleep(Duration::from_millis(1));
        count(false)
    }
    start();
    let barrier = Barrier::new(6);
    let first_calls = || {
        barrier.wait();
        (0..20).filter(|_| calls_so_far().unwrap() == 1).count()
    };
    let made: usize = thread::scope(|scope| {
        [(); 6].map(|()| scope.spawn(first_calls)).map(|it| it.join().unwrap())
    })
    .iter()
    .sum();
    assert!((1..=2).contains(&made), "{made}");
}

#[test]
fn an_init_that_fails_fails_each_call_until_it_works() {
    static SETTING: OnceLock<String> = OnceLock::new();
    fn load() -> Result<(), std::env::VarError> {
        std::env::var("SETTING").map(|value| _ = SETTING.set(value))
    }
    #[sandbox(init = load)]
    fn setting() -> Result<String> {
        Ok(SETTING.get().unwrap().clone())
    }
    start();
    for _ in 0..2 {
        fails(
            setting(),
            Failed,
            "while setting up its domain: the guest failed: environment variable",
        );
    }
    for value in ["on", "off"] {
        configure("setting", move |policy| policy.env("SETTING", value)).unwrap();
        assert_eq!(setting().unwrap(), value);
    }
}

#[test]
fn a_function_has_only_the_grants_that_it_asks_for() {
    fn probe(path: &str) -> Result<(bool, bool)> {
        Ok((std::fs::read(path).is_ok(), std::env::var("MODE").is_ok()))
    }
    fn with_mode(policy: Policy) -> Policy {
        policy.env("MODE", "1")
    }
    #[sandbox]
    fn bare(path: &str) -> Result<(bool, bool)> {
        probe(path)
    }
    #[sandbox(read = ["src", "Cargo.toml"], hide = ["src/lib.rs", "tests"], policy = with_mode)]
    fn trusted(path: &str) -> Result<(bool, bool)> {
        probe(path)
    }
    start();
    assert_eq!(fails(bare("Cargo.toml"), Refused, "Policy::read(").missing_grants().len(), 1);
    assert_eq!(bare("absent.toml").unwrap(), (false, false));
    for (path, is_there) in [
        ("Cargo.toml", true),
        ("src/guest.rs", true),
        ("src/lib.rs", false),
        ("tests/sandbox/main.rs", false),
    ] {
        assert_eq!(trusted(path).unwrap(), (is_there, true), "{path}");
    }
}

#[test]
fn a_preset_grants_its_files() {
    #[sandbox(presets = ["dns", "users"])]
    fn users() -> Result<Vec<u8>> {
        Ok(std::fs::read("/etc/passwd").unwrap_or_default())
    }
    #[sandbox(presets = "fonts")]
    fn fonts() -> Result<Vec<u8>> {
        Ok(std::fs::read("/etc/passwd").unwrap_or_default())
    }
    start();
    assert_eq!(users().unwrap(), std::fs::read("/etc/passwd").unwrap());
    fails(fonts(), Refused, "Preset::Users");
}

#[test]
fn init_runs_again_when_the_fault_budget_reloads_the_image() {
    fn strict(policy: Policy) -> Policy {
        policy.fault_budget(1, Duration::from_secs(3600), OverBudget::Reload)
    }
    #[sandbox(policy = strict, init = start_at_ten)]
    fn moving(dies: bool, padding: &[u8]) -> Result<(u32, usize, usize)> {
        Ok((count(dies)?, padding.len(), (&raw const COUNT).addr()))
    }
    start();
    let mut addresses = Vec::new();
    for _ in 0..3 {
        let (count, length, address) = moving(false, &[0; 9]).unwrap();
        assert_eq!((count, length), (11, 9));
        addresses.push(address);
        fails(moving(true, &[]), BadWrite, "moving");
    }
    assert!(addresses.iter().any(|&address| address != addresses[0]));
}

#[test]
fn a_mistake_in_the_options_is_named() {
    #[sandbox(domain = "disputed", memory = "64M")]
    fn modest() -> Result<bool> {
        Ok(guest::is_guest())
    }
    #[sandbox(domain = "disputed", memory = "1G")]
    fn greedy() -> Result<bool> {
        Ok(guest::is_guest())
    }
    mod a {
        #[cofferdam::sandbox]
        pub fn twin() -> cofferdam::Result<()> {
            cofferdam::sandbox::configure("a::twin", |policy| policy)
        }
    }
    #[sandbox]
    fn twin() {}
    start();
    fails(modest().or(greedy()), InvalidInput, "each sets `memory`");
    fails(configure("modest", |policy| policy), InvalidInput, "sandbox::disputed");
    fails(configure("twin", |policy| policy), InvalidInput, "give more of its path");
    configure("domains::twin", |policy| policy).unwrap();
    twin();
    fails(a::twin(), InvalidInput, "a guest cannot change a policy");
}

#[test]
fn large_arguments_do_not_pile_up_in_a_persistent_domain() {
    #[sandbox(persistent, memory = "32M")]
    fn last(bytes: &[u8]) -> Result<Vec<u8>> {
        Ok(bytes[bytes.len() / 2..].into())
    }
    start();
    let input = vec![1; 2 << 20];
    (0..40).for_each(|_| assert_eq!(last(&input).unwrap().len(), 1 << 20));
    fails(last(&vec![0; 40 << 20]), OutOfMemory, "memory");
    assert_eq!(last(&[1, 2]).unwrap(), [2]);
}
