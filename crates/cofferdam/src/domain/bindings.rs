//! What bindings to other languages need of a domain. It may change in any release.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use super::{Domain, Health};
use crate::arch::{RED_ZONE, reg};
use crate::error::Interface;
use crate::memory::{Backing, Denied, Mapping, MemoryManager, PAGE, Rights, page_up};
use crate::{Access, Error, ErrorKind, Ptr, Result};

pub(super) type Attachment = Arc<dyn Any + Send + Sync>;

#[doc(hidden)]
impl Domain {
    /// Keeps something with the domain, for its callbacks and for whoever leases it next.
    pub fn attach(&mut self, attachment: Attachment) {
        self.attachment = Some(attachment);
    }

    #[inline]
    pub fn attachment(&self) -> Option<&Attachment> {
        self.attachment.as_ref()
    }

    /// Its mappings in bytes, as its memory limit counts them.
    #[inline]
    pub fn memory(&self) -> u64 {
        self.monitor.memory().charged()
    }

    /// Lets `body` reach a private domain's memory, for the bytes that the guest itself has named.
    #[inline]
    pub fn disclosing<R>(&mut self, body: impl FnOnce(&mut Self) -> R) -> R {
        let was_closed = std::mem::replace(&mut self.is_closed, false);
        let outcome = body(self);
        self.is_closed = was_closed;
        outcome
    }

    /// The same for good, in a domain that only `#[sandbox]` can reach.
    pub(crate) fn disclose(&mut self) {
        self.is_closed = false;
    }

    /// Whether it is transient, and has made its call.
    #[inline]
    pub fn is_spent(&self) -> bool {
        self.health == Health::Spent
    }

    /// Whether an address could be one of the guest's, mapped or not.
    pub fn spans(&self, address: u64) -> bool {
        let monitor = &self.monitor;
        (monitor.return_address()..=monitor.memory().usable().end).contains(&address)
            || self.regions.iter().any(|(it, _)| it.offset_of(Ptr::<u8>::at(address)).is_some())
            || self.library.policy.reads_host_memory
    }

    /// Where the guest may have stored an address: its writable memory, without the part of the
    /// stack that no frame uses.
    pub fn live_memory(&self) -> impl Iterator<Item = Range<u64>> {
        let (monitor, top) = (&self.monitor, self.base.runtime.stack);
        let lowest_frame = match self.depth {
            0 => top,
            _ => monitor.cpu().general[reg::SP].wrapping_sub(RED_ZONE),
        };
        let mappings = monitor.memory().table().all().iter();
        mappings.filter(|it| it.rights.contains(Rights::WRITE)).map(move |it| {
            let is_stack = it.range.contains(&top) && it.range.contains(&lowest_frame);
            (if is_stack { lowest_frame } else { it.range.start })..it.range.end
        })
    }

    /// What an aligned word held at the checkpoint, if that is known.
    #[cfg(target_arch = "x86_64")]
    pub fn word_at_checkpoint(&self, address: u64) -> Option<u64> {
        self.monitor.memory().saved_word(address)
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub fn word_at_checkpoint(&self, _: u64) -> Option<u64> {
        None
    }

    /// The registers in which the guest may be holding an address.
    pub fn live_registers(&self) -> impl Iterator<Item = u64> {
        let running = (self.depth > 0).then(|| self.monitor.cpu());
        running.into_iter().chain(self.monitor.stopped_threads()).flat_map(|cpu| cpu.general)
    }

    /// Sets aside pages with no rights, which the memory limit does not count.
    pub fn reserve_pages(&mut self, length: u64) -> Result<u64> {
        self.changing_pages(|domain| {
            let range = domain.monitor.find_room(0, page_up(length), u64::MAX)?;
            domain.monitor.memory_mut().map(Mapping::zeros(range.clone(), Rights::empty()))?;
            Ok(range.start)
        })
    }

    /// Sets the guest's rights to anonymous pages. Those that lose all rights lose their contents.
    pub fn protect_pages(&mut self, pages: Range<u64>, access: Access) -> Result<()> {
        self.changing_pages(|domain| {
            let memory = domain.anonymous(&pages)?;
            match access {
                Access::None => memory.map(Mapping::zeros(pages, Rights::empty())),
                Access::Read => memory.protect(pages, Rights::READ),
                Access::ReadWrite => memory.protect(pages, Rights::READ | Rights::WRITE),
            }
        })
    }

    pub fn release_pages(&mut self, pages: Range<u64>) -> Result<()> {
        self.changing_pages(|domain| domain.anonymous(&pages)?.unmap(pages))
    }

    /// The guest may have put a file in their place, and must not gain a right to that.
    fn anonymous(&mut self, pages: &Range<u64>) -> Result<&mut MemoryManager, Denied> {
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
        self.monitor.notice_fork()?;
        self.monitor.wake()?;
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
