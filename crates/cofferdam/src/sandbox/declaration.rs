//! What the source says about each sandboxed function.

use std::time::Duration;

use cofferdam_os::fork::{Mutex, OnceLock};

use super::group::Group;
use super::inside::{self, Outbox};
use super::sys::Inbox;
use crate::Policy;
use crate::guest::is_guest;

/// The attribute's options.
pub struct Options {
    pub timeout: Option<Duration>,
    pub max_reply: Option<u64>,
    pub persistent: Option<bool>,
    pub domain: Option<&'static str>,
    pub instances: Option<usize>,
    pub init: Option<fn()>,
    pub calls: &'static [&'static str],
    /// The policy's options: each one's name in the option table, and its values as text.
    pub settings: &'static [(&'static str, &'static [&'static str])],
    pub policy: Option<fn(Policy) -> Policy>,
}

impl Options {
    pub const NONE: Self = Self {
        timeout: None,
        max_reply: None,
        persistent: None,
        domain: None,
        instances: None,
        init: None,
        calls: &[],
        settings: &[],
        policy: None,
    };
}

/// One sandboxed function.
pub struct Declaration {
    /// The function's name, with its module's path.
    pub(super) path: &'static str,
    pub(super) entry: extern "C" fn(Inbox, u64) -> Outbox,
    pub(super) options: Options,
    /// For all that belongs to an `impl` block, the block's own declaration, which has its options.
    pub(super) block: Option<&'static Self>,
    group: OnceLock<&'static Group>,
    earlier: OnceLock<Option<&'static Self>>,
}

/// The head of the list of all functions, which is the same in the host and in its guests.
static LATEST: Mutex<Option<&Declaration>> = Mutex::new(None);

impl Declaration {
    pub const fn new(
        path: &'static str,
        entry: extern "C" fn(Inbox, u64) -> Outbox,
        options: Options,
        block: Option<&'static Self>,
    ) -> Self {
        Self { path, entry, options, block, group: OnceLock::new(), earlier: OnceLock::new() }
    }

    /// Adds the function to the list. The attribute gives each function a constructor that calls this.
    pub fn register(&'static self) {
        let mut latest = LATEST.lock();
        self.earlier.get_or_init(|| latest.replace(self));
    }

    /// True if the caller is running in this function's domain already.
    #[inline(always)]
    pub fn is_here(&self) -> bool {
        is_guest() && inside::leader().is_some_and(|leader| self.shares_domain_with(leader))
    }

    pub(super) fn all() -> impl Iterator<Item = &'static Self> {
        let latest = *LATEST.lock();
        std::iter::successors(latest, |declaration| *declaration.earlier.get()?)
    }

    pub(super) fn name(&self) -> &'static str {
        self.path.rsplit("::").next().unwrap_or_default()
    }

    /// The crate that declares the function. A domain's name is local to its crate, so that two
    /// libraries never share a domain by chance.
    pub(super) fn krate(&self) -> &'static str {
        self.path.split("::").next().unwrap_or_default()
    }

    #[inline(always)]
    pub(super) fn group(&'static self) -> &'static Group {
        self.group.get().copied().unwrap_or_else(|| self.join_group())
    }

    #[cold]
    fn join_group(&'static self) -> &'static Group {
        // Another constructor may call the function before its own constructor has run.
        self.register();
        let mut members: Vec<_> = Self::all().filter(|it| self.shares_domain_with(it)).collect();
        members.reverse();
        let first = members[0];
        let group = first.group.get_or_init(|| Box::leak(Box::new(Group::new(members))));
        self.group.get_or_init(|| group)
    }

    fn shares_domain_with(&self, other: &Self) -> bool {
        let domain = self.options.domain;
        std::ptr::eq(self.block.unwrap_or(self), other.block.unwrap_or(other))
            || (domain.is_some() && domain == other.options.domain && self.krate() == other.krate())
    }
}
