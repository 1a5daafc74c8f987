//! Private domains: neither the API nor an over-read of the host reaches their memory.

use std::sync::Arc;
use std::time::Duration;

use cofferdam::{
    Access, Domain, Engine, ErrorKind, Function, Image, Policy, Ptr, Region, Technique, Vault,
};
use testkit::over_read::{MASK, Scanner, Secret};
use testkit::vaults::using;
use testkit::{child, needs};

use crate::proof::{far_down, find_in_dump, handle};

/// The translate engine cannot do it, so its run tests the automatic choice.
pub fn policy() -> Policy {
    match testkit::engine() {
        Engine::Translate => Policy::new().private(),
        _ => testkit::policy().private(),
    }
}

pub fn keeper(policy: &Policy) -> Domain {
    Image::open_with(testkit::guest_library("keeper.c", &[]), policy).unwrap().spawn().unwrap()
}

pub fn run(domain: &mut Domain, name: &str) -> cofferdam::Result<()> {
    let function = domain.function::<fn()>(name)?;
    far_down(|| domain.call(&function, ()))
}

pub fn secret_of(domain: &mut Domain) -> Secret {
    let region = Region::new(64).unwrap();
    domain.grant(&region, Access::ReadWrite).unwrap();
    let reveal = domain.function::<fn(Ptr<u8>, i32)>("reveal_masked").unwrap();
    domain.call(&reveal, (region.ptr(), MASK.into())).unwrap();
    let secret = Secret::masked(&domain.copy_out(region.ptr(), 64).unwrap());
    domain.grant(&region, Access::None).unwrap();
    secret
}

/// Another thread looks, once a signal has written this one's registers to memory.
fn finds(scanner: &Scanner) -> Vec<String> {
    handle(libc::SIGUSR1, 0);
    // SAFETY: it has a handler.
    unsafe { libc::raise(libc::SIGUSR1) };
    std::thread::scope(|scope| scope.spawn(|| scanner.find_in_data()).join().unwrap())
}

#[test]
fn the_default_engine_hides_it_and_contains_hostile_code() {
    assert_eq!(keeper(&Policy::new().private()).engine(), Engine::Process);
    let refusal = Image::open_with("libc.so.6", &policy().engine(Engine::Translate)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unsupported);
    assert!(refusal.to_string().contains("keys or process"), "{refusal}");
}

#[test]
fn the_host_can_read_and_write_only_regions() {
    let mut domain = keeper(&policy());
    let place = domain.function::<fn() -> Ptr<u8>>("where").unwrap();
    let (secret, region) = (domain.call(&place, ()).unwrap(), Region::new(4096).unwrap());
    domain.grant(&region, Access::ReadWrite).unwrap();
    let refusals = [
        domain.read(secret).map(drop),
        domain.copy_out(secret, 8).map(drop),
        domain.read_into(secret, &mut [0; 8]),
        domain.read_c_string(secret).map(drop),
        domain.write(secret, &1),
        domain.write_slice(secret, &[1]),
        domain.copy_out(region.ptr(), 4097).map(drop),
    ];
    for refusal in refusals.map(Result::unwrap_err) {
        assert_eq!(refusal.kind(), ErrorKind::BadPointer);
        assert!(refusal.to_string().contains("private"), "{refusal}");
    }
    domain.write_slice(region.ptr(), b"shared\0").unwrap();
    assert_eq!(domain.read_c_string(region.ptr()).unwrap().as_bytes(), b"shared");
    domain.set_errno(7).unwrap();
    assert_eq!(domain.errno().unwrap(), 7);
}

#[test]
fn the_registers_of_its_waiting_threads_are_hidden_too() {
    child::passes(|| {
        let mut domain = keeper(&policy().cpus(2));
        run(&mut domain, "generate").unwrap();
        let scanner = Scanner::new(&[&secret_of(&mut domain)]);
        run(&mut domain, "start_threads").unwrap();
        assert_eq!(finds(&scanner), [""; 0]);
        far_down(|| domain.checkpoint()).unwrap();
        run(&mut domain, "crash").unwrap_err();
        run(&mut domain, "start_threads").unwrap();
        assert_eq!(finds(&scanner), [""; 0]);
    });
}

#[test]
fn in_an_ordinary_domain_the_over_read_finds_the_secret() {
    child::passes(|| {
        let mut domain = keeper(&testkit::policy());
        run(&mut domain, "generate").unwrap();
        let scanner = Scanner::new(&[&secret_of(&mut domain)]);
        domain.checkpoint().unwrap();
        assert!(!scanner.find_in_process().is_empty());
    });
}

#[test]
fn in_a_private_one_it_finds_nothing_whatever_the_guest_does() {
    child::passes(|| {
        let mut domain = keeper(&policy());
        run(&mut domain, "generate").unwrap();
        let secret = secret_of(&mut domain);
        let scanner = Arc::new(Scanner::new(&[&secret]));
        let look = |after: &str| assert_eq!(finds(&scanner), [""; 0], "after {after}");
        look("generating it");
        far_down(|| domain.checkpoint()).unwrap();
        look("a checkpoint");
        let ways = ["make_system_call", "signal_itself", "pass_through_a_pipe", "move_a_mapping"];
        for way in ["compute", "compute"].into_iter().chain(ways) {
            run(&mut domain, way).unwrap();
            look(way);
        }
        // Only a second call is sure to meet no page that has yet to be written.
        let compute = domain.function::<fn()>("compute").unwrap();
        far_down(|| (0..2).for_each(|_| domain.call(&compute, ()).unwrap()));
        look("a plain call");

        let inner = scanner.clone();
        let callback = domain.callback::<fn()>(move |_, ()| {
            let found = finds(&inner);
            if found.is_empty() { Ok(()) } else { Err(found.join("\n").into()) }
        });
        let call_back = domain.function::<fn(Function<fn()>)>("call_back").unwrap();
        far_down(|| domain.call(&call_back, (callback.unwrap(),))).unwrap();
        look("a callback");

        let crash = run(&mut domain, "crash").unwrap_err();
        assert!(crash.to_string().contains("in crash"), "{crash}");
        look("a crash, with its report");

        let spin = domain.function::<fn(i64)>("spin").unwrap();
        domain.set_timeout(Some(Duration::from_millis(50)));
        let timeout = far_down(|| domain.call(&spin, (i64::MAX,))).unwrap_err();
        assert_eq!(timeout.kind(), ErrorKind::Timeout);
        domain.set_timeout(None);
        look("a timeout");

        child::passes_in_fork(|| {
            run(&mut domain, "make_system_call").unwrap();
            look("a fork, in the child");
        });
        assert_eq!(scanner.find_in_process(), [""; 0]);
        let mut kept = using(Technique::Pages).bytes(64).unwrap();
        kept.write(|bytes| secret_of(&mut domain).write_to(bytes)).unwrap();
        assert!(kept.read(|bytes| secret.is(bytes)).unwrap(), "rollbacks keep the checkpoint's");
        drop(domain);
        look("dropping it");
    });
}

#[test]
fn nor_after_a_signal_of_the_hosts_in_the_midst_of_a_call() {
    child::passes(|| {
        handle(libc::SIGALRM, 0);
        let mut domain = keeper(&policy());
        run(&mut domain, "generate").unwrap();
        let scanner = Scanner::new(&[&secret_of(&mut domain)]);
        // The child has one thread, so that is the one that gets the timer's signals.
        child::passes_in_fork(|| {
            let spin = domain.function::<fn(i64)>("spin").unwrap();
            let every = |tv_usec| {
                let timer = [libc::timeval { tv_sec: 0, tv_usec }; 2];
                // SAFETY: that is the layout of an `itimerval`.
                unsafe { libc::syscall(libc::SYS_setitimer, libc::ITIMER_REAL, &timer, 0) };
            };
            domain.call(&spin, (1,)).unwrap();
            every(5000);
            far_down(|| domain.call(&spin, (100_000_000,))).unwrap();
            every(0);
            assert_eq!(finds(&scanner), [""; 0]);
        });
    });
}

fn vault_with_a_secret() -> (Vault, Scanner) {
    let (secret, mut vault) = (Secret::new(64), using(Technique::Auto).bytes(64).unwrap());
    vault.write(|bytes| secret.write_to(bytes)).unwrap();
    (vault, Scanner::new(&[&secret]))
}

/// A private domain that has taken the vault's secret, and has worked with it.
fn handed(vault: &Vault) -> Domain {
    let mut domain = keeper(&policy());
    let take = domain.function::<fn(Ptr<u8>)>("take").unwrap();
    domain.with_vault(vault, |domain, bytes| domain.call(&take, (bytes,))).unwrap();
    domain.checkpoint().unwrap();
    run(&mut domain, "pass_through_a_pipe").unwrap();
    domain
}

#[test]
fn a_secret_goes_from_a_vault_to_it_unseen() {
    child::passes(|| {
        let (vault, scanner) = vault_with_a_secret();
        let mut domain = far_down(|| handed(&vault));
        assert_eq!(finds(&scanner), [""; 0]);
        assert!(vault.read(|bytes| secret_of(&mut domain).is(bytes)).unwrap());
    });
}

#[test]
fn a_secret_from_a_vault_stays_out_of_core_dumps() {
    needs::core_dumps();
    child::passes(|| {
        let (vault, scanner) = vault_with_a_secret();
        drop(far_down(|| handed(&vault)));
        assert_eq!(find_in_dump(&scanner, &|| handed(&vault)), None);
    });
}
