//! Images, and finding things in them.

use std::ffi::OsString;
use std::sync::Arc;

use cofferdam::embed::DomainExt;
use cofferdam::embed::Mutex;
use cofferdam::{Counters, Image, Policy};

use super::policy;
use crate::caller::{Caller, shared};
use crate::nesting::{Charge, Quota};
use crate::signature::Signature;
use crate::status::{Result, Status};
use crate::sys::loan::Loan;
use crate::sys::{Code, Required, Text};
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
    /// If a guest has loaded it.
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

    /// A guest's own code again, for its children. It can load nothing else, since the loader
    /// reads libraries that the guest may not.
    pub fn for_children(loan: &Loan, policy: Handle) -> Result<Self> {
        let (caller, parent) = (Caller::Guest(loan), &loan.record().image);
        let (is_default, policy) = (policy == Handle::NULL, policy::current(caller, policy)?);
        let (image, charge) = match is_default {
            true => (parent.bare(&policy)?, None),
            false => {
                caller.charge(0, HANDLES_EACH)?;
                let room = policy.memory_limit().min(loan.record().account.room());
                let image = parent.source.load(&policy.clone().memory(room))?;
                let charge = caller.charge(image.spawn()?.memory(), HANDLES_EACH)?;
                (image, charge)
            }
        };
        let (quota, source) = (parent.quota.clone(), parent.source.clone());
        Ok(Self { image, policy, quota, source, bare: Mutex::default(), charge })
    }

    /// It outlasts the guest that asks for it, so that the next request need not load it again.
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
pub fn host_address(caller: Caller, code: Code) -> Result<usize> {
    let Caller::Guest(loan) = caller else { return Ok(code.address() as usize) };
    loan.borrow(|guest| {
        guest.host_address(code.address()).ok_or_else(|| {
            Status::MISSING_SYMBOL.because(format!(
                "{:#x} is not code that the host has too: look the function up by its name",
                code.address()
            ))
        })
    })
}

pub fn open(caller: Caller, library: Text, policy: Handle, image: Required<Handle>) -> Result {
    let source = Source::Library(caller.path(library)?);
    let loaded = match caller {
        Caller::Host => CImage::load(source, policy::current(caller, policy)?)?,
        Caller::Guest(loan) if loan.record().image.source == source => {
            CImage::for_children(loan, policy)?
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

pub fn containing(
    caller: Caller,
    function: Code,
    policy: Handle,
    image: Required<Handle>,
) -> Result {
    let source = Source::Containing(function.address() as usize);
    let loaded = match caller {
        Caller::Host => CImage::load(source, policy::current(caller, policy)?)?,
        // Its image holds every function that it can name.
        Caller::Guest(loan) => CImage::for_children(loan, policy)?,
    };
    caller.publish(image, loaded)
}

pub fn function(
    caller: Caller,
    image: Handle,
    name: Text,
    signature: Text,
    function: Required<CFunction>,
) -> Result {
    let (image, signature) = (caller.get::<CImage>(image)?, Signature::read(caller, signature)?);
    let code = image.image.function::<fn()>(&caller.name(name)?)?;
    caller.write(function, signature.function(code.as_ptr()))
}

pub fn own_function(
    caller: Caller,
    image: Handle,
    code: Code,
    signature: Text,
    function: Required<CFunction>,
) -> Result {
    let (image, signature) = (caller.get::<CImage>(image)?, Signature::read(caller, signature)?);
    let address = host_address(caller, code)?;
    if let Caller::Guest(loan) = caller {
        loan.record().image.quota.admit(address)?;
    }
    caller.write(function, signature.function(image.image.own_function::<fn()>(address)?.as_ptr()))
}

pub fn variable(caller: Caller, image: Handle, name: Text, ptr: Required<CPtr>) -> Result {
    let found = caller.get::<CImage>(image)?.image.variable::<u8>(&caller.name(name)?)?;
    caller.write(ptr, found.into())
}

pub fn counters(caller: Caller, image: Handle, counters: Required<[u64; 6]>) -> Result {
    let image = caller.get::<CImage>(image)?;
    if image.charge.is_none() {
        caller.host_only("read the counters of an image that other guests use too")?;
    }
    let Counters { calls, faults, rollbacks, reloads, domains, memory, .. } =
        image.image.counters();
    caller.write(counters, [calls, faults, rollbacks, reloads, domains, memory])
}
