//! Interrupting a running guest, at no system call per call.
//!
//! A domain with a deadline publishes the time and the thread that it runs on. One watchdog
//! thread sleeps until the earliest such time, then interrupts that thread until it has noticed.
//! In a process that may not start the watchdog, each call has a timer of the kernel's instead.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use cofferdam_os::fork::{self, Mutex};
use cofferdam_os::signals::Interrupter;
use cofferdam_os::signals::timer::Ticker;
use cofferdam_os::thread;
use rustix::thread::futex;
use rustix::time::{ClockId, Timespec, clock_gettime};

use crate::{Error, Result};

/// Nanoseconds on the monotonic clock.
pub type Time = u64;

pub const NEVER: Time = Time::MAX;

/// An interrupt is lost if it lands just before the guest runs or the monitor sleeps.
const RETRY: Time = 1_000_000;

/// An interrupt has long been delivered by this time after it was sent.
const SETTLED: Time = 20_000_000;

/// The time between tries to start the watchdog.
const RESTART: Time = 1_000_000_000;

/// In [`Alarm::thread`], above any thread id: an interrupt is being sent, or has been.
const INTERRUPTING: i32 = 1 << 30;
const INTERRUPTED: i32 = 1 << 29;

static WATCHED: Mutex<Watched> =
    Mutex::new(Watched { alarms: Vec::new(), generation: None, next_try: 0 });
static HAS_WATCHDOG: AtomicBool = AtomicBool::new(false);
static NEXT_ROUND: AtomicU64 = AtomicU64::new(NEVER);
static NUDGES: AtomicU32 = AtomicU32::new(0);

struct Watched {
    alarms: Vec<Weak<Alarm>>,
    /// The fork generation for which `HAS_WATCHDOG` and `next_try` hold.
    generation: Option<u32>,
    next_try: Time,
}

/// The coarse clock is behind by up to a tick, and Linux ticks at least a hundred times a second.
const LONGEST_TICK: Time = 10_000_000;

pub fn now() -> Time {
    read(ClockId::Monotonic)
}

#[inline(always)]
fn read(clock: ClockId) -> Time {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub fn after(duration: Duration) -> Time {
    now().saturating_add(duration.as_nanos().try_into().unwrap_or(NEVER))
}

/// Like [`after`], and up to 1% late. The coarse clock takes a fraction of the time to read.
#[inline]
pub fn roughly_after(duration: Duration) -> Time {
    match Time::try_from(duration.as_nanos()) {
        Ok(length) if length >= 100 * LONGEST_TICK => {
            (read(ClockId::MonotonicCoarse) + LONGEST_TICK).saturating_add(length)
        }
        _ => after(duration),
    }
}

/// The one part of a monitor that other threads touch. The thread that runs the guest writes `due`
/// and `ticker`, and shares `thread` with the watchdog and lanes. Any thread may set the other fields.
#[derive(Debug)]
pub struct Alarm {
    due: AtomicU64,
    /// The thread that runs the guest, or zero.
    thread: AtomicI32,
    attention: AtomicBool,
    cancelled: AtomicBool,
    /// A cancellation outlasts the call that meets it.
    lasting: AtomicBool,
    /// Signals for the guest from outside, a bit each: for its first process, and from a terminal.
    signals: [AtomicU64; 2],
    /// The timer that interrupts the guest while it runs with no watchdog.
    ticker: Mutex<Option<std::io::Result<Ticker>>>,
}

impl Alarm {
    pub fn new() -> Arc<Self> {
        let (thread, attention, cancelled, lasting, signals, ticker) = Default::default();
        let due = NEVER.into();
        let alarm = Arc::new(Self { due, thread, attention, cancelled, lasting, signals, ticker });
        start_watchdog();
        let alarms = &mut WATCHED.lock().alarms;
        if alarms.len() == alarms.capacity() {
            alarms.retain(|alarm| alarm.strong_count() > 0);
            alarms.reserve(alarms.len());
        }
        alarms.push(Arc::downgrade(&alarm));
        alarm
    }

    /// Says that this thread is about to run the guest, and when to interrupt it.
    #[inline]
    pub fn arm(&self, due: Time) {
        self.due.store(due, Relaxed);
        self.thread.fetch_or(thread::id(), SeqCst);
        if due < NEXT_ROUND.load(SeqCst) {
            nudge();
        }
        if !HAS_WATCHDOG.load(Relaxed) {
            self.start_ticking();
        }
    }

    /// True if nothing has been asked, and the watchdog is there to pass on what will be.
    #[inline(always)]
    pub fn is_quiet(&self) -> bool {
        !self.attention.load(Relaxed) && HAS_WATCHDOG.load(Relaxed)
    }

    /// Like [`arm`](Self::arm), for a thread that will not look for requests before it runs the guest.
    #[inline(always)]
    pub fn arm_unattended(&self, due: Time) {
        self.due.store(due, Relaxed);
        self.thread.fetch_or(thread::id(), SeqCst);
        if due < NEXT_ROUND.load(SeqCst) || self.wants_attention() {
            nudge();
        }
    }

    /// Falls back on a timer. No watchdog reads the clock, so the monitor must at every tick.
    #[cold]
    fn start_ticking(&self) {
        start_watchdog();
        self.ticker.lock().get_or_insert_with(|| Ticker::start(Duration::from_nanos(RETRY)));
        self.thread.fetch_or(INTERRUPTED, SeqCst);
        self.attention.store(true, SeqCst);
    }

    /// Fails if nothing would interrupt the guest.
    pub fn check_enforced(&self) -> Result<()> {
        let action =
            "enforce a deadline with either a thread or a timer (raise `ulimit -u` or `-i`)";
        match self.ticker.lock().take_if(|ticker| ticker.is_err()) {
            Some(Err(cause)) => Err(Error::system(action, cause)),
            _ => Ok(()),
        }
    }

    /// Stops interrupts from reaching this thread, so that none can end a host's system call.
    ///
    /// The time stays set: a watchdog that saw no work ahead would need a nudge for each call.
    #[inline]
    pub fn disarm(&self) {
        let leave = |thread| (thread & INTERRUPTING == 0).then_some(0);
        loop {
            match self.thread.fetch_update(SeqCst, SeqCst, leave) {
                Ok(was) if was & INTERRUPTED == 0 => return,
                left => self.await_interrupt(left.is_ok()),
            }
        }
    }

    /// Returning from any system call delivers a signal that is on its way.
    #[cold]
    fn await_interrupt(&self, is_sent: bool) {
        match self.ticker.lock().take() {
            Some(_) => {}
            None if is_sent => _ = rustix::process::getppid(),
            // Sleeping, unlike yielding, lets a sender of lower priority finish.
            None => std::thread::sleep(Duration::from_nanos(1)),
        }
    }

    #[inline]
    pub fn wants_attention(&self) -> bool {
        self.attention.load(SeqCst)
    }

    /// Takes what has been asked: whether to cancel, and which signals to send.
    pub fn take_requests(&self) -> (bool, [u64; 2]) {
        self.attention.store(false, SeqCst);
        let lasting = self.lasting.load(SeqCst);
        self.attention.fetch_or(lasting, SeqCst);
        let signals = self.signals.each_ref().map(|set| set.swap(0, SeqCst));
        (self.cancelled.swap(false, SeqCst) | lasting, signals)
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(SeqCst) || self.lasting.load(SeqCst)
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, SeqCst);
        self.call_attention();
    }

    pub fn cancel_all(&self) {
        self.lasting.store(true, SeqCst);
        self.call_attention();
    }

    pub fn forget_cancellation(&self) {
        self.lasting.store(false, SeqCst);
        self.cancelled.store(false, SeqCst);
    }

    pub fn send(&self, signals: u64, is_from_terminal: bool) {
        self.signals[usize::from(is_from_terminal)].fetch_or(signals, SeqCst);
        self.call_attention();
    }

    fn call_attention(&self) {
        self.attention.store(true, SeqCst);
        nudge();
    }

    /// Interrupts the thread if it is time, and says when to look again.
    fn check(&self, now: Time, interrupt: &mut impl FnMut(i32)) -> Time {
        // This pairs with `arm`: either we see its time, or it sees that no round is planned.
        self.thread.load(SeqCst);
        let due = self.due.load(SeqCst);
        if due <= now {
            self.attention.store(true, SeqCst);
        }
        if self.wants_attention() && self.interrupt_with(interrupt) {
            return now + RETRY;
        }
        if due > now { due } else { NEVER }
    }

    /// Interrupts the thread that runs the guest, which must hold an [`Interrupter`].
    pub fn interrupt(&self) {
        self.interrupt_with(thread::interrupt);
    }

    /// Returns `false` if no thread runs the guest.
    fn interrupt_with(&self, send: impl FnOnce(i32)) -> bool {
        let claim = |it| (it != 0 && it & INTERRUPTING == 0).then_some(it | INTERRUPTING);
        let claimed = self.thread.fetch_update(SeqCst, SeqCst, claim);
        if let Ok(thread) = claimed {
            send(thread & !INTERRUPTED);
            let finish = |thread| Some(thread & !INTERRUPTING | INTERRUPTED);
            self.thread.fetch_update(SeqCst, SeqCst, finish).ok();
        }
        claimed != Err(0)
    }
}

/// Starts the watchdog if this process has none, as a fork's child does not.
pub fn start_watchdog() {
    let Watched { alarms, generation, next_try } = &mut *WATCHED.lock();
    if generation.replace(fork::generation()) != Some(fork::generation()) {
        // The threads that were in calls are not in this process.
        alarms.iter().filter_map(Weak::upgrade).for_each(|alarm| alarm.thread.store(0, SeqCst));
        *next_try = 0;
    }
    if *next_try <= now() {
        let builder = std::thread::Builder::new().name("cofferdam-watch".into());
        let has_started = thread::without_signals(|| builder.spawn(watch)).is_ok();
        *next_try = if has_started { NEVER } else { now() + RESTART };
        HAS_WATCHDOG.store(has_started, Relaxed);
    }
}

#[cold]
fn nudge() {
    NUDGES.fetch_add(1, SeqCst);
    let _ = futex::wake(&NUDGES, futex::Flags::PRIVATE, 1);
}

fn watch() {
    let mut interrupter = None;
    loop {
        let nudges = NUDGES.load(SeqCst);
        NEXT_ROUND.store(NEVER, SeqCst);
        let start = now();
        let mut interrupt = |thread| {
            // A new one, since the host may have installed a handler since the last.
            interrupter = Some((Interrupter::new(), start + SETTLED));
            thread::interrupt(thread);
        };
        let check = |alarm: Arc<Alarm>| alarm.check(start, &mut interrupt);
        let next = WATCHED.lock().alarms.iter().filter_map(Weak::upgrade).map(check).min();
        interrupter.take_if(|(_, until)| *until <= start);
        let next = next.unwrap_or(NEVER).min(interrupter.as_ref().map_or(NEVER, |it| it.1));
        NEXT_ROUND.store(next, SeqCst);
        let sleep = Timespec::try_from(Duration::from_nanos(next.saturating_sub(now()))).ok();
        let _ = futex::wait(
            &NUDGES,
            futex::Flags::PRIVATE,
            nudges,
            sleep.filter(|_| next != NEVER).as_ref(),
        );
    }
}
