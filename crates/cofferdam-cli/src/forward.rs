//! Passes the signals that are sent to the command on to the program.

use std::io;

use cofferdam::Signaller;
use signal_hook::consts::{
    SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH,
};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

/// The code of a signal that a terminal sends to its whole foreground.
const SI_KERNEL: i32 = 0x80;

/// The signals to pass on. Those that stop a job are left out, since they must stop the whole
/// process.
const FORWARDED: [i32; 9] =
    [SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH];

pub fn signals_to(program: Signaller) -> io::Result<()> {
    let ignored = ignored_signals().unwrap_or(0);
    let wanted = FORWARDED.into_iter().filter(|signal| ignored & 1 << (signal - 1) == 0);
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(wanted)?;
    let forward = move || {
        for info in signals.forever() {
            match info.si_code == SI_KERNEL && info.si_signo != SIGALRM {
                true => program.send_to_foreground(info.si_signo),
                false => program.send(info.si_signo),
            }
        }
    };
    std::thread::Builder::new().name("signals".into()).spawn(forward).map(drop)
}

/// The signals that `nohup`, or a shell's `&`, has set to be ignored, as a mask.
fn ignored_signals() -> Option<u64> {
    let status = std::fs::read("/proc/self/status").ok()?;
    let status = String::from_utf8_lossy(&status);
    let digits = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    u64::from_str_radix(digits.trim(), 16).ok()
}
