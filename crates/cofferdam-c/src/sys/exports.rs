//! The functions that `cofferdam.h` declares, in its order.

use std::ffi::{c_char, c_int, c_uint};
use std::io::Write;
use std::panic::catch_unwind;
use std::ptr;

use cofferdam::guest;

use super::host_call::{Request, service};
use super::{Code, Nullable, Parameter, Required, Text, boundary};
use crate::api::*;
use crate::caller::Caller;
use crate::last_error::{self, Details, Part};
use crate::status::{Result, Status};
use crate::table::Handle;
use crate::value::{CFunction, CPtr, CValue, Span};

/// Defines functions that run their body in the host, whether it or a guest calls them.
macro_rules! served {
    ($($name:ident($($parameter:ident: $type:ty),*) = $body:path;)*) => {
        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($parameter: $type),*) -> Status {
                if guest::is_guest() {
                    #[allow(unused_mut, reason = "there may be no parameters")]
                    let mut request = Request::new();
                    $(request.put($parameter);)*
                    return request.send(const { service(stringify!($name)) });
                }
                boundary(|| {
                    $($parameter.check(stringify!($parameter))?;)*
                    $body(Caller::Host, $($parameter),*)
                })
            }
        )*

        /// Runs the function that a guest has called.
        #[allow(non_upper_case_globals, reason = "each service has its function's name")]
        pub fn serve(caller: Caller, asked: u64, request: &mut Request) -> Result {
            $(const $name: u64 = service(stringify!($name));)*
            let body: fn(Caller, &mut Request) -> Result = match asked {
                $($name => |caller, _request| {
                    $(let $parameter: $type = _request.take();)*
                    $($parameter.check(stringify!($parameter))?;)*
                    $body(caller, $($parameter),*)
                },)*
                _ => return Err(Status::UNSUPPORTED.because("the host's libcofferdam has no such function")),
            };
            body(caller, request)
        }
    };
}

type Made = Required<Handle>;
type Allocated = Required<Nullable<u8>>;

served! {
    cofferdam_isolate(function: Code, data: Nullable<u8>, size: usize, result: Nullable<c_int>)
        = isolate::isolate;

    cofferdam_policy_new(policy: Made) = policy::new;
    cofferdam_policy_free(policy: Handle) = Caller::free::<policy::CPolicy>;
    cofferdam_policy_load(policy: Handle, path: Text) = policy::load;
    cofferdam_policy_parse(toml: Text, policy: Made) = policy::parse;
    cofferdam_policy_engine(policy: Handle, name: Text) = policy::engine;
    cofferdam_policy_read(policy: Handle, path: Text) = policy::read;
    cofferdam_policy_write(policy: Handle, path: Text) = policy::write;
    cofferdam_policy_hide(policy: Handle, path: Text) = policy::hide;
    cofferdam_policy_preset(policy: Handle, name: Text) = policy::preset;
    cofferdam_policy_discard_output(policy: Handle) = policy::discard_output;
    cofferdam_policy_env(policy: Handle, name: Text, value: Text) = policy::env;
    cofferdam_policy_scratch_directory(policy: Handle) = policy::scratch_directory;
    cofferdam_policy_descriptor(policy: Handle, number: c_int, fd: c_int) = policy::descriptor;
    cofferdam_policy_dangerously_allow_all_files_and_network(policy: Handle) = policy::allow_all;
    cofferdam_policy_private(policy: Handle) = policy::private;
    cofferdam_policy_allow_swap(policy: Handle) = policy::allow_swap;
    cofferdam_policy_check_return_addresses(policy: Handle) = policy::check_return_addresses;
    cofferdam_policy_strict_inspection(policy: Handle) = policy::strict_inspection;
    cofferdam_policy_dangerously_allow_reading_host_memory(policy: Handle) = policy::allow_reading_host;
    cofferdam_policy_timeout(policy: Handle, seconds: f64) = policy::timeout;
    cofferdam_policy_memory(policy: Handle, bytes: u64) = policy::memory;
    cofferdam_policy_stack(policy: Handle, bytes: u64) = policy::stack;
    cofferdam_policy_max_mappings(policy: Handle, count: usize) = policy::max_mappings;
    cofferdam_policy_max_descriptors(policy: Handle, count: usize) = policy::max_descriptors;
    cofferdam_policy_max_threads(policy: Handle, count: usize) = policy::max_threads;
    cofferdam_policy_fault_budget(policy: Handle, faults: usize, seconds: f64, then: c_uint)
        = policy::fault_budget;
    cofferdam_isolate_set_policy(policy: Handle) = isolate::set_policy;

    cofferdam_image_open(library: Text, policy: Handle, image: Made) = image::open;
    cofferdam_image_containing(function: Code, policy: Handle, image: Made) = image::containing;
    cofferdam_image_free(image: Handle) = Caller::free::<image::CImage>;
    cofferdam_image_function(image: Handle, name: Text, signature: Text, function: Required<CFunction>)
        = image::function;
    cofferdam_image_own_function(image: Handle, code: Code, signature: Text, function: Required<CFunction>)
        = image::own_function;
    cofferdam_image_variable(image: Handle, name: Text, ptr: Required<CPtr>) = image::variable;
    cofferdam_image_counters(image: Handle, counters: Required<[u64; 6]>) = image::counters;

    cofferdam_domain_new(image: Handle, flags: c_uint, domain: Made) = domain::new;
    cofferdam_domain_free(domain: Handle) = domain::free;
    cofferdam_domain_free_keeping(domain: Handle, kept: Nullable<data::Kept>, count: usize)
        = data::free_keeping;
    cofferdam_domain_set_flags(domain: Handle, flags: c_uint) = domain::set_flags;
    cofferdam_domain_set_timeout(domain: Handle, seconds: f64) = domain::set_timeout;
    cofferdam_domain_set_memory_limit(domain: Handle, bytes: u64) = domain::set_memory_limit;
    cofferdam_domain_set_pinned(domain: Handle, pinned: u8) = domain::set_pinned;
    cofferdam_domain_engine(domain: Handle, name: Allocated) = domain::engine;
    cofferdam_domain_give_image(domain: Handle, image: Handle) = domain::give_image;
    cofferdam_domain_refusals(domain: Handle, text: Allocated) = domain::refusals;
    cofferdam_domain_function(domain: Handle, name: Text, signature: Text, function: Required<CFunction>)
        = domain::function;
    cofferdam_domain_variable(domain: Handle, name: Text, ptr: Required<CPtr>) = domain::variable;

    cofferdam_alloc(domain: Handle, size: usize, ptr: Required<CPtr>) = data::alloc;
    cofferdam_copy_in(domain: Handle, data: Nullable<u8>, size: usize, ptr: Required<CPtr>)
        = data::copy_in;
    cofferdam_copy_in_string(domain: Handle, text: Text, ptr: Required<CPtr>) = data::copy_in_string;
    cofferdam_free(domain: Handle, ptr: CPtr) = data::free;
    cofferdam_read(domain: Handle, from: CPtr, to: Nullable<u8>, size: usize) = data::read;
    cofferdam_write(domain: Handle, to: CPtr, from: Nullable<u8>, size: usize) = data::write;
    cofferdam_copy_out(domain: Handle, from: CPtr, size: usize, copy: Allocated) = data::copy_out;
    cofferdam_copy_out_string(domain: Handle, from: CPtr, copy: Allocated) = data::copy_out_string;
    cofferdam_ptr_from_address(domain: Handle, address: u64, ptr: Required<CPtr>) = data::from_address;
    cofferdam_ptr_to_address(domain: Handle, ptr: CPtr, address: Required<u64>) = data::to_address;
    cofferdam_get_errno(domain: Handle, value: Required<c_int>) = data::get_errno;
    cofferdam_set_errno(domain: Handle, value: c_int) = data::set_errno;

    cofferdam_call(
        domain: Handle, function: Required<CFunction>, args: Nullable<CValue>, count: usize,
        result: Nullable<CValue>
    ) = call::call;
    cofferdam_function_at(code: CPtr, signature: Text, function: Required<CFunction>)
        = call::function_at;
    cofferdam_callback_new(
        domain: Handle, signature: Text, callback: Code, context: u64, function: Required<CFunction>
    ) = callback::new;
    cofferdam_callback_free(domain: Handle, function: Required<CFunction>) = callback::free;
    cofferdam_callback_error(message: Text) = callback::error;

    cofferdam_domain_checkpoint(domain: Handle, checkpoint: Nullable<Handle>) = checkpoint::take;
    cofferdam_domain_rollback(domain: Handle) = checkpoint::rollback;
    cofferdam_domain_set_up(domain: Handle, set_up: Code, context: u64, checkpoint: Nullable<Handle>)
        = checkpoint::set_up;
    cofferdam_domain_set_up_output(domain: Handle, output: Required<CPtr>) = checkpoint::set_up_output;
    cofferdam_checkpoint_spawn(checkpoint: Handle, flags: c_uint, domain: Made) = checkpoint::spawn;
    cofferdam_checkpoint_free(checkpoint: Handle) = Caller::free::<checkpoint::CCheckpoint>;

    cofferdam_region_new(size: usize, region: Made) = region::new;
    cofferdam_region_free(region: Handle) = region::free;
    cofferdam_region_ptr(region: Handle, ptr: Required<CPtr>) = region::ptr;
    cofferdam_region_span(region: Handle, span: Required<Span>) = region::span;
    cofferdam_domain_grant(domain: Handle, region: Handle, access: c_uint) = region::grant;

    cofferdam_pool_new(capacity: usize, make: Code, context: u64, pool: Made) = pool::new;
    cofferdam_pool_new_keeping_state(capacity: usize, make: Code, context: u64, pool: Made) = pool::new_keeping_state;
    cofferdam_pool_free(pool: Handle) = Caller::free::<cofferdam::Pool>;
    cofferdam_pool_lease(pool: Handle, domain: Made) = pool::lease;
    cofferdam_pool_try_lease(pool: Handle, domain: Made) = pool::try_lease;
    cofferdam_canceller_new(domain: Handle, canceller: Made) = canceller::new;
    cofferdam_canceller_free(canceller: Handle) = Caller::free::<cofferdam::Canceller>;
    cofferdam_cancel(canceller: Handle) = canceller::cancel;
    cofferdam_cancel_all(canceller: Handle) = canceller::cancel_all;
    cofferdam_cancel_withdraw(canceller: Handle) = canceller::withdraw;

    cofferdam_program_new(argv: Required<Text>, program: Made) = program::new;
    cofferdam_program_free(program: Handle) = Caller::free::<program::CProgram>;
    cofferdam_program_run(program: Handle, policy: Handle, exit_status: Required<c_int>) = program::run;
    cofferdam_program_signal(program: Handle, signal: c_int) = program::signal;
    cofferdam_program_refusals(program: Handle, text: Allocated) = program::refusals;

    cofferdam_vault_with(vault: Handle, writable: c_int, function: Code, context: u64) = vault::with;
    cofferdam_vault_make(name: Text, size: usize, technique: Nullable<u8>, flags: c_uint, vault: Made)
        = vault::make;
    cofferdam_vault_from_file(name: Text, path: Text, technique: Nullable<u8>, flags: c_uint, vault: Made)
        = vault::from_file;
    cofferdam_vault_adopt(
        name: Text, pages: Span, access: c_uint, technique: Nullable<u8>, flags: c_uint, vault: Made
    ) = vault::adopt;
    cofferdam_vault_open(vault: Handle, writable: c_int) = vault::open;
    cofferdam_vault_close(vault: Handle) = vault::close;
    cofferdam_vault_query(vault: Handle, state: Required<vault::State>) = vault::query;
    cofferdam_vault_set_pinned(vault: Handle, pinned: u8) = vault::set_pinned;
    cofferdam_vault_alloc(vault: Handle, size: usize, block: Allocated) = vault::alloc;
    cofferdam_vault_release(vault: Handle, block: Required<u8>) = vault::release;
    cofferdam_domain_with_vault(domain: Handle, vault: Handle, writable: c_int, user: Code, context: u64)
        = vault::grant;

    cofferdam_stack_new(name: Text, size: usize, technique: Nullable<u8>, flags: c_uint, stack: Made)
        = stack::new;
    cofferdam_stack_free(stack: Handle) = stack::free;
    cofferdam_stack_run(stack: Handle, body: Code, context: u64) = stack::run;
    cofferdam_stack_spawn(stack: Handle, body: Code, context: u64, thread: Made) = stack::spawn;
    cofferdam_thread_join(thread: Handle) = stack::join;

    cofferdam_seal_new(object: Required<u8>, seal: Made) = seal::new;
    cofferdam_seal_free(seal: Handle) = Caller::free::<seal::CSeal>;
    cofferdam_seal_pointer(seal: Handle, context: u64, sealed: Required<[u64; 3]>) = seal::pointer;
    cofferdam_sealed_open(sealed: Required<[u64; 3]>, context: u64, object: Allocated) = seal::open;

    cofferdam_reinstall_signal_handlers() = reinstall_signal_handlers;
}

// The rest return no status, and run wherever they are called.

#[unsafe(no_mangle)]
unsafe extern "C" fn cofferdam_vault_new(
    name: Text,
    size: usize,
    technique: Nullable<u8>,
) -> Handle {
    let mut vault = Handle::NULL;
    let made = Made::from_caller((&raw mut vault).expose_provenance() as u64);
    // SAFETY: the caller answers for the strings, and the handle is a local.
    unsafe { cofferdam_vault_make(name, size, technique, 0, made) };
    vault
}

#[unsafe(no_mangle)]
extern "C" fn cofferdam_vault_free(vault: Handle) {
    if vault != Handle::NULL {
        boundary(|| vault::free(vault));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cofferdam_shadow_enter(technique: Nullable<u8>, function: usize, from: usize) {
    let frame = (&raw const from).addr();
    stop_unless_guest(|| shadow_stack::enter(technique, function, from, frame));
}

#[unsafe(no_mangle)]
extern "C" fn cofferdam_shadow_leave(function: usize, to: usize) {
    stop_unless_guest(|| shadow_stack::leave(function, to));
}

/// A hook has nobody to report to. In a guest it does nothing: a policy checks returns there.
#[inline(always)]
fn stop_unless_guest(hook: impl FnOnce() -> Result) {
    if let Some(Err(failure)) = (!guest::is_guest()).then(hook) {
        let _ = writeln!(std::io::stderr(), "cofferdam: shadow stack: {}", failure.error);
        std::process::abort()
    }
}

#[unsafe(no_mangle)]
extern "C" fn cofferdam_status_name(status: Status) -> *const c_char {
    status.name().as_ptr()
}

fn error_text(part: Part, index: usize) -> Option<*const c_char> {
    catch_unwind(|| last_error::text(part, index)).ok()?
}

#[unsafe(no_mangle)]
extern "C" fn cofferdam_error() -> *const c_char {
    error_text(Part::Line, 0).unwrap_or(c"no error".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn cofferdam_error_report() -> *const c_char {
    error_text(Part::Report, 0).unwrap_or(c"no error".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn cofferdam_error_stderr() -> *const c_char {
    error_text(Part::Stderr, 0).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn cofferdam_error_frame(index: usize) -> *const c_char {
    error_text(Part::Frame, index).unwrap_or(ptr::null())
}

#[unsafe(no_mangle)]
extern "C" fn cofferdam_error_refusal(index: usize) -> *const c_char {
    error_text(Part::Refusal, index).unwrap_or(ptr::null())
}

#[unsafe(no_mangle)]
extern "C" fn cofferdam_error_details() -> Details {
    last_error::details()
}

#[unsafe(no_mangle)]
extern "C" fn cofferdam_is_guest() -> bool {
    guest::is_guest()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cofferdam_fail(message: Text) -> ! {
    // This copy of the library shares its memory with whoever calls it.
    let message = message.text_in_host().unwrap_or(b"no message");
    if guest::is_guest() {
        guest::fail(String::from_utf8_lossy(message));
    }
    let _ =
        writeln!(std::io::stderr(), "cofferdam_fail outside a domain: {}", message.escape_ascii());
    std::process::abort()
}
