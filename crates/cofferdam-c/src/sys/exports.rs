//! The functions that `cofferdam.h` declares, in its order.

use std::ffi::{c_char, c_int, c_uint};
use std::io::Write;
use std::panic::catch_unwind;
use std::ptr;

use cofferdam::embed::Key;
use cofferdam::{Policy, guest};

use super::activation::Activation;
use super::host_call::{Request, service};
use super::vault::Pages;
use super::{
    Address, Arguments, Argv, Body, BytesUser, Callback, DomainUser, Function, In, Maker, Out,
    Parameter, ResultOut, Slice, SliceMut, Text, boundary,
};
use crate::api::*;
use crate::caller::Caller;
use crate::last_error::{self, Details, Part};
use crate::status::{Result, Status};
use crate::table::Handle;
use crate::value::{CFunction, CPtr, Span};

/// Defines functions that run their body in the host, whether the host or a guest calls them.
///
/// `data: Slice<u8> [size: usize]` is two parameters in C, and one for the body. `= body [extra]`
/// passes the body one more argument.
macro_rules! served {
    ($(
        $name:ident($($parameter:ident: $type:ty $([$second:ident: $second_type:ty])?),*)
            = $body:path $([$extra:expr])?;
    )*) => {
        $(
            #[unsafe(no_mangle)]
            #[allow(unused_parens, reason = "they are `()` if there is no second parameter")]
            unsafe extern "C" fn $name($(
                $parameter: <$type as Parameter<($($second_type)?)>>::Raw $(, $second: $second_type)?
            ),*) -> Status {
                if guest::is_guest() {
                    #[allow(unused_mut, reason = "there may be no parameters")]
                    let mut request = Request::new();
                    $(request.put($parameter); $(request.put($second);)?)*
                    // SAFETY: the function's caller answers for the pointers in the request.
                    return unsafe { request.send(const { service(stringify!($name)) }) };
                }
                boundary(|| {
                    // SAFETY: the function's caller makes the header's promises.
                    $(let $parameter = unsafe {
                        <$type>::check(Caller::Host, &$parameter, ($($second)?), stringify!($parameter))
                    }?;)*
                    $body(Caller::Host, $($parameter,)* $($extra)?)
                })
            }
        )*

        /// Runs the function that a guest has called.
        #[allow(non_upper_case_globals, reason = "each service has its function's name")]
        #[allow(unused_parens, reason = "they are `()` if there is no second parameter")]
        pub fn serve(guest: &Activation, asked: u64, request: &mut Request) -> Result {
            $(const $name: u64 = service(stringify!($name));)*
            let body: fn(&Activation, &mut Request) -> Result = match asked {
                $($name => |guest, _request| {
                    let caller = Caller::Guest(guest);
                    $(let $parameter = _request.take(); $(let $second: $second_type = _request.take();)?)*
                    // SAFETY: only the host has anything to promise.
                    $(let $parameter = unsafe {
                        <$type>::check(caller, &$parameter, ($($second)?), stringify!($parameter))
                    }?;)*
                    $body(caller, $($parameter,)* $($extra)?)
                },)*
                _ => return Err(Status::UNSUPPORTED.because("the host's libcofferdam has no such function")),
            };
            body(guest, request)
        }
    };
}

type Made<'a> = Out<'a, Handle>;
/// `void **`, for the address of a block.
type Allocated<'a> = Out<'a, u64>;

served! {
    cofferdam_isolate(function: Address, data: SliceMut<u8> [size: usize], result: Option<Out<c_int>>)
        = isolate::isolate;

    cofferdam_failure_keep(failure: Made) = failure::keep;
    cofferdam_failure_recall(failure: Handle) = failure::recall;
    cofferdam_failure_free(failure: Handle) = Caller::free::<crate::status::Failure>;

    cofferdam_policy_new(policy: Made) = policy::new;
    cofferdam_policy_free(policy: Handle) = Caller::free::<policy::CPolicy>;
    cofferdam_policy_load(policy: Handle, path: Text) = policy::load;
    cofferdam_policy_parse(toml: Text, policy: Made) = policy::parse;
    cofferdam_policy_engine(policy: Handle, name: Text) = policy::text[Key::Engine];
    cofferdam_policy_read(policy: Handle, path: Text) = policy::text[Key::Read];
    cofferdam_policy_write(policy: Handle, path: Text) = policy::text[Key::Write];
    cofferdam_policy_hide(policy: Handle, path: Text) = policy::text[Key::Hide];
    cofferdam_policy_preset(policy: Handle, name: Text) = policy::text[Key::Presets];
    cofferdam_policy_discard_output(policy: Handle) = policy::flag[Key::DiscardOutput];
    cofferdam_policy_env(policy: Handle, name: Text, value: Text) = policy::env;
    cofferdam_policy_scratch_directory(policy: Handle) = policy::flag[Key::ScratchDirectory];
    cofferdam_policy_descriptor(policy: Handle, number: c_int, fd: c_int) = policy::descriptor;
    cofferdam_policy_dangerously_allow_all_files_and_network(policy: Handle)
        = policy::flag[Key::AllowAll];
    cofferdam_policy_private(policy: Handle) = policy::flag[Key::Private];
    cofferdam_policy_allow_swap(policy: Handle) = policy::flag[Key::AllowSwap];
    cofferdam_policy_check_return_addresses(policy: Handle)
        = policy::flag[Key::CheckReturnAddresses];
    cofferdam_policy_execute_only_code(policy: Handle) = policy::flag[Key::ExecuteOnlyCode];
    cofferdam_policy_strict_inspection(policy: Handle) = policy::flag[Key::StrictInspection];
    cofferdam_policy_dangerously_allow_reading_host_memory(policy: Handle)
        = policy::flag[Key::ReadHostMemory];
    cofferdam_policy_timeout(policy: Handle, seconds: f64) = policy::timeout;
    cofferdam_policy_memory(policy: Handle, bytes: u64) = policy::limit[Policy::memory];
    cofferdam_policy_stack(policy: Handle, bytes: u64) = policy::limit[Policy::stack];
    cofferdam_policy_max_mappings(policy: Handle, count: usize)
        = policy::limit[Policy::max_mappings];
    cofferdam_policy_max_descriptors(policy: Handle, count: usize)
        = policy::limit[Policy::max_descriptors];
    cofferdam_policy_max_threads(policy: Handle, count: usize) = policy::limit[Policy::max_threads];
    cofferdam_policy_max_processes(policy: Handle, count: usize) = policy::limit[Policy::max_processes];
    cofferdam_policy_cpus(policy: Handle, count: usize) = policy::limit[Policy::cpus];
    cofferdam_policy_fault_budget(policy: Handle, faults: usize, seconds: f64, then: c_uint)
        = policy::fault_budget;
    cofferdam_policy_core_directory(policy: Handle, path: Text) = policy::core_directory;
    cofferdam_isolate_set_policy(policy: Handle) = isolate::set_policy;
    cofferdam_isolate_prepare(function: Address) = isolate::prepare;
    cofferdam_isolate_refusals(text: Allocated) = isolate::refusals;
    cofferdam_isolate_metrics(metrics: Out<metrics::Metrics>) = isolate::metrics;

    cofferdam_image_open(library: Text, policy: Handle, image: Made) = image::open;
    cofferdam_image_containing(function: Address, policy: Handle, image: Made) = image::containing;
    cofferdam_image_free(image: Handle) = Caller::free::<image::CImage>;
    cofferdam_image_function(image: Handle, name: Text, signature: Text, function: Out<CFunction>)
        = image::function;
    cofferdam_image_own_function(image: Handle, code: Address, signature: Text, function: Out<CFunction>)
        = image::own_function;
    cofferdam_image_variable(image: Handle, name: Text, ptr: Out<CPtr>) = image::variable;
    cofferdam_image_prepare(image: Handle) = image::prepare;
    cofferdam_image_counters(image: Handle, counters: Out<[u64; 6]>) = image::counters;
    cofferdam_image_metrics(image: Handle, metrics: Out<metrics::Metrics>) = image::metrics;

    cofferdam_domain_new(image: Handle, flags: c_uint, domain: Made) = domain::new;
    cofferdam_domain_free(domain: Handle) = domain::free;
    cofferdam_domain_free_keeping(domain: Handle, kept: SliceMut<data::Kept> [count: usize])
        = data::free_keeping;
    cofferdam_domain_set_flags(domain: Handle, flags: c_uint) = domain::set_flags;
    cofferdam_domain_set_timeout(domain: Handle, seconds: f64) = domain::set_timeout;
    cofferdam_domain_timeout(domain: Handle, seconds: Out<f64>) = domain::timeout;
    cofferdam_domain_set_memory_limit(domain: Handle, bytes: u64) = domain::set_memory_limit;
    cofferdam_domain_set_pinned(domain: Handle, pinned: u8) = domain::set_pinned;
    cofferdam_domain_engine(domain: Handle, name: Allocated) = domain::engine;
    cofferdam_domain_give_image(domain: Handle, image: Handle) = domain::give_image;
    cofferdam_domain_refusals(domain: Handle, text: Allocated) = domain::refusals;
    cofferdam_domain_function(domain: Handle, name: Text, signature: Text, function: Out<CFunction>)
        = domain::function;
    cofferdam_domain_variable(domain: Handle, name: Text, ptr: Out<CPtr>) = domain::variable;

    cofferdam_alloc(domain: Handle, size: usize, ptr: Out<CPtr>) = data::alloc;
    cofferdam_copy_in(domain: Handle, data: Slice<u8> [size: usize], ptr: Out<CPtr>)
        = data::copy_in;
    cofferdam_copy_in_string(domain: Handle, text: Text, ptr: Out<CPtr>) = data::copy_in_string;
    cofferdam_free(domain: Handle, ptr: CPtr) = data::free;
    cofferdam_read(domain: Handle, from: CPtr, to: SliceMut<u8> [size: usize]) = data::read;
    cofferdam_write(domain: Handle, to: CPtr, from: Slice<u8> [size: usize]) = data::write;
    cofferdam_copy_out(domain: Handle, from: CPtr, size: usize, copy: Allocated) = data::copy_out;
    cofferdam_copy_out_string(domain: Handle, from: CPtr, copy: Allocated) = data::copy_out_string;
    cofferdam_ptr_from_address(domain: Handle, address: u64, ptr: Out<CPtr>) = data::from_address;
    cofferdam_ptr_to_address(domain: Handle, ptr: CPtr, address: Out<u64>) = data::to_address;
    cofferdam_get_errno(domain: Handle, value: Out<c_int>) = data::get_errno;
    cofferdam_set_errno(domain: Handle, value: c_int) = data::set_errno;

    cofferdam_call(
        domain: Handle, function: In<CFunction>, args: Arguments [count: usize],
        result: Option<ResultOut>
    ) = call::call;
    cofferdam_function_at(code: CPtr, signature: Text, function: Out<CFunction>)
        = call::function_at;
    cofferdam_callback_new(
        domain: Handle, signature: Text, callback: Function<Callback> [context: u64], function: Out<CFunction>
    ) = callback::new;
    cofferdam_callback_free(domain: Handle, function: In<CFunction>) = callback::free;
    cofferdam_callback_error(message: Text) = callback::error;

    cofferdam_domain_checkpoint(domain: Handle, checkpoint: Option<Out<Handle>>) = checkpoint::take;
    cofferdam_domain_commit(domain: Handle) = checkpoint::commit;
    cofferdam_domain_rollback(domain: Handle) = checkpoint::rollback;
    cofferdam_domain_set_up(domain: Handle, set_up: Function<DomainUser> [context: u64], checkpoint: Option<Out<Handle>>)
        = checkpoint::set_up;
    cofferdam_domain_set_up_output(domain: Handle, output: Out<CPtr>) = checkpoint::set_up_output;
    cofferdam_checkpoint_spawn(checkpoint: Handle, flags: c_uint, domain: Made) = checkpoint::spawn;
    cofferdam_checkpoint_free(checkpoint: Handle) = Caller::free::<checkpoint::CCheckpoint>;

    cofferdam_region_new(size: usize, region: Made) = region::new;
    cofferdam_region_free(region: Handle) = region::free;
    cofferdam_region_ptr(region: Handle, ptr: Out<CPtr>) = region::ptr;
    cofferdam_region_span(region: Handle, span: Out<Span>) = region::span;
    cofferdam_region_alloc(region: Handle, size: usize, block: Allocated) = region::alloc;
    cofferdam_region_release(region: Handle, block: Option<Address>) = region::release;
    cofferdam_region_release_all(region: Handle) = region::release_all;
    cofferdam_region_block(region: Handle, address: u64, block: Out<Span>) = region::block;
    cofferdam_domain_grant(domain: Handle, region: Handle, access: c_uint) = region::grant;

    cofferdam_pool_new(capacity: usize, make: Function<Maker> [context: u64], pool: Made) = pool::new;
    cofferdam_pool_new_keeping_state(capacity: usize, make: Function<Maker> [context: u64], pool: Made) = pool::new_keeping_state;
    cofferdam_pool_free(pool: Handle) = Caller::free::<cofferdam::Pool>;
    cofferdam_pool_lease(pool: Handle, domain: Made) = pool::lease;
    cofferdam_pool_try_lease(pool: Handle, domain: Made) = pool::try_lease;
    cofferdam_canceller_new(domain: Handle, canceller: Made) = canceller::new;
    cofferdam_canceller_free(canceller: Handle) = Caller::free::<cofferdam::Canceller>;
    cofferdam_cancel(canceller: Handle) = canceller::cancel;
    cofferdam_cancel_all(canceller: Handle) = canceller::cancel_all;
    cofferdam_cancel_withdraw(canceller: Handle) = canceller::withdraw;

    cofferdam_program_new(argv: Argv, program: Made) = program::new;
    cofferdam_program_free(program: Handle) = Caller::free::<program::CProgram>;
    cofferdam_program_run(program: Handle, policy: Handle, exit_status: Out<c_int>) = program::run;
    cofferdam_program_signal(program: Handle, signal: c_int) = program::signal;
    cofferdam_program_refusals(program: Handle, text: Allocated) = program::refusals;

    cofferdam_vault_with(vault: Handle, writable: c_int, function: Function<BytesUser> [context: u64]) = vault::with;
    cofferdam_vault_make(name: Text, size: usize, technique: Option<Text>, flags: c_uint, vault: Made)
        = vault::make;
    cofferdam_vault_from_file(name: Text, path: Text, technique: Option<Text>, flags: c_uint, vault: Made)
        = vault::from_file;
    cofferdam_vault_adopt(
        name: Text, pages: Pages, access: c_uint, technique: Option<Text>, flags: c_uint, vault: Made
    ) = vault::adopt;
    cofferdam_vault_open(vault: Handle, writable: c_int) = vault::open;
    cofferdam_vault_close(vault: Handle) = vault::close;
    cofferdam_vault_query(vault: Handle, state: Out<vault::State>) = vault::query;
    cofferdam_vault_set_pinned(vault: Handle, pinned: u8) = vault::set_pinned;
    cofferdam_vault_alloc(vault: Handle, size: usize, block: Allocated) = vault::alloc;
    cofferdam_vault_release(vault: Handle, block: Address) = vault::release;
    cofferdam_domain_with_vault(domain: Handle, vault: Handle, writable: c_int, user: Function<DomainUser> [context: u64])
        = vault::grant;

    cofferdam_stack_new(name: Text, size: usize, technique: Option<Text>, flags: c_uint, stack: Made)
        = stack::new;
    cofferdam_stack_free(stack: Handle) = stack::free;
    cofferdam_stack_run(stack: Handle, body: Function<Body> [context: u64]) = stack::run;
    cofferdam_stack_spawn(stack: Handle, body: Function<Body> [context: u64], thread: Made) = stack::spawn;
    cofferdam_thread_join(thread: Handle) = stack::join;

    cofferdam_seal_new(object: Address, seal: Made) = seal::new;
    cofferdam_seal_free(seal: Handle) = Caller::free::<seal::CSeal>;
    cofferdam_seal_pointer(seal: Handle, context: u64, sealed: Out<[u64; 3]>) = seal::pointer;
    cofferdam_sealed_open(sealed: In<[u64; 3]>, context: u64, object: Allocated) = seal::open;

    cofferdam_reinstall_signal_handlers() = reinstall_signal_handlers;
}

// The rest return no status, and run wherever they are called.

#[unsafe(no_mangle)]
unsafe extern "C" fn cofferdam_vault_new(name: u64, size: usize, technique: u64) -> Handle {
    let mut vault = Handle::NULL;
    let made = (&raw mut vault).expose_provenance() as u64;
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
unsafe extern "C" fn cofferdam_shadow_enter(technique: u64, function: usize, from: usize) {
    let frame = (&raw const from).addr();
    run_hook(|| {
        // SAFETY: the function's caller answers for the string.
        let technique = unsafe { Option::<Text>::check(Caller::Host, &technique, (), "technique") };
        shadow_stack::enter(technique?, function, from, frame)
    });
}

#[unsafe(no_mangle)]
extern "C" fn cofferdam_shadow_leave(function: usize, to: usize) {
    run_hook(|| shadow_stack::leave(function, to));
}

/// Aborts if `hook` fails, since it has nobody to report to. A guest skips it: a policy checks
/// returns there.
#[inline(always)]
fn run_hook(hook: impl FnOnce() -> Result) {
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
extern "C" fn cofferdam_error_fingerprint() -> *const c_char {
    error_text(Part::Fingerprint, 0).unwrap_or(c"".as_ptr())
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
unsafe extern "C" fn cofferdam_fail(message: u64) -> ! {
    // SAFETY: the function's caller answers for the string. Even in a guest, that caller shares its
    // memory with this copy of the library.
    let message = unsafe { Text::check(Caller::Host, &message, (), "message") };
    let message = message.and_then(|message| message.get()).unwrap_or(c"no message".into());
    let message = message.to_bytes();
    if guest::is_guest() {
        guest::fail(String::from_utf8_lossy(message));
    }
    let _ =
        writeln!(std::io::stderr(), "cofferdam_fail outside a domain: {}", message.escape_ascii());
    std::process::abort()
}
