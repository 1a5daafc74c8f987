//! Nothing that one user of a pool does reaches the next.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use cofferdam::{Access, Domain, ErrorKind, Image, OverBudget, Pool, Ptr, Region, Result};
use testkit::tenant::{self, Tenant, Unary};

use crate::tasks::block_on;

/// A pool of one domain that `prepare` has had, and the number that it has made.
fn prepared(
    image: &Image,
    prepare: impl Fn(&mut Domain) -> Result<()> + Send + Sync + 'static,
) -> (Pool, Arc<AtomicUsize>) {
    let (image, made) = (image.clone(), Arc::new(AtomicUsize::new(0)));
    let counter = made.clone();
    let spawn = move || {
        counter.fetch_add(1, SeqCst);
        let mut domain = image.spawn()?;
        prepare(&mut domain).and(Ok(domain))
    };
    (Pool::new(1, spawn).unwrap(), made)
}

fn counted_once() -> (Pool, Arc<AtomicUsize>) {
    let tenant = Tenant::shared();
    prepared(&tenant.image, |domain| domain.call(&tenant.count, ()).map(drop))
}

#[test]
fn each_lease_and_job_starts_from_what_the_maker_set_up() {
    let (tenant, (pool, made)) = (Tenant::shared(), counted_once());
    for _ in 0..2 {
        assert_eq!(block_on(pool.run(|domain| domain.call(&tenant.count, ()))).unwrap(), 2);
        let mut domain = pool.lease().unwrap();
        assert_eq!([tenant.count(&mut domain), tenant.count(&mut domain)], [2, 3]);
        domain.call(&tenant.fail, (0,)).unwrap_err();
        assert_eq!(tenant.count(&mut domain), 2);
    }
    assert_eq!(made.load(SeqCst), 1);
}

#[test]
fn a_users_checkpoint_data_and_callbacks_end_with_the_lease() {
    let (tenant, (pool, made), witness) = (Tenant::shared(), counted_once(), Arc::new(()));
    for takes_checkpoint in [true, false] {
        let (mut domain, captured) = (pool.lease().unwrap(), witness.clone());
        let secret = domain.copy_in(b"secret").unwrap();
        let callback = domain.callback::<Unary>(move |_, _| Ok(Arc::strong_count(&captured) as _));
        tenant.count(&mut domain);
        if takes_checkpoint {
            domain.checkpoint().unwrap();
        }
        drop(domain);
        assert_eq!(Arc::strong_count(&witness), 1);

        let mut domain = pool.lease().unwrap();
        assert_eq!(domain.read(secret).unwrap_err().kind(), ErrorKind::BadPointer);
        let left = domain.copy_out(Ptr::<u8>::at(secret.address()), 6);
        assert!(!left.is_ok_and(|left| left == b"secret"));
        let stale = domain.call(&tenant.call_back, (callback.unwrap(), 0));
        assert_eq!(stale.unwrap_err().kind(), ErrorKind::BadPointer);
        domain.rollback().unwrap();
        assert_eq!(tenant.count(&mut domain), 2);
    }
    assert_eq!(made.load(SeqCst), 1);
}

#[test]
fn grants_and_settings_go_back_to_the_makers() {
    let tenant = Tenant::shared();
    let load = tenant.function::<fn(Ptr<u8>) -> u64>("load");
    let [raised, revoked, added] = [(); 3].map(|()| Region::new(8).unwrap());
    let makers = [raised.clone(), revoked.clone()];
    let (pool, made) = prepared(&tenant.image, move |domain| {
        makers.iter().try_for_each(|region| domain.grant(region, Access::Read))
    });
    let mut domain = pool.lease().unwrap();
    domain.grant(&raised, Access::ReadWrite).unwrap();
    domain.grant(&revoked, Access::None).unwrap();
    domain.grant(&added, Access::ReadWrite).unwrap();
    domain.set_transient(true);
    domain.set_timeout(Some(Duration::ZERO));
    domain.set_memory_limit(0);
    domain.set_heartbeat(Duration::ZERO, || false).unwrap();
    drop(domain);

    assert!(raised.bytes_mut().is_ok() && added.bytes_mut().is_ok(), "no guest may write them");
    let mut domain = pool.lease().unwrap();
    assert_eq!([tenant.count(&mut domain), tenant.count(&mut domain)], [1, 2]);
    domain.alloc::<u8>(1 << 20).unwrap();
    assert_eq!(domain.call(&tenant.recurse, (200_000,)).unwrap(), tenant::triangle(200_000));
    assert_eq!(domain.call(&load, (revoked.ptr(),)).unwrap(), 0);
    assert_eq!(domain.call(&load, (added.ptr(),)).unwrap_err().kind(), ErrorKind::BadRead);
    assert_eq!(made.load(SeqCst), 1);
}

#[test]
fn a_domain_that_a_user_swaps_in_is_not_lent_out() {
    let (tenant, (pool, _)) = (Tenant::shared(), counted_once());
    *pool.lease().unwrap() = tenant.spawn();
    assert_eq!(tenant.count(&mut pool.lease().unwrap()), 2);
}

#[test]
fn a_state_that_no_checkpoint_can_hold_is_made_again_for_each_user() {
    let libc = Image::open_with("libc.so.6", &testkit::policy().scratch_directory()).unwrap();
    let mkdir = libc.function::<fn(Ptr<u8>, u32) -> i32>("mkdir").unwrap();
    let make = move |domain: &mut Domain, path: &str| {
        let path = domain.copy_in_c_string(path)?;
        domain.call(&mkdir, (path, 0o700))
    };
    let (pool, made) = prepared(&libc, move |domain| make(domain, "/tmp/makers").map(drop));
    for _ in 0..2 {
        assert_eq!(make(&mut pool.lease().unwrap(), "/tmp/makers/users").unwrap(), 0);
    }
    assert_eq!(made.load(SeqCst), 2);
}

#[test]
fn the_makers_state_outlasts_a_reload() {
    let policy = testkit::policy().fault_budget(1, Duration::from_secs(3600), OverBudget::Reload);
    let tenant = Tenant::open_with(tenant::library(), &policy).unwrap();
    let (pool, _) = prepared(&tenant.image, move |domain| domain.call(&tenant.count, ()).map(drop));
    pool.lease().unwrap().call(&tenant.fail, (0,)).unwrap_err();
    assert_eq!(tenant.count(&mut pool.lease().unwrap()), 2);

    // This one comes while the pool's domain is idle.
    tenant.spawn().call(&tenant.fail, (0,)).unwrap_err();
    assert_eq!(tenant.image.counters().reloads, 2);
    let mut domain = pool.lease().unwrap();
    domain.rollback().unwrap();
    assert_eq!(tenant.count(&mut domain), 2);
}
