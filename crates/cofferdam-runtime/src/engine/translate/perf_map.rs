//! Names for translated code, in the file where `perf` looks for them.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use cofferdam_os::fork::LazyLock;
use rustix::process::{geteuid, getuid};

use crate::report::Module;
use crate::report::symbolize;

/// A set-user-id program ignores the variable, since its caller chooses the environment.
static IS_WANTED: LazyLock<bool> = LazyLock::new(|| {
    std::env::var_os("COFFERDAM_PERF_MAP").is_some_and(|value| value == "1")
        && getuid() == geteuid()
});

pub(super) fn is_wanted() -> bool {
    *IS_WANTED
}

/// Records that the host addresses in `code` are the translation of `address`.
pub(super) fn add(code: Range<usize>, address: u32, module: Option<&Module>) {
    let name = symbolize(address.into(), address.into(), module);
    let line = format!("{:x} {:x} {name}\n", code.start, code.len());
    if let Err(error) = open().and_then(|mut file| file.write_all(line.as_bytes())) {
        tracing::warn!(%error, "cannot write the map for perf");
    }
}

/// Opens the map for each line, since a fork changes its name. Anybody can plant a file in `/tmp`,
/// so the file must be this user's.
fn open() -> std::io::Result<File> {
    let file = (File::options().append(true).create(true).mode(0o600))
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(format!("/tmp/perf-{}.map", std::process::id()))?;
    let status = file.metadata()?;
    let is_ours = status.is_file() && status.uid() == geteuid().as_raw() && status.nlink() == 1;
    is_ours.then_some(file).ok_or_else(|| std::io::ErrorKind::AlreadyExists.into())
}
