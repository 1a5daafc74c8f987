//! Signatures. Each is prepared once and kept for ever, so a function is a plain value.

mod parse;

use std::collections::BTreeMap;
use std::ffi::c_void;

use cofferdam::Ptr;
use cofferdam::dynamic::Prototype;
use cofferdam::embed::{Mutex, OnceLock};

use crate::caller::Caller;
use crate::status::{Result, Status, invalid};
use crate::sys::Text;
use crate::table::Chunks;
use crate::value::{CFunction, Kind};

/// Added to an index, so that a `cofferdam_function` that was never set names no signature.
const FIRST: u64 = 0x5369_676e << 32;

static PREPARED: Chunks<OnceLock<Signature>> = Chunks::new();
static INDEXES: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());

pub struct Signature {
    number: u64,
    pub prototype: Prototype,
    pub result: Kind,
    /// The size of a result that is bytes, or else zero.
    pub result_size: usize,
}

impl Signature {
    pub fn read(caller: Caller, text: Text) -> Result<&'static Self> {
        let text = text.name()?;
        let known = INDEXES.lock().get(&text).copied();
        if let Some(index) = known {
            return Self::numbered(FIRST + index as u64);
        }
        let (prototype, result) = parse::signature(&text)
            .map_err(|why| invalid(format!("in the signature {text:?}: {why}")))?;
        if let Caller::Guest(guest) = caller {
            guest.record().image.quota.admit(&text)?;
        }
        let result_size = if result == Kind::BYTES { prototype.result().size() } else { 0 };

        let mut indexes = INDEXES.lock();
        let next = indexes.len();
        let index = *indexes.entry(text).or_insert(next);
        let entry = PREPARED.get_or_grow(index);
        let entry = entry.ok_or_else(|| Status::SYSTEM.because("there are too many signatures"))?;
        Ok(entry.get_or_init(|| Self {
            number: FIRST + index as u64,
            prototype,
            result,
            result_size,
        }))
    }

    #[inline]
    pub fn numbered(number: u64) -> Result<&'static Self> {
        let found = PREPARED.get(number.wrapping_sub(FIRST) as usize).and_then(OnceLock::get);
        found.ok_or_else(|| {
            Status::BAD_HANDLE
                .because("the function has not been looked up, or has been overwritten")
        })
    }

    pub fn function(&self, code: Ptr<c_void>) -> CFunction {
        CFunction { code: code.into(), signature: self.number }
    }
}
