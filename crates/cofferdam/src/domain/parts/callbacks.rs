//! The host code that a guest can call.

use std::any::Any;
use std::sync::Arc;

use cofferdam_runtime::engine::Machine;

use crate::{Domain, Error, ErrorKind, Result};

pub type AnyError = Box<dyn std::error::Error + Send + Sync>;

/// Takes its arguments from the guest's registers, and leaves its result there.
pub type Callback = Arc<dyn Fn(&mut Domain) -> Result<(), AnyError> + Send + Sync>;

/// Callbacks by index. A checkpoint and its domains share one table until a domain changes it.
pub type CallbackTable = Arc<Vec<Option<Callback>>>;

pub type Attachment = Arc<dyn Any + Send + Sync>;

pub struct Callbacks {
    table: CallbackTable,
    /// The number of calls that are waiting for a callback to return.
    depth: u32,
    embedder: Saved,
}

/// What a binding or `#[sandbox]` has set. No checkpoint holds it, and no rollback undoes it.
#[derive(Clone, Default)]
pub struct Saved {
    host_call_handler: Option<Callback>,
    attachment: Option<Attachment>,
}

impl Callbacks {
    pub fn new(table: CallbackTable) -> Self {
        Self { table, depth: 0, embedder: Saved::default() }
    }

    #[inline(always)]
    pub fn table(&self) -> &CallbackTable {
        &self.table
    }

    /// Stores a callback at the lowest free index, and returns that index.
    pub fn add(&mut self, callback: Callback) -> Result<usize> {
        let table = Arc::make_mut(&mut self.table);
        let index = table.iter().position(Option::is_none).unwrap_or(table.len());
        if index == Machine::MAX_CALLBACKS {
            let message = format!(
                "a domain can have {index} callbacks: reuse one, or call `forget_callback`"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        table.resize(table.len().max(index + 1), None);
        table[index] = Some(callback);
        Ok(index)
    }

    /// Removes the callback whose index passes `is_wanted`.
    pub fn remove(&mut self, is_wanted: impl Fn(usize) -> bool) -> Option<Callback> {
        let index = (0..self.table.len()).find(|&index| is_wanted(index))?;
        Arc::make_mut(&mut self.table)[index].take()
    }

    /// Returns to a checkpoint's table.
    #[inline]
    pub fn roll_back(&mut self, table: &CallbackTable) {
        if !Arc::ptr_eq(&self.table, table) {
            self.table = table.clone();
        }
    }

    #[inline(always)]
    pub fn depth(&self) -> u32 {
        self.depth
    }

    /// True inside a callback, where a call is a nested one.
    #[inline(always)]
    pub fn is_running(&self) -> bool {
        self.depth > 0
    }

    #[inline(always)]
    pub fn enter(&mut self) {
        self.depth += 1;
    }

    #[inline(always)]
    pub fn leave(&mut self) {
        self.depth -= 1;
    }

    pub fn host_call_handler(&self) -> Option<&Callback> {
        self.embedder.host_call_handler.as_ref()
    }

    pub fn set_host_call_handler(&mut self, handler: Callback) {
        self.embedder.host_call_handler = Some(handler);
    }

    #[inline]
    pub fn attachment(&self) -> Option<&Attachment> {
        self.embedder.attachment.as_ref()
    }

    pub fn attach(&mut self, attachment: Attachment) {
        self.embedder.attachment = Some(attachment);
    }

    pub fn save(&self) -> Saved {
        self.embedder.clone()
    }

    pub fn restore(&mut self, saved: &Saved) {
        self.embedder = saved.clone();
    }
}
