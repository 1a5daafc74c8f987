//! Timing two things fairly on a noisy machine.
//!
//! The two sides take turns in many short rounds, so both meet the same noise. The figure is the
//! median of the rounds' own ratios, which ignores the rounds that were interrupted, and has a
//! confidence interval that assumes no distribution. Warming up, which includes translation, is not
//! counted.

use std::time::{Duration, Instant};

use cofferdam::Engine;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use testkit::library::Result;

use crate::Target;

/// Shorter than a scheduler's time slice, and far longer than reading the clock.
const ROUND: Duration = Duration::from_millis(1);
const WARM_UP: Duration = Duration::from_millis(50);
/// The least time for a row, and the most that is spent on narrowing its margin.
const TIME_PER_ROW: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(6)];
const WANTED_MARGIN: f64 = 0.01;
const MIN_ROUNDS: usize = 20;

/// One side of a comparison.
pub trait Subject {
    /// Does the operation `count` times, and says how long that took.
    fn time(&mut self, count: u64) -> Result<Duration>;

    /// What the last operation produced, which both sides must agree on.
    fn output(&mut self) -> Result<Vec<u8>>;

    /// The memory that the last operation held, if that is measured too.
    fn bytes(&self) -> Option<u64> {
        None
    }
}

/// The subject that repeats `step`. `output` gets the last step's result, outside the timing.
pub fn repeat<S: 'static, T: 'static>(
    state: S,
    mut step: impl FnMut(&mut S) -> Result<T> + 'static,
    output: impl Fn(&mut S, T) -> Result<Vec<u8>> + 'static,
) -> Box<dyn Subject> {
    let round = move |state: &mut S, count| {
        let start = Instant::now();
        for _ in 1..count {
            step(state)?;
        }
        let last = step(state)?;
        Ok((start.elapsed(), last))
    };
    rounds(state, round, output)
}

/// The subject whose `round` does its own repeating and timing.
pub fn rounds<S: 'static, T: 'static>(
    state: S,
    round: impl FnMut(&mut S, u64) -> Result<(Duration, T)> + 'static,
    output: impl Fn(&mut S, T) -> Result<Vec<u8>> + 'static,
) -> Box<dyn Subject> {
    Box::new(Rounds { state, round, output, last: None })
}

/// The output of a subject whose result is one number.
pub fn number<S>(_: &mut S, result: u64) -> Result<Vec<u8>> {
    Ok(result.to_le_bytes().into())
}

struct Rounds<S, T, R, O> {
    state: S,
    round: R,
    output: O,
    last: Option<T>,
}

impl<S, T, R, O> Subject for Rounds<S, T, R, O>
where
    R: FnMut(&mut S, u64) -> Result<(Duration, T)>,
    O: Fn(&mut S, T) -> Result<Vec<u8>>,
{
    fn time(&mut self, count: u64) -> Result<Duration> {
        let (elapsed, last) = (self.round)(&mut self.state, count)?;
        self.last = Some(last);
        Ok(elapsed)
    }

    fn output(&mut self) -> Result<Vec<u8>> {
        (self.output)(&mut self.state, self.last.take().ok_or("nothing has run")?)
    }
}

/// Our side, then the baseline.
pub struct Pair {
    sides: [Box<dyn Subject>; 2],
    per_round: Option<u64>,
    min_rounds: usize,
    is_pinned: bool,
    baseline: Option<&'static str>,
    bytes: Option<(u64, u64)>,
}

/// Wall time per operation.
#[derive(Clone, Copy)]
pub struct Times {
    pub ns: f64,
    pub baseline_ns: f64,
    pub ratio: f64,
    /// How far the ratio's 95% confidence interval reaches.
    pub margin: f64,
    /// What the baseline was, if not what the row says.
    pub baseline: Option<&'static str>,
    /// Our memory, and the baseline's.
    pub bytes: Option<(u64, u64)>,
}

impl Pair {
    pub fn new(ours: Box<dyn Subject>, baseline: Box<dyn Subject>) -> Self {
        Self {
            sides: [ours, baseline],
            per_round: None,
            min_rounds: MIN_ROUNDS,
            is_pinned: false,
            baseline: None,
            bytes: None,
        }
    }

    /// Runs at least `rounds` rounds of exactly `operations` each.
    pub fn in_rounds(self, rounds: usize, operations: u64) -> Self {
        Self { per_round: Some(operations), min_rounds: rounds, ..self }
    }

    /// Keeps both sides on one CPU, unless the guest is another process.
    pub fn pinned(self, target: &Target) -> Self {
        Self { is_pinned: !target.is(Engine::Process), ..self }
    }

    /// Names a baseline that this engine has in place of the row's.
    pub fn against(self, baseline: &'static str) -> Self {
        Self { baseline: Some(baseline), ..self }
    }

    /// Reports memory that was measured apart from the rounds: ours, and the baseline's.
    pub fn with_bytes(self, bytes: Option<(u64, u64)>) -> Self {
        Self { bytes, ..self }
    }

    pub fn measure(self) -> Result<Times> {
        let (all, mut one) = (sched_getaffinity(None)?, CpuSet::new());
        one.set(sched_getcpu());
        sched_setaffinity(None, if self.is_pinned { &one } else { &all })?;
        let times = self.take_rounds();
        sched_setaffinity(None, &all)?;
        times
    }

    fn take_rounds(mut self) -> Result<Times> {
        let mut counts = [0; 2];
        for (side, count) in self.sides.iter_mut().zip(&mut counts) {
            side.time(self.per_round.unwrap_or(1))?;
            *count = self.per_round.map_or_else(|| fill_round(&mut **side), Ok)?;
        }
        self.compare_outputs()?;

        let (mut samples, mut ratios) = ([Vec::new(), Vec::new()], Vec::new());
        let (start, [least, most]) = (Instant::now(), TIME_PER_ROW);
        let (ratio, margin) = loop {
            let mut times = [0.0; 2];
            for (side, time) in times.iter_mut().enumerate() {
                *time =
                    self.sides[side].time(counts[side])?.as_nanos() as f64 / counts[side] as f64;
                samples[side].push(*time);
            }
            ratios.push(times[0] / times[1]);
            if ratios.len() >= self.min_rounds && start.elapsed() >= least {
                let (ratio, margin) = median(&mut ratios);
                if margin <= WANTED_MARGIN * ratio || start.elapsed() >= most {
                    break (ratio, margin);
                }
            }
        };
        self.compare_outputs()?;
        let [ns, baseline_ns] = samples.map(|mut samples| median(&mut samples).0);
        let bytes = self.sides[0].bytes().zip(self.sides[1].bytes()).or(self.bytes);
        Ok(Times { ns, baseline_ns, ratio, margin, baseline: self.baseline, bytes })
    }

    fn compare_outputs(&mut self) -> Result<()> {
        let (ours, baseline) = (self.sides[0].output()?, self.sides[1].output()?);
        if ours != baseline {
            let at = ours.iter().zip(&baseline).take_while(|(a, b)| a == b).count();
            let lengths = format!("ours has {} bytes, the baseline {}", ours.len(), baseline.len());
            return Err(format!("the outputs differ from byte {at} ({lengths})").into());
        }
        if ours.is_empty() { Err("there is no output to compare".into()) } else { Ok(()) }
    }
}

/// How many operations fill a round. Measured until the first calls, which check more, are past.
fn fill_round(side: &mut dyn Subject) -> Result<u64> {
    let (start, mut count) = (Instant::now(), 1);
    while start.elapsed() < WARM_UP {
        while side.time(count)? < ROUND {
            count *= 2;
        }
    }
    Ok(count)
}

/// The median, and its margin. The number of samples below the true median is binomial, so 95% of
/// the time it is within 0.98 square roots of half of them.
fn median(samples: &mut [f64]) -> (f64, f64) {
    samples.sort_by(f64::total_cmp);
    let (count, middle) = (samples.len(), samples[samples.len() / 2]);
    let low = ((count as f64 / 2.0 - 0.98 * (count as f64).sqrt()) as usize).saturating_sub(1);
    (middle, f64::max(middle - samples[low], samples[count - 1 - low] - middle))
}
