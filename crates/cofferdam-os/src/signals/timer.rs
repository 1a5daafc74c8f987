//! A POSIX timer that interrupts this thread, with no watchdog thread.

use std::time::Duration;
use std::{io, mem, ptr};

use super::{INTERRUPT, INTERRUPT_TAG, Interrupter};

/// Interrupts the thread that started it at each tick, until it is dropped.
#[derive(Debug)]
pub struct Ticker {
    id: usize,
    _interrupter: Interrupter,
}

impl Ticker {
    pub fn start(period: Duration) -> io::Result<Self> {
        let _interrupter = Interrupter::new()?;
        let period =
            libc::timespec { tv_sec: period.as_secs() as _, tv_nsec: period.subsec_nanos().into() };
        let check = |result| if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
        // SAFETY: zeros are a valid `sigevent`, and all the pointers are to locals.
        unsafe {
            let (mut event, mut id): (libc::sigevent, _) = (mem::zeroed(), ptr::null_mut());
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, INTERRUPT);
            event.sigev_notify_thread_id = crate::thread::id();
            event.sigev_value.sival_ptr = ptr::without_provenance_mut(INTERRUPT_TAG);
            check(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut id))?;
            let ticker = Self { id: id.expose_provenance(), _interrupter };
            let times = libc::itimerspec { it_interval: period, it_value: period };
            check(libc::timer_settime(id, 0, &times, ptr::null_mut())).and(Ok(ticker))
        }
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        // SAFETY: `start` created the timer, and nothing else deletes it.
        unsafe { libc::timer_delete(ptr::with_exposed_provenance_mut(self.id)) };
    }
}
