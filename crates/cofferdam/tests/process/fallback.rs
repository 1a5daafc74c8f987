//! When `Engine::Auto` chooses the process engine.

use cofferdam::{Engine, Policy};
use testkit::child;
use testkit::tenant::{self, Tenant};

fn load_on_any_engine() -> Tenant {
    Tenant::open_with(tenant::library(), &Policy::new()).unwrap()
}

#[test]
fn it_is_the_first_choice_only_on_other_cpus() {
    let expected = if cfg!(target_arch = "x86_64") { Engine::Translate } else { Engine::Process };
    assert_eq!(load_on_any_engine().image.engine(), expected);
}

#[test]
fn it_serves_under_any_limit_on_address_space() {
    child::passes(|| {
        for gib in [1, 16, 38] {
            child::set_limit(libc::RLIMIT_AS, gib << 30);
            let tenant = load_on_any_engine();
            assert_eq!(tenant.image.engine(), Engine::Process, "{gib} GiB");
            tenant.exercise();
        }
    });
}

#[test]
fn it_takes_the_domains_for_which_there_is_no_more_room() {
    child::passes(|| {
        let tenant = load_on_any_engine();
        let mut first = tenant.spawn();
        assert_eq!(tenant.count(&mut first), 1);
        let checkpoint = first.checkpoint().unwrap();

        let size = testkit::observe::Process::this().status("VmSize").unwrap();
        let kib: u64 = size.trim_end_matches(" kB").parse().unwrap();
        child::set_limit(libc::RLIMIT_AS, (kib << 10) + (1 << 30));
        let mut second = checkpoint.spawn().unwrap();
        assert_eq!((first.engine(), second.engine()), (tenant.image.engine(), Engine::Process));
        assert_eq!([tenant.count(&mut first), tenant.count(&mut second)], [2, 2]);
        tenant.exercise();
    });
}
