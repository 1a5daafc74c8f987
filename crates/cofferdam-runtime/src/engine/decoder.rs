//! Keeping the decoder usable in the child of a `fork`.
//!
//! `iced-x86` builds its tables at their first use, under a lock that a child could inherit held.

use cofferdam_os::fork::ForkHook;
use iced_x86::{Decoder, DecoderOptions};

/// Finishes the tables before each fork.
pub(super) static FINISH_TABLES: ForkHook = ForkHook { before, after: || {}, in_child: || {} };

fn before() {
    std::hint::black_box(Decoder::new(64, &[], DecoderOptions::NONE));
    #[cfg(translate)]
    std::hint::black_box(iced_x86::Encoder::new(64));
}
