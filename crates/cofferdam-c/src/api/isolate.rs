//! `cofferdam_isolate`. A file is loaded once, and each thread keeps a transient domain of it, so
//! a fresh domain costs one rollback and takes no lock.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cofferdam::embed::{DomainExt, Meter, Mutex};
use cofferdam::{Domain, Policy, Ptr};

use super::image::{self, CImage, Source};
use super::metrics::Metrics;
use super::{lines, policy};
use crate::caller::Caller;
use crate::nesting::{CDomain, Flags, Record};
use crate::status::{Result, Status};
use crate::sys::{self, Address, Out, SliceMut};
use crate::table::Handle;

struct Settings {
    policy: Option<Policy>,
    images: Vec<Arc<CImage>>,
}

static SETTINGS: Mutex<Settings> = Mutex::new(Settings { policy: None, images: Vec::new() });

/// Counts all of the host's isolated calls, whatever their file and policy.
static METER: Mutex<Option<Meter>> = Mutex::new(None);

/// Counts changes of the policy. It changes only while `SETTINGS` is locked.
static VERSION: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// A domain for each file, and the version of the policy that they have.
    static DOMAINS: Cell<(Vec<CDomain>, u64)> = const { Cell::new((Vec::new(), 0)) };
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

fn meter() -> Meter {
    METER.lock().get_or_insert_with(|| Meter::new("cofferdam_isolate")).clone()
}

pub fn prepare(caller: Caller, function: Address) -> Result {
    // No deadline interrupts this work.
    caller.host_only("prepare cofferdam_isolate")?;
    let address = function.get() as usize;
    let prepare = |owned: &mut CDomain| {
        Ok(cofferdam::embed::prepare_function(&owned.record.image.image, address).and(Ok(0))?)
    };
    with_domain(caller, address, prepare).map(drop)
}

pub fn refusals(caller: Caller, text: Out<u64>) -> Result {
    caller.host_only("read the refusals of cofferdam_isolate")?;
    caller.give_text(text, lines(&meter().refusals()).as_bytes())
}

pub fn metrics(caller: Caller, metrics: Out<Metrics>) -> Result {
    caller.host_only("read metrics")?;
    metrics.write(meter().counters().into())
}

#[inline]
pub fn isolate(
    caller: Caller,
    function: Address,
    mut data: SliceMut<u8>,
    result: Option<Out<c_int>>,
) -> Result {
    let address = image::host_address(caller, function)?;
    let call = |domain: &mut Domain, record: &Record| {
        let copy = match data.get()? {
            _ if data.is_null() => Ptr::null(),
            bytes => domain.copy_in(&bytes)?,
        };
        let function = domain.own_function::<fn(Ptr<u8>, usize) -> c_int>(address)?;
        let returned = domain.call(&function, (copy, data.len()))?;
        record.after_call(domain);
        data.fill(|data| Ok(domain.disclosing(|it| it.read_into(copy, data))?))?;
        Ok(returned)
    };
    let returned = with_domain(caller, address, |owned| owned.run(call))?;
    result.map_or(Ok(()), |result| result.write(returned))
}

#[inline]
fn with_domain(
    caller: Caller,
    address: usize,
    body: impl FnOnce(&mut CDomain) -> Result<c_int>,
) -> Result<c_int> {
    let spawn = |image: Arc<CImage>| {
        let mut domain = image.image.spawn()?;
        if let Caller::Host = caller {
            domain.count_in(&meter());
        }
        CDomain::new(caller, domain, &image, Flags::TRANSIENT)
    };
    // A domain whose rollback has failed is not kept.
    let run = |mut owned: CDomain| match body(&mut owned) {
        Err(failure) if failure.status == Status::UNAVAILABLE => (Err(failure), None),
        outcome => (outcome, Some(owned)),
    };
    if let Caller::Guest(guest) = caller {
        let kept = guest.record().handles().made.isolation.take();
        let fresh = || spawn(CImage::for_children(guest, Handle::NULL)?.into());
        let (outcome, owned) = run(kept.map_or_else(fresh, Ok)?);
        guest.record().handles().made.isolation = owned;
        return outcome;
    }

    // A thread that is ending has nowhere to keep its domains, and makes one each time.
    let (mut domains, version) = DOMAINS.try_with(Cell::take).unwrap_or_default();
    let latest = VERSION.load(Relaxed);
    if version != latest {
        domains.clear();
    }
    let owned = match domains.iter().position(|owned| owned.record.image.image.holds(address)) {
        Some(index) => Ok(domains.swap_remove(index)),
        None => image_containing(address).and_then(spawn),
    };
    let (outcome, owned) = owned.map_or_else(|failure| (Err(failure), None), run);
    domains.extend(owned);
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
    // A fork waits for the lock, so none is held while loading. If threads race, the first one wins.
    cofferdam::embed::Interface::C.adopt();
    let loaded = Arc::new(CImage::load(Source::Containing(address), policy)?);
    sys::keep_loaded(address);
    let mut settings = SETTINGS.lock();
    if find(&settings).is_none() && version == VERSION.load(Relaxed) {
        settings.images.push(loaded.clone());
    }
    Ok(find(&settings).unwrap_or_else(|| loaded.clone()))
}
