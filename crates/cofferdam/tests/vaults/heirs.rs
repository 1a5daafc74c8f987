//! Threads that start inside a scope, and so get its protection key from Linux.

use std::sync::mpsc::{Sender, channel};
use std::thread;

use cofferdam::{ErrorKind, Technique, Vault};
use testkit::vaults::*;
use testkit::{child, needs};

/// A thread that makes stray accesses on request, until it is dropped.
struct Heir(Sender<Box<dyn FnOnce() + Send>>);

impl Heir {
    fn start() -> Self {
        let (sender, jobs) = channel::<Box<dyn FnOnce() + Send>>();
        thread::spawn(|| jobs.into_iter().for_each(|job| job()));
        Self(sender)
    }

    fn run<R: Send + 'static>(&self, job: impl FnOnce() -> R + Send + 'static) -> R {
        let (sender, answer) = channel();
        self.0.send(Box::new(move || sender.send(job()).unwrap())).unwrap();
        answer.recv().unwrap()
    }

    /// The number in the vault, or zero if it gets none.
    fn sees(&self, vault: &Vault) -> usize {
        let at = address(vault);
        self.run(move || peek(at).unwrap_or(0))
    }
}

#[test]
fn an_heir_reads_no_closed_vault() {
    child::passes(|| {
        for technique in [techniques(), vec![Technique::Auto]].concat() {
            let [outer, inner] = [1, 2].map(|number| numbered(&using(technique), number));
            let heir = outer.read(|_| inner.read(|_| Heir::start())).unwrap().unwrap();
            assert_eq!((heir.sees(&outer), heir.sees(&inner)), (0, 0), "{technique}");
            assert_eq!((get(&outer), get(&inner), heir.sees(&outer)), (1, 2, 0));
            drop((outer, inner));
            for later in (1..20).map(|number| numbered(&using(technique), number)) {
                assert_eq!(heir.sees(&later), 0, "{technique}");
                let is_seen_open = later.read(|_| heir.sees(&later)).unwrap() != 0;
                assert_eq!(is_seen_open, technique != Technique::Keys);
            }
        }
    });
}

#[test]
fn nor_one_that_another_thread_is_the_last_to_close() {
    child::passes(|| {
        for technique in techniques() {
            let (vault, other) =
                (std::sync::Arc::new(numbered(&using(technique), 7)), Heir::start());
            let (first, second) = (vault.clone(), vault.clone());
            other.run(move || first.open_raw(false).unwrap());
            let heir = vault.read(|_| Heir::start()).unwrap();
            other.run(move || second.close_raw().unwrap());
            assert_eq!(heir.sees(&vault), 0, "{technique}");
        }
    });
}

#[test]
fn nor_does_it_write_an_integrity_only_vault() {
    child::passes(|| {
        for technique in faulting_techniques() {
            let mut vault = numbered(&using(technique).integrity_only(), 7);
            let (heir, at) = (vault.write(|_| Heir::start()).unwrap(), address(&vault));
            set(&mut vault, 8);
            assert!(!heir.run(move || is_writable(at)), "{technique}");
            assert_eq!(get(&vault), 8);
        }
    });
}

#[test]
fn a_fork_by_an_heir_closes_what_it_inherited() {
    child::passes(|| {
        for technique in faulting_techniques() {
            let first = numbered(&using(technique), 7);
            first.read(|_| Heir::start()).unwrap().run(move || {
                child::passes_in_fork(|| {
                    let later: Vec<_> = (1..20).map(|n| numbered(&using(technique), n)).collect();
                    assert!(later.iter().all(|vault| peek(address(vault)).is_none()));
                });
            });
        }
    });
}

#[test]
fn keys_run_out_with_an_error_and_come_back_when_the_heirs_end() {
    needs::keys();
    child::passes(|| {
        let vault = numbered(&using(Technique::Keys), 7);
        let mut heirs = Vec::new();
        let refusal = loop {
            match vault.read(|_| Heir::start()) {
                Ok(heir) => heirs.push(heir),
                Err(refusal) => break refusal,
            }
        };
        assert_eq!(refusal.kind(), ErrorKind::Unavailable);
        assert!(refusal.to_string().contains("start threads outside scopes"), "{refusal}");
        assert!(heirs.len() > 8 && heirs.iter().all(|heir| heir.sees(&vault) == 0));
        drop(heirs);
        for _ in 0..40 {
            vault.read(|_| thread::spawn(|| ()).join().unwrap()).unwrap();
        }
    });
}
