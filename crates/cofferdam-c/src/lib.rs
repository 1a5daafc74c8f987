//! `libcofferdam`. Its interface is `include/cofferdam.h`.
//!
//! Each function is written once, in safe Rust under [`api`], for a [`Caller`](caller::Caller) who
//! is either the host or a guest. A guest has its own copy of this library, which does nothing but
//! pass each request on in a host call, so nothing in it is trusted.
//!
//! ```text
//!  host:   cofferdam_call() ───────────────────────────▶ api::call::call(Caller::Host, ..)
//!  guest:  cofferdam_call() ──host call──▶ nesting::host_call ──▶ api::call::call(Caller::Guest, ..)
//! ```

mod api;
mod caller;
mod last_error;
mod nesting;
mod routine;
mod signature;
mod status;
mod sys;
mod table;
mod value;
