//! Who can reach a vault, and when.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Barrier, Mutex};

use cofferdam::{Access, ErrorKind, Technique, Vault};
use testkit::vaults::*;
use testkit::{child, fails, needs};

#[test]
fn a_vault_is_open_only_in_a_scope_and_only_as_far_as_asked() {
    for technique in techniques() {
        let mut vault = numbered(&using(technique), 7);
        let (at, is_cipher) = (address(&vault), technique == Technique::Cipher);
        let closed = is_cipher.then_some(0);
        assert_eq!((vault.technique(), vault.len(), peek(at)), (technique, 32, closed));
        assert_eq!(vault.read(|_| (peek(at), is_writable(at))).unwrap(), (Some(7), is_cipher));
        assert_eq!(vault.write(|_| (peek(at), is_writable(at))).unwrap(), (Some(7), true));
        assert_eq!((peek(at), vault.access()), (closed, Access::None));
    }
}

#[test]
fn the_default_is_the_same_on_every_cpu() {
    assert_eq!(Vault::new("default", 1).unwrap().technique(), Technique::Pages);
}

#[test]
fn only_keys_keep_other_threads_out_of_an_open_vault() {
    for technique in [techniques(), vec![Technique::Auto]].concat() {
        let vault = numbered(&using(technique), 7);
        let seen = on_another_thread(
            || (peek(address(&vault)), vault.access()),
            |look| vault.read(|_| look()).unwrap(),
        );
        assert_eq!(seen, ((technique != Technique::Keys).then_some(7), Access::None));
    }
}

#[test]
fn opening_one_vault_opens_no_other() {
    for technique in techniques() {
        let vaults: Vec<_> = (1..=40).map(|number| numbered(&using(technique), number)).collect();
        for (number, vault) in (1..).zip(&vaults) {
            let visible = || vaults.iter().filter_map(|each| peek(address(each))).sum::<usize>();
            assert_eq!(vault.read(|_| visible()).unwrap(), number, "{technique}");
        }
    }
}

#[test]
fn an_integrity_only_vault_is_readable_by_all_and_writable_in_a_scope() {
    for technique in faulting_techniques() {
        let made = Mutex::new(None);
        let seen = on_another_thread(
            || {
                let at = address(made.lock().unwrap().as_ref().unwrap());
                // SAFETY: the vault is alive and nobody writes it.
                (unsafe { (at as *const usize).read_volatile() }, is_writable(at))
            },
            |look| {
                *made.lock().unwrap() = Some(numbered(&using(technique).integrity_only(), 7));
                look();
            },
        );
        assert_eq!(seen, (7, false));
        let mut vault = made.into_inner().unwrap().unwrap();
        let at = address(&vault);
        assert_eq!((peek(at), is_writable(at)), (Some(7), false));
        assert!(!vault.read(|_| is_writable(at)).unwrap());
        let others = on_another_thread(|| is_writable(at), |look| vault.write(|_| look()).unwrap());
        assert_eq!(others, technique == Technique::Pages);
    }
}

#[test]
fn the_cipher_notices_a_write_to_an_integrity_only_vault() {
    let mut vault = numbered(&using(Technique::Cipher).integrity_only(), 7);
    assert_eq!((peek(address(&vault)), get(&vault)), (Some(7), 7));
    poke(address(&vault) + 24, 1);
    assert_eq!(vault.read(|_| ()).unwrap_err().kind(), ErrorKind::Tampered);
    assert!(vault.write(|_| ()).unwrap_err().to_string().contains("\"test of cipher\""));
}

#[test]
fn a_stray_write_to_a_closed_cipher_vault_changes_nothing() {
    let vault = numbered(&using(Technique::Cipher), 7);
    poke(address(&vault), 8);
    assert_eq!(get(&vault), 7);
}

#[test]
fn scopes_nest_and_end_in_any_order() {
    for technique in techniques() {
        let [first, second] = [1, 2].map(|number| numbered(&using(technique), number));
        let inner = first.read(|outer| (get(&first), get(&second), number_in(outer)));
        assert_eq!(inner.unwrap(), (1, 2, 1));

        first.open_raw(false).unwrap();
        second.open_raw(false).unwrap();
        first.with_raw(true, || poke(address(&first), 3)).unwrap();
        assert_eq!(is_writable(address(&first)), technique == Technique::Cipher);
        first.open_raw(true).unwrap();
        assert_eq!((first.access(), second.access()), (Access::ReadWrite, Access::Read));
        first.close_raw().unwrap();
        assert_eq!((first.access(), peek(address(&first))), (Access::Read, Some(3)));
        first.close_raw().unwrap();
        assert_eq!((peek(address(&first)).unwrap_or(0), peek(address(&second))), (0, Some(2)));
        assert_eq!(get(&first), 3);
    }
}

#[test]
fn closing_undoes_only_an_open_by_the_same_thread() {
    for technique in techniques() {
        let vault = numbered(&using(technique), 7);
        let refusal = vault.read(|_| vault.close_raw()).unwrap().unwrap_err();
        assert!(refusal.to_string().contains("has not opened it"), "{refusal}");
        let closed = on_another_thread(
            || vault.close_raw().is_ok(),
            |close| _ = (vault.open_raw(false).unwrap(), close(), vault.close_raw().unwrap()),
        );
        assert!(!closed);
    }
}

#[test]
fn a_panic_or_the_end_of_a_thread_closes_the_vault() {
    for technique in techniques() {
        let mut vault = numbered(&using(technique), 7);
        let panicked = catch_unwind(AssertUnwindSafe(|| {
            vault.write(|bytes| {
                bytes[0] = 8;
                std::panic::resume_unwind(Box::new(()))
            })
        }));
        assert!(panicked.is_err());
        std::thread::scope(|scope| scope.spawn(|| vault.open_raw(true).unwrap()).join().unwrap());
        assert_eq!((peek(address(&vault)).unwrap_or(0), get(&vault)), (0, 8));
    }
}

/// Opens a hundred vaults, each inside the scope of the one before. Returns them, closed again.
fn nest_a_hundred(technique: Technique) -> cofferdam::Result<Vec<Vault>> {
    fn nest(vaults: &[Vault]) -> cofferdam::Result<usize> {
        let Some((first, rest)) = vaults.split_first() else { return Ok(0) };
        first.read(|bytes| Ok(nest(rest)? + number_in(bytes)))?
    }
    let vaults: Vec<_> = (0..100).map(|_| numbered(&using(technique), 1)).collect();
    assert_eq!(nest(&vaults)?, 100);
    Ok(vaults)
}

#[test]
fn scopes_nest_deeply_by_default() {
    child::passes(|| {
        let vaults = nest_a_hundred(Technique::Auto).unwrap();
        assert!(vaults.iter().all(|vault| peek(address(vault)).is_none()));
    });
}

#[test]
fn nesting_past_the_keys_is_an_error_by_name() {
    needs::keys();
    child::passes(|| {
        let nested = nest_a_hundred(Technique::Keys);
        fails(nested, ErrorKind::Unavailable, "every protection key is in use");
    });
}

#[test]
fn keys_are_offered_exactly_where_the_cpu_has_them() {
    assert_eq!(Technique::Keys.is_available(), needs::has_keys());
    match using(Technique::Keys).bytes(1) {
        made if needs::has_keys() => drop(made.unwrap()),
        made => drop(fails(made, ErrorKind::Unsupported, "protection keys")),
    }
}

#[test]
fn threads_that_wait_for_each_other_inside_scopes_do_not_deadlock() {
    needs::keys();
    child::passes(|| {
        let (vaults, all) =
            ([(); 20].map(|()| numbered(&using(Technique::Keys), 1)), Barrier::new(20));
        let meet = |vault: &Vault| vault.read(|_| all.wait()).map_err(|_| all.wait()).is_ok();
        let opened = std::thread::scope(|scope| {
            let threads = vaults.each_ref().map(|vault| scope.spawn(|| meet(vault)));
            threads.into_iter().filter_map(|thread| thread.join().unwrap().then_some(())).count()
        });
        assert!((4..15).contains(&opened), "{opened}");
    });
}

#[test]
fn threads_share_more_vaults_than_there_are_keys_or_frames() {
    child::passes(|| {
        become_ordinary(128 << 10);
        let kinds = techniques();
        let make = |number| numbered(&using(kinds[number % kinds.len()]), 0).into();
        let vaults: Vec<std::sync::RwLock<Vault>> = (0..60).map(make).collect();
        std::thread::scope(|scope| {
            for seed in 0..6 {
                let (mut random, vaults) = (fastrand::Rng::with_seed(seed), &vaults);
                scope.spawn(move || {
                    for _ in 0..500 {
                        assert!(get(&vaults[random.usize(..60)].read().unwrap()) < 3000);
                        let mut vault = vaults[random.usize(..60)].write().unwrap();
                        let next = get(&vault) + 1;
                        set(&mut vault, next);
                    }
                });
            }
        });
        assert_eq!(vaults.iter().map(|vault| get(&vault.read().unwrap())).sum::<usize>(), 3000);
    });
}

#[test]
fn pins_run_out_with_an_error_and_come_back() {
    needs::keys();
    child::passes(|| {
        let vaults = [(); 16].map(|()| numbered(&using(Technique::Keys), 1));
        let refused = vaults.iter().find(|vault| vault.set_pinned(true).is_err()).unwrap();
        assert_eq!(refused.set_pinned(true).unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(vaults.iter().map(get).sum::<usize>(), 16);
        vaults[0].set_pinned(false).unwrap();
        refused.set_pinned(true).unwrap();
    });
}
