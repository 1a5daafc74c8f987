//! Timing calls. Reading the clock twice costs more than a short call does, so short calls are
//! sampled, and each sample stands for the calls since the one before it.

use std::time::Instant;

/// While calls take this many nanoseconds on average, all of them are timed.
const LONG_CALL: u64 = 5_000;

/// Otherwise samples are about this many nanoseconds of calls apart.
const SAMPLE_PERIOD: u64 = 50_000;

/// The latest sample has this share of the average.
const SMOOTHING: u64 = 8;

pub struct Stopwatch {
    /// Counts calls down to the next sample.
    countdown: u32,
    /// The value that the countdown started from.
    weight: u32,
    average: u64,
    /// When the sample in progress started, and when the one before it ended.
    started: Instant,
    ended: Instant,
}

impl Stopwatch {
    pub fn new() -> Self {
        let now = Instant::now();
        // The high average has a domain's first calls timed, however short they are.
        Self { countdown: 1, weight: 1, average: 100 * LONG_CALL, started: now, ended: now }
    }

    /// Counts a call. True if it is being timed, and [`stop`](Self::stop) must follow.
    #[inline(always)]
    pub fn start(&mut self) -> bool {
        self.countdown -= 1;
        self.countdown == 0 && self.start_sample()
    }

    #[cold]
    fn start_sample(&mut self) -> bool {
        (self.countdown, self.started) = (1, Instant::now());
        true
    }

    /// The nanoseconds that this call, and those since the last sample, have taken.
    #[cold]
    pub fn stop(&mut self) -> u64 {
        let now = Instant::now();
        let [sample, elapsed] = [self.started, self.ended].map(|it| (now - it).as_nanos() as u64);
        let estimate = sample.saturating_mul(self.weight.into()).min(elapsed);
        self.average = self.average - self.average / SMOOTHING + sample / SMOOTHING;
        self.weight = match self.average {
            LONG_CALL.. => 1,
            // The clock's jitter keeps the samples from falling in step with a pattern of calls.
            short => 1 + (elapsed % (2 * SAMPLE_PERIOD / short.max(1))) as u32,
        };
        (self.countdown, self.ended) = (self.weight, now);
        estimate
    }
}
