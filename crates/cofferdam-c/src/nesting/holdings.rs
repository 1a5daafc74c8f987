//! The handles that one guest can name.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use cofferdam::Access;

use super::{Charge, Held};
use crate::caller::Shared;
use crate::status::{Failure, Result, Status};
use crate::table::Handle;

pub type Object = Arc<dyn Any + Send + Sync>;

pub type Given = BTreeMap<Handle, (Object, Access)>;

#[derive(Default)]
pub struct Holdings {
    pub made: Made,
    /// From its parent, with its rights if it is a region. These outlast a rollback.
    pub given: Given,
    /// What its parent pays for its checkpoint.
    pub checkpoint: Option<Arc<Charge>>,
    /// The stretch between two rollbacks that `made` belongs to.
    pub(super) epoch: u64,
}

/// What dies with a rollback.
#[derive(Default)]
pub struct Made {
    pub objects: BTreeMap<Handle, Object>,
    /// `None` while the child is in use.
    pub children: BTreeMap<Handle, Option<Held>>,
    /// The child that `cofferdam_isolate` uses.
    pub isolation: Option<Held>,
    /// Its latest, which may tell of a child's data.
    pub failure: Option<Failure>,
}

impl Made {
    /// Whether the guest holds no handle of its own making.
    pub fn is_empty(&self) -> bool {
        self.objects.is_empty() && self.children.is_empty()
    }
}

impl Holdings {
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

    /// The most that it may do with a region, or let a child do.
    pub fn rights(&self, region: Handle) -> Access {
        match self.given.get(&region) {
            Some(&(_, access)) => access,
            None if self.made.objects.contains_key(&region) => Access::ReadWrite,
            None => Access::None,
        }
    }
}
