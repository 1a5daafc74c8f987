//! Images, and finding things in them.

use std::ffi::OsString;
use std::sync::Arc;

use cofferdam::embed::DomainExt;
use cofferdam::embed::{Mutex, PolicyExt};
use cofferdam::{Counters, Image, Policy};

use super::metrics::Metrics;
use super::policy;
use crate::caller::{Caller, shared};
use crate::nesting::{Charge, Quota};
use crate::signature::Signature;
use crate::status::{Result, Status};
use crate::sys::activation::Activation;
use crate::sys::{Address, Out, Text};
use crate::table::Handle;
use crate::value::{CFunction, CPtr};

/// An image holds a descriptor for each of its files, and much address space.
const HANDLES_EACH: u64 = 32;

#[derive(Clone, PartialEq)]
pub enum Source {
    Library(OsString),
    /// The file that holds this address of the host's.
    Containing(usize),
}

pub struct CImage {
    pub image: Image,
    pub policy: Policy,
    /// Shared with the images that its guests load.
    pub quota: Arc<Quota>,
    source: Source,
    /// The same code with no grants, once a guest has asked for that.
    bare: Mutex<Option<Image>>,
    /// What the guest that loaded the image pays for it. `None` for the host's.
    charge: Option<Charge>,
}

shared!(CImage, b'I', "image");

impl Source {
    fn load(&self, policy: &Policy) -> Result<Image> {
        Ok(match self {
            Self::Library(name) => Image::open_with(name, policy)?,
            Self::Containing(address) => Image::containing(*address, policy)?,
        })
    }
}

impl CImage {
    pub fn load(source: Source, policy: Policy) -> Result<Self> {
        let (image, quota) = (source.load(&policy)?, Arc::default());
        Ok(Self { image, policy, quota, source, bare: Mutex::default(), charge: None })
    }

    /// Loads a guest's own code again, for its children. A guest can load nothing else, since the
    /// loader reads libraries that the guest may not.
    pub fn for_children(guest: &Activation, policy: Handle) -> Result<Self> {
        let (caller, parent) = (Caller::Guest(guest), &guest.record().image);
        let (is_default, policy) = (policy == Handle::NULL, policy::current(caller, policy)?);
        let (image, charge) = match is_default {
            true => (parent.bare(&policy)?, None),
            false => {
                caller.charge(0, HANDLES_EACH)?;
                let limit = policy.memory_limit().min(guest.record().account.available());
                let image = parent.source.load(&policy.clone().memory(limit))?;
                let charge = caller.charge(image.spawn()?.memory(), HANDLES_EACH)?;
                (image, charge)
            }
        };
        let (quota, source) = (parent.quota.clone(), parent.source.clone());
        Ok(Self { image, policy, quota, source, bare: Mutex::default(), charge })
    }

    /// This code with no grants. It is kept, so that the next guest to ask need not load it again.
    fn bare(&self, policy: &Policy) -> Result<Image> {
        if self.policy.grants_nothing() {
            return Ok(self.image.clone());
        }
        let known = self.bare.lock().clone();
        let image = known.map_or_else(|| self.source.load(policy), Ok)?;
        Ok(self.bare.lock().get_or_insert_with(|| image.clone()).clone())
    }
}

/// Where the host has one of the caller's functions.
pub fn host_address(caller: Caller, code: Address) -> Result<usize> {
    let Caller::Guest(guest) = caller else { return Ok(code.get() as usize) };
    guest.borrow(|domain| {
        domain.host_address(code.get()).ok_or_else(|| {
            Status::MISSING_SYMBOL.because(format!(
                "{:#x} is not code that the host has too: look the function up by its name",
                code.get()
            ))
        })
    })
}

pub fn open(caller: Caller, library: Text, policy: Handle, image: Out<Handle>) -> Result {
    let source = Source::Library(library.path()?);
    let loaded = match caller {
        Caller::Host => CImage::load(source, policy::current(caller, policy)?)?,
        Caller::Guest(guest) if guest.record().image.source == source => {
            CImage::for_children(guest, policy)?
        }
        Caller::Guest(_) => {
            return Err(Status::DENIED.because(
                "a guest can load only its own code: have its parent load the library, and pass \
                 it on with cofferdam_domain_give_image",
            ));
        }
    };
    caller.publish(image, loaded)
}

pub fn containing(caller: Caller, function: Address, policy: Handle, image: Out<Handle>) -> Result {
    let source = Source::Containing(function.get() as usize);
    let loaded = match caller {
        Caller::Host => CImage::load(source, policy::current(caller, policy)?)?,
        // A guest's own image holds every function that the guest can name.
        Caller::Guest(guest) => CImage::for_children(guest, policy)?,
    };
    caller.publish(image, loaded)
}

pub fn function(
    caller: Caller,
    image: Handle,
    name: Text,
    signature: Text,
    function: Out<CFunction>,
) -> Result {
    let (image, signature) = (caller.get::<CImage>(image)?, Signature::read(caller, signature)?);
    let code = image.image.function::<fn()>(&name.name()?)?;
    function.write(signature.function(code.as_ptr()))
}

pub fn own_function(
    caller: Caller,
    image: Handle,
    code: Address,
    signature: Text,
    function: Out<CFunction>,
) -> Result {
    let (image, signature) = (caller.get::<CImage>(image)?, Signature::read(caller, signature)?);
    let address = host_address(caller, code)?;
    if let Caller::Guest(guest) = caller {
        guest.record().image.quota.admit(address)?;
    }
    function.write(signature.function(image.image.own_function::<fn()>(address)?.as_ptr()))
}

pub fn variable(caller: Caller, image: Handle, name: Text, ptr: Out<CPtr>) -> Result {
    let found = caller.get::<CImage>(image)?.image.variable::<u8>(&name.name()?)?;
    ptr.write(found.into())
}

pub fn prepare(caller: Caller, image: Handle) -> Result {
    // No deadline interrupts this work.
    caller.host_only("prepare an image")?;
    Ok(caller.get::<CImage>(image)?.image.prepare()?)
}

pub fn counters(caller: Caller, image: Handle, counters: Out<[u64; 6]>) -> Result {
    let image = caller.get::<CImage>(image)?;
    if image.charge.is_none() {
        caller.host_only("read the counters of an image that other guests use too")?;
    }
    let Counters { calls, faults, rollbacks, reloads, domains, memory, .. } =
        image.image.counters();
    counters.write([calls, faults, rollbacks, reloads, domains, memory])
}

pub fn metrics(caller: Caller, image: Handle, metrics: Out<Metrics>) -> Result {
    // The count of refusals would tell a guest which paths exist.
    caller.host_only("read metrics")?;
    metrics.write(caller.get::<CImage>(image)?.image.counters().into())
}
