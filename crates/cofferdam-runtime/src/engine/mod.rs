//! Engines. Each has one job: to run a guest thread, confined, until it needs the monitor.
//!
//! ```text
//!   Machine, Memory      all that the layers above see
//!         │
//!   AnyBackend           one enum, so that calls stay inlined
//!         │
//!   Backend + Context    translate │ keys │ process; a backend owns its slot
//!         │
//!   MemoryManager<Slot>  mappings, snapshots and rollback, the same for every engine
//! ```

#[cfg(not(any(translate, keys, process)))]
compile_error!("Cofferdam needs an engine: enable `process`, or on x86-64 `translate` or `keys`");

mod backend;
#[cfg(target_arch = "x86_64")]
mod decoder;
mod dispatch;
mod errors;
mod exit;
#[cfg(keys)]
mod keys;
mod lane;
mod layout;
mod machine;
#[cfg(process)]
mod process;
#[cfg(any(translate, keys))]
mod sys;
#[cfg(translate)]
pub(crate) mod translate;

pub use self::backend::{Capabilities, EngineState, Roots, Translations};
pub use self::exit::{Exit, Fault};
pub use self::lane::{Halt, Runner};
pub use self::layout::LOW_ADDRESSES;
pub use self::machine::{Machine, Memory};
