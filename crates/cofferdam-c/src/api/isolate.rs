//! `cofferdam_isolate`. A file is loaded once, and each thread keeps a transient domain of it, so
//! a fresh domain costs one rollback and takes no lock.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cofferdam::embed::DomainExt;
use cofferdam::embed::Mutex;
use cofferdam::{Policy, Ptr};

use super::image::{self, CImage, Source};
use super::policy;
use crate::caller::Caller;
use crate::nesting::{Flags, Held};
use crate::status::{Result, Status};
use crate::sys::{self, Code, Nullable};
use crate::table::Handle;

struct Settings {
    policy: Option<Policy>,
    images: Vec<Arc<CImage>>,
}

static SETTINGS: Mutex<Settings> = Mutex::new(Settings { policy: None, images: Vec::new() });

/// Counts changes of the policy. It changes under the lock.
static VERSION: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// A domain for each file, and the version of the policy that they have.
    static DOMAINS: Cell<(Vec<Held>, u64)> = const { Cell::new((Vec::new(), 0)) };
}

pub fn set_policy(caller: Caller, policy: Handle) -> Result {
    caller.host_only("set the policy of cofferdam_isolate")?;
    let settings = Settings { policy: Some(policy::current(caller, policy)?), images: Vec::new() };
    let _dropped_unlocked = {
        let mut current = SETTINGS.lock();
        VERSION.fetch_add(1, Relaxed);
        std::mem::replace(&mut *current, settings)
    };
    Ok(())
}

#[inline]
pub fn isolate(
    caller: Caller,
    function: Code,
    data: Nullable<u8>,
    size: usize,
    result: Nullable<c_int>,
) -> Result {
    let address = image::host_address(caller, function)?;
    let returned =
        with_domain(caller, address, |held| {
            held.run(|domain, record| {
                let bytes = caller.bytes(data, size)?;
                let copy = if data.is_null() { Ptr::null() } else { domain.copy_in(&bytes)? };
                let function = domain.own_function::<fn(Ptr<u8>, usize) -> c_int>(address)?;
                let returned = domain.call(&function, (copy, size))?;
                record.after_call(domain);
                caller.fill(data, size, |room| {
                    Ok(domain.disclosing(|it| it.read_into(copy, room))?)
                })?;
                Ok(returned)
            })
        })?;
    if result.is_null() { Ok(()) } else { caller.write(result, returned) }
}

#[inline]
fn with_domain(
    caller: Caller,
    address: usize,
    body: impl FnOnce(&mut Held) -> Result<c_int>,
) -> Result<c_int> {
    let spawn =
        |image: Arc<CImage>| Held::new(caller, image.image.spawn()?, &image, Flags::TRANSIENT);
    // One whose rollback has failed is not kept.
    let run = |mut held: Held| match body(&mut held) {
        Err(failure) if failure.status == Status::UNAVAILABLE => (Err(failure), None),
        outcome => (outcome, Some(held)),
    };
    if let Caller::Guest(loan) = caller {
        let kept = loan.record().holdings().made.isolation.take();
        let fresh = || spawn(CImage::for_children(loan, Handle::NULL)?.into());
        let (outcome, held) = run(kept.map_or_else(fresh, Ok)?);
        loan.record().holdings().made.isolation = held;
        return outcome;
    }

    // A thread that is ending has nowhere to keep its domains, and makes one each time.
    let (mut domains, version) = DOMAINS.try_with(Cell::take).unwrap_or_default();
    let latest = VERSION.load(Relaxed);
    if version != latest {
        domains.clear();
    }
    let held = match domains.iter().position(|held| held.record.image.image.holds(address)) {
        Some(index) => Ok(domains.swap_remove(index)),
        None => image_containing(address).and_then(spawn),
    };
    let (outcome, held) = held.map_or_else(|failure| (Err(failure), None), run);
    domains.extend(held);
    let _ = DOMAINS.try_with(|cell| cell.set((domains, latest)));
    outcome
}

#[cold]
fn image_containing(address: usize) -> Result<Arc<CImage>> {
    let find =
        |settings: &Settings| settings.images.iter().find(|it| it.image.holds(address)).cloned();
    let (policy, version) = {
        let settings = SETTINGS.lock();
        if let Some(image) = find(&settings) {
            return Ok(image);
        }
        (settings.policy.clone().unwrap_or_default(), VERSION.load(Relaxed))
    };
    // A fork would wait for the lock, so threads that meet here each load it, and keep the first.
    cofferdam::embed::Interface::C.adopt();
    let loaded = Arc::new(CImage::load(Source::Containing(address), policy)?);
    sys::keep_loaded(address);
    let mut settings = SETTINGS.lock();
    if find(&settings).is_none() && version == VERSION.load(Relaxed) {
        settings.images.push(loaded.clone());
    }
    Ok(find(&settings).unwrap_or_else(|| loaded.clone()))
}
