//! Hosts whose allocator, and much else of the C library, has been replaced.

use std::process::Command;

use cofferdam::{Access, Engine, ErrorKind, Region};
use testkit::child::{self, PASSED};
use testkit::tenant::Tenant;

/// Where the C compiler finds a library.
fn find(library: &str, package: &str) -> String {
    let mut compiler = Command::new("cc");
    let output =
        compiler.arg(format!("-print-file-name={library}")).env_remove("LD_PRELOAD").output();
    let path = String::from_utf8(output.unwrap().stdout).unwrap().trim().to_owned();
    assert!(path.starts_with('/'), "{library} is missing: install {package}");
    path
}

fn exercise_with(name: &str) {
    assert!(child::mappings().contains(name), "{name} is not loaded");
    let tenant = Tenant::load();
    if name == "libasan" && testkit::engine() == Engine::Keys {
        // Its shadow memory lies where Regions would.
        let (mut domain, region) = (tenant.spawn(), Region::new(8).unwrap());
        assert_eq!(domain.grant(&region, Access::Read).unwrap_err().kind(), ErrorKind::Unsupported);
        tenant.assert_contains_faults(&mut domain);
        return child::passes_in_fork(|| tenant.assert_meets_deadlines(&mut domain));
    }
    tenant.exercise();
    child::passes_in_fork(|| tenant.exercise());
}

#[test]
fn the_host_can_use_jemalloc() {
    let path = find("libjemalloc.so.2", "libjemalloc2");
    child::run(&[("LD_PRELOAD", &path)], || exercise_with("libjemalloc")).assert_exit(PASSED);
}

#[test]
fn the_host_can_use_address_sanitizer() {
    let path = find("libasan.so", "gcc's libasan");
    let ended = child::run(&[("LD_PRELOAD", &path)], || exercise_with("libasan"));
    ended.assert_exit(PASSED);
    assert!(!ended.output.contains("AddressSanitizer"), "{}", ended.output);
}

#[test]
fn address_sanitizer_still_reports_the_hosts_crash() {
    let path = find("libasan.so", "gcc's libasan");
    let ended = child::run(&[("LD_PRELOAD", &path), ("ASAN_OPTIONS", "symbolize=0")], || {
        let tenant = Tenant::load();
        tenant.assert_contains_faults(&mut tenant.spawn());
        crate::crashes::crash();
    });
    let report = "AddressSanitizer: SEGV on unknown address 0x000000000018";
    assert!(ended.output.contains(report), "{}\n{}", ended.status, ended.output);
}
