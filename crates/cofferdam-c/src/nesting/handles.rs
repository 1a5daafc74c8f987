//! The handles that one guest can name.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use cofferdam::Access;

use super::{CDomain, Charge};
use crate::caller::Shared;
use crate::status::{Failure, Result, Status};
use crate::table::Handle;

pub type Object = Arc<dyn Any + Send + Sync>;

pub type Given = BTreeMap<Handle, (Object, Access)>;

#[derive(Default)]
pub struct GuestHandles {
    pub made: Made,
    /// Objects from the guest's parent, with the guest's access to each region. They outlast a
    /// rollback.
    pub given: Given,
    /// What the parent pays for the guest's checkpoint.
    pub checkpoint: Option<Arc<Charge>>,
    /// The domain's epoch when `made` was begun. Each rollback and checkpoint starts a new one.
    pub(super) epoch: u64,
}

/// What a guest has made. A rollback frees it.
#[derive(Default)]
pub struct Made {
    pub objects: BTreeMap<Handle, Object>,
    /// `None` while the child is in use.
    pub children: BTreeMap<Handle, Option<CDomain>>,
    /// The child that `cofferdam_isolate` uses.
    pub isolation: Option<CDomain>,
    /// The guest's latest failure. It may hold a child's data, so it must not outlast a rollback.
    pub failure: Option<Failure>,
}

impl Made {
    /// True if the guest holds no handle of its own making.
    pub fn is_empty(&self) -> bool {
        self.objects.is_empty() && self.children.is_empty()
    }
}

impl GuestHandles {
    pub fn get<T: Shared>(&self, handle: Handle) -> Result<Arc<T>> {
        let given = || self.given.get(&handle).map(|(object, _)| object);
        let object = self.made.objects.get(&handle).or_else(given).cloned();
        object.and_then(|object| object.downcast().ok()).ok_or_else(|| T::table().bad(handle))
    }

    pub fn insert<T: Shared>(&mut self, object: T) -> Handle {
        let handle = T::table().handle_outside();
        self.made.objects.insert(handle, Arc::new(object));
        handle
    }

    pub fn remove<T: Shared>(&mut self, handle: Handle) -> Result<Arc<T>> {
        let object = self.get(handle)?;
        let denied = || Status::DENIED.because("a guest cannot free what it was given");
        self.made.objects.remove(&handle).map(|_| object).ok_or_else(denied)
    }

    /// The most access to a region that the guest has, or may give a child.
    pub fn rights(&self, region: Handle) -> Access {
        match self.given.get(&region) {
            Some(&(_, access)) => access,
            None if self.made.objects.contains_key(&region) => Access::ReadWrite,
            None => Access::None,
        }
    }
}
