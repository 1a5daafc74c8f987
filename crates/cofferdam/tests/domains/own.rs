//! Images of the host's own files, and host calls.

use std::ffi::{CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cofferdam::embed::DomainExt;
use cofferdam::{ErrorKind, Image, OverBudget, Ptr, embed, guest};
use testkit::{guest_library, policy};

use crate::support::Unary;

static TOTAL: AtomicI64 = AtomicI64::new(100);

extern "C" fn add(amount: i64) -> i64 {
    match amount {
        -1 => std::process::abort(),
        -2 => guest::fail("no\nway"),
        _ => TOTAL.fetch_add(amount, Relaxed) + amount + i64::from(!guest::is_guest()) * 1000,
    }
}

#[allow(unsafe_code)]
extern "C" fn ask(service: i64) -> i64 {
    // SAFETY: no service in these tests writes.
    unsafe { embed::host_call(service as u64, [1, 2, 3, 4, 5]) as i64 }
}

#[test]
fn the_executable_has_fresh_globals_and_outlasts_a_reload() {
    assert_eq!(add(5), 1105);
    let policy = policy().fault_budget(1, Duration::from_secs(3600), OverBudget::Reload);
    let address = add as *const () as usize;
    let image = Image::containing(address, &policy).unwrap();
    let add = image.own_function::<Unary>(address).unwrap();
    let mut domain = image.spawn().unwrap();
    assert_eq!([1, 2].map(|amount| domain.call(&add, (amount,)).unwrap()), [101, 103]);

    let failure = domain.call(&add, (-2,)).unwrap_err();
    assert_eq!((failure.kind(), failure.message()), (ErrorKind::Failed, Some("no\nway")));
    assert_eq!(failure.to_string(), r"the guest failed: no\nway");
    assert_eq!(image.counters().reloads, 0);
    assert_eq!(domain.call(&add, (-1,)).unwrap_err().kind(), ErrorKind::Abort);
    assert_eq!((image.counters().reloads, domain.call(&add, (1,)).unwrap()), (1, 101));

    let atoi = libc::atoi as *const () as usize;
    assert!(image.holds(address) && !image.holds(atoi));
    for address in [address, atoi] {
        let function = domain.own_function::<fn()>(address).unwrap();
        assert_eq!(domain.host_address(function.address()), Some(address));
    }
    let atoi = image.own_function::<fn(Ptr<u8>) -> c_int>(atoi).unwrap();
    let text = domain.copy_in_c_string("42").unwrap();
    assert_eq!(domain.call(&atoi, (text,)).unwrap(), 42);

    let data = image.own_function::<fn()>((&raw const TOTAL).addr());
    assert_eq!(data.unwrap_err().kind(), ErrorKind::MissingSymbol);
    assert_eq!(Image::containing(8, &policy).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn host_calls_are_refused_until_the_host_sets_a_handler() {
    let address = ask as *const () as usize;
    assert_eq!(ask(0x100) as u64, embed::REFUSED);
    let image = Image::containing(address, &policy()).unwrap();
    let (ask, mut domain) = (image.own_function::<Unary>(address).unwrap(), image.spawn().unwrap());
    assert_eq!(domain.call(&ask, (0x100,)).unwrap() as u64, embed::REFUSED);

    domain.on_host_call(|_, service, args| match service {
        0x100 => Ok(args.iter().sum()),
        _ => Err("no such service".into()),
    });
    assert_eq!(domain.call(&ask, (0x101,)).unwrap_err().kind(), ErrorKind::Callback);
    assert_eq!(domain.call(&ask, (0x100,)).unwrap(), 15);
    assert_eq!(domain.call(&ask, (0,)).unwrap_err().message(), Some("its message cannot be read"));
}

#[allow(unsafe_code)]
fn load_in_host(library: &Path, function: &str) -> usize {
    let [library, function] =
        [library.as_os_str().as_bytes(), function.as_bytes()].map(|it| CString::new(it).unwrap());
    // SAFETY: the library has no constructor, and is never unloaded.
    unsafe { libc::dlsym(libc::dlopen(library.as_ptr(), libc::RTLD_LAZY), function.as_ptr()) }
        .addr()
}

#[test]
fn a_shared_object_names_the_symbol_that_it_lacks() {
    let address = load_in_host(&guest_library("domains/plugin.c", &[]), "handle");
    let image = Image::containing(address, &policy()).unwrap();
    let (handle, mut domain) =
        (image.own_function::<Unary>(address).unwrap(), image.spawn().unwrap());
    for (request, name) in [(1, "`server_log` is the host"), (2, "`server_stop` is the host")] {
        let error = domain.call(&handle, (request,)).unwrap_err().to_string();
        assert!(error.starts_with(name), "{error}");
    }
    assert_eq!(domain.call(&handle, (21,)).unwrap(), 42);
}

#[test]
fn a_shared_object_is_never_confused_with_its_replacement() {
    let directory = tempfile::tempdir().unwrap();
    for (name, id) in [("with.so", "-Wl,--build-id"), ("without.so", "-Wl,--build-id=none")] {
        let path = directory.path().join(name);
        let install = |factor| {
            let _ = std::fs::remove_file(&path);
            std::fs::copy(guest_library("domains/plugin.c", &[id, factor]), &path).unwrap();
        };
        install("-DFACTOR=3");
        let address = load_in_host(&path, "handle");
        let early = Image::containing(address, &policy()).unwrap();
        install("-DFACTOR=4");
        let late = Image::containing(address, &policy()).unwrap();
        let handle = late.own_function::<Unary>(address).unwrap();
        assert_eq!(late.spawn().unwrap().call(&handle, (10,)).unwrap(), 30);

        drop((early, late));
        let error = Image::containing(address, &policy()).unwrap_err().to_string();
        assert!(error.contains("no longer the file that this process loaded"), "{error}");
    }
}

#[test]
fn a_file_that_was_built_with_a_sanitizer_is_refused() {
    let address = load_in_host(&guest_library("domains/plugin.c", &["-DSANITIZED"]), "handle");
    let error = Image::containing(address, &policy()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("built with AddressSanitizer"), "{error}");
}
