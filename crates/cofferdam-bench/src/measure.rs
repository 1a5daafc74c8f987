//! Timing two things fairly on a noisy machine.
//!
//! The two sides take turns in many short rounds, so both meet the same noise. A side's figure is
//! the lower quartile of its rounds: noise only ever adds time, yet unlike the minimum, a quartile
//! does not hang on one lucky round. Warming up, which includes translation, is not counted.

use std::time::{Duration, Instant};

use testkit::library::Result;

/// Shorter than a scheduler's time slice, and far longer than reading the clock.
const ROUND: Duration = Duration::from_millis(1);
const TIME_PER_ROW: Duration = Duration::from_millis(1500);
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
    baseline: Option<&'static str>,
    bytes: Option<(u64, u64)>,
}

/// Wall time per operation.
#[derive(Clone, Copy)]
pub struct Times {
    pub ns: f64,
    pub baseline_ns: f64,
    /// The distance between the quartiles of the rounds' own ratios.
    pub spread: f64,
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
            baseline: None,
            bytes: None,
        }
    }

    /// Runs at least `rounds` rounds of exactly `operations` each.
    pub fn in_rounds(self, rounds: usize, operations: u64) -> Self {
        Self { per_round: Some(operations), min_rounds: rounds, ..self }
    }

    /// Names a baseline that this engine has in place of the row's.
    pub fn against(self, baseline: &'static str) -> Self {
        Self { baseline: Some(baseline), ..self }
    }

    /// Reports memory that was measured apart from the rounds: ours, and the baseline's.
    pub fn with_bytes(self, bytes: Option<(u64, u64)>) -> Self {
        Self { bytes, ..self }
    }

    pub fn measure(mut self) -> Result<Times> {
        let mut counts = [0; 2];
        for (side, count) in self.sides.iter_mut().zip(&mut counts) {
            side.time(self.per_round.unwrap_or(1))?;
            *count = self.per_round.map_or_else(|| fill_round(&mut **side), Ok)?;
        }
        self.compare_outputs()?;

        let mut samples = [Vec::new(), Vec::new()];
        let start = Instant::now();
        while samples[0].len() < self.min_rounds || start.elapsed() < TIME_PER_ROW {
            for ((side, samples), count) in self.sides.iter_mut().zip(&mut samples).zip(counts) {
                samples.push(side.time(count)?.as_nanos() as f64 / count as f64);
            }
        }
        self.compare_outputs()?;
        let ratios = samples[0].iter().zip(&samples[1]).map(|(ours, baseline)| ours / baseline);
        let [low, high] = quartiles(ratios.collect());
        let [ns, baseline_ns] = samples.map(|samples| quartiles(samples)[0]);
        let bytes = self.sides[0].bytes().zip(self.sides[1].bytes()).or(self.bytes);
        Ok(Times { ns, baseline_ns, spread: high - low, baseline: self.baseline, bytes })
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

/// How many operations fill a round. Measured twice, so that one interruption cannot decide it.
fn fill_round(side: &mut dyn Subject) -> Result<u64> {
    let mut count = 1;
    while side.time(count)? < ROUND || side.time(count)? < ROUND {
        count *= 2;
    }
    Ok(count)
}

fn quartiles(mut samples: Vec<f64>) -> [f64; 2] {
    samples.sort_by(f64::total_cmp);
    [1, 3].map(|quarters| samples[quarters * samples.len() / 4])
}
