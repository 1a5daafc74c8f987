//! What a private domain has written stays out of swap, and out of its child's core.

use std::process::Command;

use cofferdam::embed::PolicyExt;
use cofferdam::{Domain, Engine, ErrorKind, Image, Policy, Ptr, Technique, Vault};
use rustix::thread::CapabilitySet;
use testkit::observe::Process;
use testkit::over_read::Scanner;
use testkit::vaults::*;
use testkit::{child, needs};

use crate::private::{keeper, policy, run, secret_of};

const PAGE: usize = 4096;

/// Whether the page that the guest finds its secret in is locked, by whichever process.
fn secret_is_locked(domain: &mut Domain) -> bool {
    const MLOCKED: u64 = 1 << 33;
    run(domain, "compute").unwrap();
    let place = domain.function::<fn() -> u64>("where").unwrap();
    let address = domain.call(&place, ()).unwrap();
    let process = Process::this().children().pop().unwrap_or(Process::this());
    process.page_flags(address).unwrap() & MLOCKED != 0
}

fn scribble(domain: &mut Domain, how: &str, length: usize, step: usize) -> cofferdam::Result<()> {
    let function = domain.function::<fn(usize, usize) -> Ptr<u8>>(how)?;
    domain.call(&function, (length, step)).map(|pages| assert!(!pages.is_null()))
}

#[track_caller]
fn assert_names_the_fix<T: std::fmt::Debug>(outcome: cofferdam::Result<T>) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::System, "{error}");
    assert!(error.to_string().contains("Policy::allow_swap"), "{error}");
}

#[test]
fn a_written_page_is_locked_through_checkpoints_rollbacks_and_forks() {
    needs::page_flags();
    child::passes(|| {
        for is_locked in [true, false] {
            let mut domain = keeper(&if is_locked { policy() } else { policy().allow_swap() });
            let mut check = |change: &dyn Fn(&mut Domain)| {
                change(&mut domain);
                assert_eq!(secret_is_locked(&mut domain), is_locked);
                child::passes_in_fork(|| {
                    assert_eq!(secret_is_locked(&mut domain), is_locked);
                    run(&mut domain, "generate").unwrap();
                    assert_eq!(secret_is_locked(&mut domain), is_locked);
                });
            };
            check(&|domain| run(domain, "generate").unwrap());
            check(&|domain| drop(domain.checkpoint().unwrap()));
            check(&|domain| run(domain, "generate").unwrap());
            check(&|domain| domain.rollback().unwrap());
        }
    });
}

#[test]
fn only_written_pages_count_and_a_rollback_gives_them_back() {
    child::passes(|| {
        let mut domain = keeper(&policy());
        become_ordinary(2 << 20);
        for _ in 0..8 {
            scribble(&mut domain, "scribble", 256 << 20, 8 << 20).unwrap();
            domain.rollback().unwrap();
        }
    });
}

#[test]
fn past_the_limit_every_way_of_writing_names_allow_swap() {
    child::passes(|| {
        let from_file = Policy::from_toml("private = true\nallow_swap = true").unwrap();
        let (mut domain, mut swappable) =
            (keeper(&policy()), keeper(&from_file.engine(keeper(&policy()).engine())));
        become_ordinary(1 << 20);
        let vault = using(Technique::Pages).allow_swap().bytes(2 << 20).unwrap();
        for how in ["scribble", "have_scribbled"] {
            assert_names_the_fix(scribble(&mut domain, how, 2 << 20, PAGE));
            scribble(&mut swappable, how, 2 << 20, PAGE).unwrap();
        }
        assert_names_the_fix(domain.with_vault(&vault, |_, _| Ok(())));
        assert_names_the_fix(domain.copy_in(&vec![1u8; 2 << 20]));
        domain.rollback().unwrap();
        scribble(&mut domain, "scribble", 384 << 10, PAGE).unwrap();
        // For a moment, a checkpoint is a second copy.
        assert_names_the_fix(domain.checkpoint());

        become_ordinary(0);
        assert_names_the_fix(Image::open_with("libc.so.6", &policy()));
        Image::open_with("libc.so.6", &policy().allow_swap()).unwrap();
    });
}

#[test]
fn idle_vaults_make_room() {
    child::passes(|| {
        let mut domain = keeper(&policy());
        become_ordinary(4 << 20);
        let vaults: Vec<Vault> = (0..700).map(|n| numbered(&using(Technique::Auto), n)).collect();
        scribble(&mut domain, "scribble", 3 << 20, PAGE).unwrap();
        assert!((0..).zip(&vaults).all(|(number, vault)| get(vault) == number));
    });
}

#[test]
fn a_debuggers_core_of_the_child_holds_no_secret() {
    needs::capability(CapabilitySet::SYS_PTRACE);
    // The result does not depend on the CPU, and gdb is slow in an emulator.
    needs::real_machine();
    child::passes(|| {
        let is_dumped = |policy: Policy| {
            let mut domain = keeper(&policy.engine(Engine::Process));
            run(&mut domain, "generate").unwrap();
            let scanner = Scanner::new(&[&secret_of(&mut domain)]);
            for way in ["move_a_mapping", "signal_itself", "compute"] {
                run(&mut domain, way).unwrap();
            }
            let (id, folder) = (Process::this().children()[0].0, tempfile::tempdir().unwrap());
            let dumped = Command::new("gcore").arg(id.to_string()).current_dir(&folder).output();
            assert!(dumped.as_ref().unwrap().status.success(), "{dumped:?}");
            let core = std::fs::read(folder.path().join(format!("core.{id}"))).unwrap();
            // The notes, which have the registers, are aligned to four bytes only.
            scanner.find_in(&core).or(scanner.find_in(&core[4..])).is_some()
        };
        assert!(is_dumped(Policy::new()));
        assert!(!is_dumped(Policy::new().private()));
    });
}

#[test]
fn a_locked_domain_cannot_pass_its_secrets_to_one_that_allows_swap() {
    let (locked, swappable) = (Policy::new().private(), Policy::new().private().allow_swap());
    assert!(swappable.check_within(&locked).unwrap_err().contains("out of swap"));
    locked.check_within(&swappable).unwrap();
}
