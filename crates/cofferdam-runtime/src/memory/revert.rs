//! Putting the working set's pages back.
//!
//! Comparing a whole page costs as much as copying it, and only tells whether the page is still in
//! use. So a page is first compared where it last differed. Runs of zeros are filled at once, which
//! takes half as long as copying them.

use std::ops::Range;

use cofferdam_os::pages::WRITABLE;
use rustix::io::Errno;

use super::snapshot::ZEROS;
use super::working_set::Entry;
use super::{AddressSpace, MemoryManager, PAGE, Snapshot};

const LINE: usize = 64;

impl<S: AddressSpace + ?Sized> MemoryManager<S> {
    /// Makes the pages at these indices of the working set hold what `snapshot` has, or else zeros.
    #[inline]
    pub(super) fn revert(
        &mut self,
        span: Range<usize>,
        snapshot: Option<&Snapshot>,
    ) -> Result<(), Errno> {
        let mut zeros = 0..0;
        for index in span {
            let page = self.working.entries()[index].page;
            let data = snapshot.and_then(|snapshot| self.working.saved_data(index, snapshot));
            // Without the kernel's tracking, the working set also has pages that nobody wrote.
            let is_assumed = self.kernel.is_some() && self.working.is_fresh(index);
            if !is_assumed && !self.has_changed(index, data.unwrap_or(&ZEROS)) {
                continue;
            }
            match data {
                Some(data) => self.put_back(page, data)?,
                None if zeros.end == page => zeros.end += PAGE,
                None => self.put_back_zeros(std::mem::replace(&mut zeros, page..page + PAGE))?,
            }
        }
        self.put_back_zeros(zeros)
    }

    #[inline]
    pub(super) fn has_changed(&mut self, index: usize, saved: &[u8]) -> bool {
        let Entry { page, changed_line, .. } = self.working.entries()[index];
        let differs = |lines: Range<usize>| {
            let bytes = lines.start * LINE..lines.end * LINE;
            self.space.differs(page + bytes.start as u64, &saved[bytes])
        };
        let mut lines = usize::from(changed_line)..usize::from(changed_line) + 1;
        if !differs(lines.clone()) {
            lines = 0..PAGE as usize / LINE;
            if !differs(lines.clone()) {
                return false;
            }
            while lines.len() > 1 {
                let middle = lines.start.midpoint(lines.end);
                lines = if differs(lines.start..middle) {
                    lines.start..middle
                } else {
                    middle..lines.end
                };
            }
        }
        self.working.note_change(index, lines.start as u8);
        true
    }

    #[inline]
    fn put_back(&mut self, page: u64, saved: &[u8]) -> Result<(), Errno> {
        if self.space.put_back(page, saved) || !self.space.differs(page, saved) {
            return Ok(());
        }
        // A dirty page is read-only only while it is watched as code.
        self.will_change(&(page..page + PAGE));
        self.space.protect(page..page + PAGE, WRITABLE)?;
        self.space.put_back(page, saved).then_some(()).ok_or(Errno::FAULT)
    }

    #[inline]
    fn put_back_zeros(&mut self, range: Range<u64>) -> Result<(), Errno> {
        if range.is_empty() || self.space.put_back_zeros(range.clone()) {
            return Ok(());
        }
        range.step_by(PAGE as usize).try_for_each(|page| self.put_back(page, &ZEROS))
    }
}
