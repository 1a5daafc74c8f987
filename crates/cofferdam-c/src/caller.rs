//! Who is asking: whose memory their pointers lead to, and which handles they can name.

use std::any::Any;
use std::ffi::CString;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use bytemuck::Pod;
use cofferdam::Domain;
use cofferdam::embed::Checked;
use cofferdam::embed::DomainExt;

use crate::nesting::Charge;
use crate::status::{Failure, Result, Status};
use crate::sys::activation::Activation;
use crate::sys::{Allocation, Out};
use crate::table::{Handle, Table};

#[derive(Clone, Copy)]
pub enum Caller<'a> {
    Host,
    /// A guest that has made a host call. Nothing that it passes is trusted.
    Guest(&'a Activation),
}

/// An object that any number of threads and guests can use at once.
pub trait Shared: Any + Send + Sync + Sized {
    fn table() -> &'static SharedTable<Self>;
}

/// Its address is checked: a stray write could otherwise make a handle lead to another vault.
pub struct ByAddress<T>(Arc<T>);

impl<T> Hash for ByAddress<T> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        Arc::as_ptr(&self.0).hash(hasher);
    }
}

pub type SharedTable<T> = Table<Checked<ByAddress<T>>>;

macro_rules! shared {
    ($type:ty, $tag:literal, $name:literal) => {
        impl $crate::caller::Shared for $type {
            fn table() -> &'static $crate::caller::SharedTable<Self> {
                static TABLE: $crate::caller::SharedTable<$type> =
                    $crate::table::Table::new($tag, $name);
                &TABLE
            }
        }
    };
}
pub(crate) use shared;

/// A guest's memory, at the addresses that it names in a request. A private guest may name them too.
impl Activation {
    pub fn read<T: Pod>(&self, address: u64, count: usize) -> Result<Vec<T>> {
        let size = count.saturating_mul(size_of::<T>());
        let bytes =
            self.disclosing(|domain| domain.copy_out(domain.pointer::<u8>(address), size))?;
        let aligned_copy = |(_, bytes): (_, Vec<u8>)| bytemuck::pod_collect_to_vec(&bytes);
        Ok(bytemuck::try_cast_vec(bytes).unwrap_or_else(aligned_copy))
    }

    pub fn read_string(&self, address: u64) -> Result<CString> {
        self.disclosing(|domain| domain.read_c_string(domain.pointer::<u8>(address)))
    }

    pub fn write<T: Pod>(&self, address: u64, values: &[T]) -> Result {
        let bytes = bytemuck::cast_slice(values);
        self.disclosing(|domain| domain.write_slice(domain.pointer::<u8>(address), bytes))
    }

    fn disclosing<R>(&self, body: impl FnOnce(&mut Domain) -> cofferdam::Result<R>) -> Result<R> {
        self.borrow(|domain| Ok(domain.disclosing(body)?))
    }
}

impl Caller<'_> {
    pub fn get<T: Shared>(self, handle: Handle) -> Result<Arc<T>> {
        match self {
            Self::Host => T::table().with(handle, |object| Ok(object.0.clone())),
            Self::Guest(guest) => guest.record().handles().get(handle),
        }
    }

    /// Gives the caller a handle to a new object.
    pub fn publish<T: Shared>(self, to: Out<Handle>, object: T) -> Result {
        let handle = match self {
            Self::Host => T::table().insert(Checked::new(ByAddress(Arc::new(object))))?,
            Self::Guest(guest) => guest.record().handles().insert(object),
        };
        to.write(handle)
    }

    /// Gives the caller a copy of `text`, with a NUL after it, to free.
    pub fn give_text(self, to: Out<u64>, text: &[u8]) -> Result {
        to.write(Allocation::text(self, text)?.leak())
    }

    pub fn remove<T: Shared>(self, handle: Handle) -> Result<Arc<T>> {
        match self {
            Self::Host => T::table().remove(handle).map(|object| object.0.clone()),
            Self::Guest(guest) => guest.record().handles().remove(handle),
        }
    }

    pub fn free<T: Shared>(self, handle: Handle) -> Result {
        self.remove::<T>(handle).map(drop)
    }

    /// Counts something that a guest makes against its limits, until the charge is dropped.
    pub fn charge(self, bytes: u64, handles: u64) -> Result<Option<Charge>> {
        match self {
            Self::Host => Ok(None),
            Self::Guest(guest) => guest.record().account.charge(bytes, handles).map(Some),
        }
    }

    pub fn host_only(self, action: &str) -> Result {
        match self {
            Self::Host => Ok(()),
            Self::Guest(_) => Err(only_the_host_can(action)),
        }
    }
}

#[cold]
pub fn only_the_host_can(action: &str) -> Failure {
    Status::DENIED.because(format!("only the host can {action}"))
}
