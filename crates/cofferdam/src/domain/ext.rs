//! [`DomainExt`]: the methods of a domain that only bindings need.

use std::any::Any;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use cofferdam_options::Interface;
use cofferdam_runtime::arch::{RED_ZONE, reg};
use cofferdam_runtime::engine::{LOW_ADDRESSES, Memory};
use cofferdam_runtime::memory::{Backing, Denied, Mapping, PAGE, Rights, page_up};

use super::parts::callbacks::{AnyError, Attachment};
use super::{Domain, Health};
use crate::image::{Meter, in_host};
use crate::{Access, Error, ErrorKind, Ptr, Result};

pub trait Sealed {}

impl Sealed for Domain {}

/// The methods of a [`Domain`] that only bindings need.
pub trait DomainExt: Sealed {
    /// Stores a value with the domain, for its callbacks and for whoever leases it next.
    fn attach(&mut self, attachment: Arc<dyn Any + Send + Sync>);

    /// The value that [`attach`](Self::attach) stored.
    fn attachment(&self) -> Option<&Arc<dyn Any + Send + Sync>>;

    /// Sets the handler of the guest's [host calls](crate::embed::host_call). It gets the service
    /// and the arguments, and runs as a callback does.
    ///
    /// The handler outlasts rollbacks and reloads, and checkpoints do not hold it. Any code in the
    /// guest can make a host call, so offer only services that a hostile guest may have.
    fn on_host_call(
        &mut self,
        handler: impl Fn(&mut Domain, u64, [u64; 5]) -> Result<u64, AnyError> + Send + Sync + 'static,
    );

    /// Moves the domain, and all that it has counted, from its image's counters to `meter`.
    fn count_in(&mut self, meter: &Meter);

    /// Keeps a pool from reusing the domain, because it has state that no checkpoint can hold.
    fn use_only_once(&mut self);

    /// True if the domain is transient and has made its call, so that a rollback is due.
    fn is_spent(&self) -> bool;

    /// Has a failed call leave the domain [spent](Self::is_spent), so that the guest's memory can
    /// be read for a report. The next use of the domain rolls it back.
    fn defer_rollbacks(&mut self);

    /// Lets the guest read one more file, or pass through a directory without listing it. This is
    /// part of the guest's state: a checkpoint keeps it, and a rollback undoes it.
    ///
    /// Listing the file's directory fails the call, unless the guest could already pass through
    /// that. Returns false if the path is missing, or the policy hides it.
    fn admit_path(&mut self, path: &Path) -> Result<bool>;

    /// For a callback that has found a file for the guest: true if the guest may read it.
    /// Otherwise the call will fail with [`ErrorKind::Refused`], unless the policy hides the file.
    fn demand_file(&mut self, path: &Path) -> bool;

    /// Runs the guest's exit handlers and destructors, if it may have buffered output. Dropping a
    /// domain does this too. The next use of the domain rolls it back.
    fn wind_up(&mut self);

    /// The size of the guest's mappings in bytes, as its memory limit counts them.
    fn memory(&self) -> u64;

    /// Lets `body` read and write a private domain's memory. Use it only for bytes that the guest
    /// itself has named.
    fn disclosing<R>(&mut self, body: impl FnOnce(&mut Domain) -> R) -> R;

    /// True if `address` could be one of the guest's, mapped or not.
    fn spans(&self, address: u64) -> bool;

    /// The host's address of the code that the guest has at `address`, if both have the same file.
    ///
    /// A hostile guest can name any of that code, so run it only in a domain.
    fn host_address(&mut self, address: u64) -> Option<usize>;

    /// The memory in which the guest may have stored an address: all that is writable, less the
    /// unused part of the stack.
    fn live_memory(&self) -> impl Iterator<Item = Range<u64>>;

    /// The values of the registers in which the guest may be holding an address.
    fn live_registers(&self) -> impl Iterator<Item = u64>;

    /// The value that an aligned word had at the checkpoint, if the host can see it.
    fn word_at_checkpoint(&self, address: u64) -> Option<u64>;

    /// Maps `length` bytes with no rights, which the memory limit does not count.
    fn reserve_pages(&mut self, length: u64) -> Result<u64>;

    /// Sets the guest's rights to anonymous pages. [`Access::None`] also discards their contents.
    fn protect_pages(&mut self, pages: Range<u64>, access: Access) -> Result<()>;

    /// Unmaps anonymous pages.
    fn release_pages(&mut self, pages: Range<u64>) -> Result<()>;
}

impl DomainExt for Domain {
    fn attach(&mut self, attachment: Attachment) {
        self.callbacks.attach(attachment);
    }

    #[inline]
    fn attachment(&self) -> Option<&Attachment> {
        self.callbacks.attachment()
    }

    fn on_host_call(
        &mut self,
        handler: impl Fn(&mut Domain, u64, [u64; 5]) -> Result<u64, AnyError> + Send + Sync + 'static,
    ) {
        self.callbacks.set_host_call_handler(Arc::new(move |domain| {
            let (service, args) = domain.monitor.take_host_call()?;
            let result = handler(domain, service, args)?;
            domain.monitor.set_host_call_result(result);
            Ok(())
        }));
    }

    fn count_in(&mut self, meter: &Meter) {
        self.lifecycle.count_in(meter.clone());
    }

    fn use_only_once(&mut self) {
        self.lifecycle.use_only_once();
    }

    #[inline]
    fn is_spent(&self) -> bool {
        self.lifecycle.health() == Health::Spent
    }

    fn defer_rollbacks(&mut self) {
        self.lifecycle.settings_mut().defers_rollback = true;
    }

    fn admit_path(&mut self, path: &Path) -> Result<bool> {
        self.make_ready()?;
        self.monitor.admit_path(path)
    }

    fn demand_file(&mut self, path: &Path) -> bool {
        self.monitor.demand_file(path)
    }

    fn wind_up(&mut self) {
        self.run_exit_handlers();
    }

    #[inline]
    fn memory(&self) -> u64 {
        self.monitor.memory().charged()
    }

    #[inline]
    fn disclosing<R>(&mut self, body: impl FnOnce(&mut Domain) -> R) -> R {
        let was_closed = self.grants.set_closed(false);
        let outcome = body(self);
        self.grants.set_closed(was_closed);
        outcome
    }

    fn spans(&self, address: u64) -> bool {
        let monitor = &self.monitor;
        // Most numbers would pass for one of the process engine's high addresses.
        let (start, memory) = (monitor.return_address(), monitor.memory());
        (start..=memory.usable().end.min(start + LOW_ADDRESSES)).contains(&address)
            || [address, address.wrapping_sub(1)].iter().any(|&at| memory.table().at(at).is_some())
            || self.grants.regions().any(|(it, _)| it.offset_of(Ptr::<u8>::at(address)).is_some())
            || self.lifecycle.library().settings().reads_host_memory
    }

    fn host_address(&mut self, address: u64) -> Option<usize> {
        self.monitor.memory().check(address, 1, Rights::EXEC).ok()?;
        let own = self.lifecycle.library().host_file.as_ref().and_then(|file| {
            let offset = address.wrapping_sub(self.lifecycle.runtime().own_bias) as usize;
            Some(file.bias.wrapping_add(offset)).filter(|address| file.span.contains(address))
        });
        own.or_else(|| in_host(&self.monitor.memory_mut().modules(), address))
    }

    fn live_memory(&self) -> impl Iterator<Item = Range<u64>> {
        let (monitor, top) = (&self.monitor, self.lifecycle.runtime().stack);
        let lowest_frame = match self.callbacks.depth() {
            0 => top,
            _ => monitor.cpu().general[reg::SP].wrapping_sub(RED_ZONE),
        };
        let mappings = monitor.memory().table().all().iter();
        mappings.filter(|it| it.rights.contains(Rights::WRITE)).map(move |it| {
            let is_stack = it.range.contains(&top) && it.range.contains(&lowest_frame);
            (if is_stack { lowest_frame } else { it.range.start })..it.range.end
        })
    }

    fn live_registers(&self) -> impl Iterator<Item = u64> {
        let running = (self.callbacks.is_running()).then(|| self.monitor.cpu());
        running.into_iter().chain(self.monitor.stopped_threads()).flat_map(|cpu| cpu.general)
    }

    #[cfg(target_arch = "x86_64")]
    fn word_at_checkpoint(&self, address: u64) -> Option<u64> {
        self.monitor.memory().saved_word(address)
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn word_at_checkpoint(&self, _: u64) -> Option<u64> {
        None
    }

    fn reserve_pages(&mut self, length: u64) -> Result<u64> {
        self.changing_pages(|domain| {
            let range = domain.monitor.find_room(0, page_up(length), u64::MAX)?;
            domain.monitor.memory_mut().map(Mapping::zeros(range.clone(), Rights::empty()))?;
            Ok(range.start)
        })
    }

    fn protect_pages(&mut self, pages: Range<u64>, access: Access) -> Result<()> {
        self.changing_pages(|domain| {
            let memory = domain.anonymous(&pages)?;
            match access {
                Access::None => memory.map(Mapping::zeros(pages, Rights::empty())),
                Access::Read => memory.protect(pages, Rights::READ),
                Access::ReadWrite => memory.protect(pages, Rights::READ | Rights::WRITE),
            }
        })
    }

    fn release_pages(&mut self, pages: Range<u64>) -> Result<()> {
        self.changing_pages(|domain| domain.anonymous(&pages)?.unmap(pages))
    }
}

impl Domain {
    /// Checks that `pages` are whole and anonymous. The guest may have mapped a file in their
    /// place, and must not gain a right to that file.
    fn anonymous(&mut self, pages: &Range<u64>) -> Result<&mut Memory, Denied> {
        let memory = self.monitor.memory_mut();
        let is_whole = pages.start < pages.end && (pages.start | pages.end).is_multiple_of(PAGE);
        let is_anonymous = |mapping: &Mapping| matches!(mapping.backing, Backing::Zeros);
        if is_whole && memory.mapped_parts(pages)?.iter().all(is_anonymous) {
            return Ok(memory);
        }
        Err(rustix::io::Errno::INVAL.into())
    }

    fn changing_pages<T>(
        &mut self,
        change: impl FnOnce(&mut Self) -> Result<T, Denied>,
    ) -> Result<T> {
        self.make_ready()?;
        self.wake_for_mapping()?;
        let outcome = change(self);
        self.rest();
        outcome.map_err(|denied| {
            let raise = |limit| format!("raise {}", Interface::current().option(limit));
            let fix = match denied {
                Denied::System(errno) => return Error::system("change a guest's pages", errno),
                Denied::MemoryLimit => raise("memory"),
                Denied::MappingLimit => raise("max_mappings"),
                Denied::HostsReserve => "raise vm.max_map_count, or drop some domains".into(),
                Denied::Full => "free some of its 4 GiB, or work in pieces".into(),
            };
            Error::new(ErrorKind::OutOfMemory, format!("the guest has no room for a buffer: {fix}"))
        })
    }
}
