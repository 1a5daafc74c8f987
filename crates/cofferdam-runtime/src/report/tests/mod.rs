mod backtraces;
mod text;

use cofferdam_os::error::ErrorKind;

use super::Crash;

/// A crash about which nothing is known.
fn bare(kind: ErrorKind) -> Crash {
    Crash {
        kind,
        address: None,
        signal: None,
        exit_status: None,
        detail: None,
        registers: Default::default(),
        ip: 0x1000,
        stack: Vec::new(),
        modules: [].into(),
        stderr: Vec::new(),
        refusals: Vec::new(),
        missing_grants: 0,
        children: Vec::new(),
    }
}
