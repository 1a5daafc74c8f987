//! Each thread's latest failure, and the text that C is given about it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int};

use bytemuck::{Pod, Zeroable};

use crate::status::{Failure, Status};
use crate::sys::host_call;

#[derive(Default)]
struct Latest {
    failure: Location,
    /// What C has been given pointers to, by part and index.
    texts: BTreeMap<(Part, usize), CString>,
}

#[derive(Default)]
enum Location {
    #[default]
    Nowhere,
    Here(Failure),
    /// This is a guest, whose failure the host keeps.
    InTheHost,
}

thread_local! {
    static LATEST: RefCell<Latest> = RefCell::default();
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Line,
    Report,
    Stderr,
    Frame,
    Refusal,
    Details,
    Fingerprint,
}

/// `cofferdam_details`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Details {
    status: Status,
    cause: Status,
    signal: c_int,
    exit_status: c_int,
    address: u64,
}

impl Part {
    pub const ALL: [Self; 7] = {
        use Part::*;
        [Line, Report, Stderr, Frame, Refusal, Details, Fingerprint]
    };

    pub fn of(self, failure: &Failure, index: usize) -> Option<Vec<u8>> {
        let error = &*failure.error;
        Some(match self {
            Self::Line => error.to_string().into(),
            Self::Report => format!("{error:#}").into(),
            Self::Stderr => error.stderr().iter().copied().filter(|&byte| byte != 0).collect(),
            Self::Frame => error.backtrace().get(index)?.to_string().into(),
            Self::Refusal => error.refusals().get(index)?.to_string().into(),
            Self::Fingerprint => error.fingerprint()?.into(),
            Self::Details => {
                let details = Details {
                    status: failure.status,
                    cause: failure.cause(),
                    signal: error.signal().unwrap_or(0),
                    exit_status: error.exit_status().unwrap_or(-1),
                    address: error.address().unwrap_or(u64::MAX),
                };
                bytemuck::bytes_of(&details).into()
            }
        })
    }
}

impl Location {
    fn part(&self, part: Part, index: usize) -> Option<Vec<u8>> {
        match self {
            Self::Nowhere => None,
            Self::Here(failure) => part.of(failure, index),
            Self::InTheHost => host_call::fetch_error(part, index),
        }
    }
}

/// Swaps the latest failure. A thread that is ending cannot keep one, and has only the status.
fn replace(failure: Location) -> Location {
    let latest = Latest { failure, texts: BTreeMap::new() };
    LATEST.try_with(|cell| cell.replace(latest).failure).unwrap_or_default()
}

#[cold]
pub fn set(failure: Failure) -> Status {
    let status = failure.status;
    replace(Location::Here(failure));
    status
}

pub fn set_in_the_host() {
    replace(Location::InTheHost);
}

pub fn latest() -> Option<Failure> {
    let copy = |latest: &RefCell<Latest>| match &latest.borrow().failure {
        Location::Here(failure) => Some(failure.clone()),
        _ => None,
    };
    LATEST.try_with(copy).ok()?
}

pub fn take() -> Option<Failure> {
    match replace(Location::Nowhere) {
        Location::Here(failure) => Some(failure),
        _ => None,
    }
}

/// A string that lasts until this thread's next failure.
pub fn text(part: Part, index: usize) -> Option<*const c_char> {
    let find = |latest: &RefCell<Latest>| {
        let Latest { failure, texts } = &mut *latest.borrow_mut();
        if let Some(text) = texts.get(&(part, index)) {
            return Some(text.as_ptr());
        }
        let text = CString::new(failure.part(part, index)?).ok()?;
        Some(texts.entry((part, index)).or_insert(text).as_ptr())
    };
    LATEST.try_with(find).ok()?
}

pub fn details() -> Details {
    let bytes = LATEST.try_with(|latest| latest.borrow().failure.part(Part::Details, 0));
    let details = bytemuck::try_pod_read_unaligned(&bytes.ok().flatten().unwrap_or_default());
    details.unwrap_or(Details { exit_status: -1, address: u64::MAX, ..Details::zeroed() })
}
