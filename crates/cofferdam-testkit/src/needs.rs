//! Every reason for which a test may be skipped.
//!
//! Each function ends the running test as skipped unless the machine has what it names. They ask
//! the CPU and the kernel, never Cofferdam. `scripts/skips` checks each reason again, and fails
//! for one that it does not know. A missing package is no reason: let the test fail.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use cofferdam::Engine;
use rustix::fs::{CWD, FileType, Mode, OFlags, XattrFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;

use crate::harness::skip;
use crate::observe::Process;

fn require(need: &str, is_met: bool) {
    if !is_met {
        skip(need);
    }
}

pub fn has_keys() -> bool {
    #[cfg(target_arch = "x86_64")]
    const OSPKE: u32 = 1 << 4;
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid_count(7, 0).ecx & OSPKE != 0;
    #[cfg(not(target_arch = "x86_64"))]
    false
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn is_emulated() -> bool {
    std::env::var_os("COFFERDAM_TEST_EMULATED").is_some()
}

/// The engine under test is one of these.
pub fn engine(engines: &[Engine]) {
    let names: Vec<_> = engines.iter().map(|engine| engine.name()).collect();
    require(&format!("the {} engine", names.join(" or ")), engines.contains(&crate::engine()));
}

pub fn keys() {
    require("protection keys", has_keys());
}

pub fn two_cpus() {
    real_machine();
    require("two CPUs", std::thread::available_parallelism().unwrap().get() > 1);
}

pub fn real_machine() {
    require("a machine that is not emulated", !is_emulated());
}

pub fn linux(major: u32, minor: u32) {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let numbers = release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok());
    require(&format!("Linux {major}.{minor}"), numbers.ge([major, minor]));
}

pub fn root() {
    require("root", is_root());
}

/// Root, with a capability that a container may have withheld.
pub fn capability(wanted: CapabilitySet) {
    root();
    let (name, _) = wanted.iter_names().next().unwrap();
    let held = rustix::thread::capabilities(None).unwrap().effective;
    require(&format!("CAP_{name}"), held.contains(wanted));
}

/// Leave to read the kernel's flags for a page.
pub fn page_flags() {
    capability(CapabilitySet::SYS_ADMIN);
    let own_page = std::ptr::from_ref(&std::hint::black_box(0)).addr() as u64;
    require("/proc/kpageflags", Process::this().page_flags(own_page).is_some());
}

pub fn mount_namespaces() {
    let mount = ["--map-root-user", "--mount", "mount", "-t", "tmpfs", "none", "/proc"];
    let output = Command::new("unshare").args(mount).output().unwrap();
    require("mount namespaces", output.status.success());
}

pub fn swap() {
    require("swap", fs::read_to_string("/proc/swaps").is_ok_and(|it| it.lines().count() > 1));
}

pub fn core_dumps() {
    let pattern = fs::read_to_string("/proc/sys/kernel/core_pattern").unwrap();
    let is_met = !pattern.contains(['|', '/', '@']) && getrlimit(Resource::Core).maximum.is_none();
    require("core dumps in the working directory", is_met);
}

/// A `vm.max_map_count` that a test can reach in reasonable time and memory. Returns it.
pub fn mapping_limit(most: usize) -> usize {
    let limit = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap().trim().parse().unwrap();
    require(&format!("vm.max_map_count of at most {most}"), limit <= most);
    limit
}

/// Device nodes that can be made, and opened, in the temporary directory.
pub fn device_nodes() {
    root();
    let directory = tempfile::tempdir().unwrap();
    let (node, null) = (directory.path().join("null"), rustix::fs::makedev(1, 3));
    let made = rustix::fs::mknodat(CWD, &node, FileType::CharacterDevice, Mode::RUSR, null);
    require("device nodes", made.is_ok() && fs::File::open(&node).is_ok());
}

/// An extended attribute, such as an ACL, in the temporary directory's file system.
pub fn attribute(name: &str) {
    let directory = tempfile::tempdir().unwrap();
    let set = rustix::fs::setxattr(directory.path(), name, &[], XattrFlags::empty());
    require(&format!("a file system with {name}"), set != Err(Errno::NOTSUP));
}

pub fn unnamed_files() {
    let opened = rustix::fs::open(std::env::temp_dir(), OFlags::TMPFILE | OFlags::RDWR, Mode::RUSR);
    require("a file system with O_TMPFILE", opened.err() != Some(Errno::NOTSUP));
}

/// A folder of the public test data, which is kept outside the repository. Returns its path.
pub fn data(folder: &str) -> PathBuf {
    crate::input::shared(folder).unwrap_or_else(|| skip(&format!("the data folder {folder}")))
}
