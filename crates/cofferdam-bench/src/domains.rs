//! Callbacks, spawning, and many domains at once.

use std::ffi::c_void;
use std::time::{Duration, Instant};

use cofferdam::{Domain, Function, Image};
use testkit::library::{Native, Result};

use crate::guests::{self, NativeUnary, Unary};
use crate::measure::{Pair, number, rounds};
use crate::{Row, Target, soak};

pub const ROWS: &[Row] = &[
    Row { name: "callback", baseline: "native callback", prepare: callback },
    Row { name: "spawn", baseline: "fork and exit", prepare: |on| spawn(on, 0) },
    Row { name: "spawn-growing", baseline: "fork and exit", prepare: |on| spawn(on, 32) },
    Row { name: "two-threads", baseline: "one thread", prepare: two_threads },
    Row { name: "soak", baseline: "native calls and SIGSEGV round trips", prepare: soak::prepare },
];

/// One call makes all of a round's callbacks, each of which adds one.
fn callback(target: &Target) -> Result<Pair> {
    type NativeCallBack = extern "C" fn(NativeUnary, u64) -> u64;
    extern "C" fn add_one(value: u64) -> u64 {
        value + 1
    }
    let address = Native::open(guests::tiny())?.symbol("call_back")?;
    // SAFETY: `tiny.c` declares it with this signature.
    let native = unsafe { std::mem::transmute::<*mut c_void, NativeCallBack>(address) };
    let baseline = move |(): &mut (), count| timed(|| Ok(native(add_one, count)));

    let image = Image::open_with(guests::tiny(), &target.policy)?;
    let call_back = image.function::<fn(Function<Unary>, u64) -> u64>("call_back")?;
    let mut domain = image.spawn()?;
    let add_one = domain.callback::<Unary>(|_, (value,)| Ok(value + 1))?;
    let ours =
        move |domain: &mut Domain, count| timed(|| Ok(domain.call(&call_back, (add_one, count))?));
    Ok(Pair::new(rounds(domain, ours, number), rounds((), baseline, number)).in_rounds(20, 50_000))
}

/// Only the spawning is timed. Each domain is then called, to show that it works, and dropped.
/// With some `alive` already and none dropped within a round, there is no old slot to reuse.
fn spawn(target: &Target, alive: usize) -> Result<Pair> {
    const STATUS: u64 = 7;
    let image = Image::open_with(guests::tiny(), &target.policy)?;
    let identity = image.function::<Unary>("identity")?;
    let spawn = move |image: &mut Image, count| {
        let mut kept = (0..alive).map(|_| image.spawn()).collect::<cofferdam::Result<Vec<_>>>()?;
        (0..count).try_fold((Duration::ZERO, 0), |(total, _), _| {
            let (elapsed, mut domain) = timed(|| Ok(image.spawn()?))?;
            let status = domain.call(&identity, (STATUS,))?;
            kept.extend((alive > 0).then_some(domain));
            Ok((total + elapsed, status))
        })
    };
    let fork = |(): &mut (), count| timed(|| (0..count).try_fold(0, |_, _| fork_and_exit(STATUS)));
    Ok(Pair::new(rounds(image, spawn, number), rounds((), fork, number)))
}

fn fork_and_exit(status: u64) -> Result<u64> {
    let mut ending = 0;
    // SAFETY: the child calls only `_exit`, and `ending` outlives the wait.
    let waited = unsafe {
        match libc::fork() {
            0 => libc::_exit(status as i32),
            -1 => -1,
            child => libc::waitpid(child, &mut ending, 0),
        }
    };
    if waited < 0 {
        return Err(std::io::Error::last_os_error().into());
    }
    Ok(libc::WEXITSTATUS(ending) as u64)
}

/// The same short calls, shared between two threads or made by one. The ideal ratio is 0.5.
fn two_threads(target: &Target) -> Result<Pair> {
    let image = Image::open_with(guests::tiny(), &target.policy)?;
    let churn = image.function::<Unary>("churn")?;
    let side = |threads| -> Result<_> {
        let domains = (0..threads).map(|_| image.spawn()).collect::<cofferdam::Result<Vec<_>>>()?;
        let round = move |domains: &mut Vec<Domain>, count| {
            timed(|| share_out(domains, count, |domain, seed| Ok(domain.call(&churn, (seed,))?)))
        };
        Ok(rounds(domains, round, number))
    };
    // Long enough that starting the threads does not count.
    Ok(Pair::new(side(2)?, side(1)?).in_rounds(20, 20_000))
}

/// Deals the numbers below `count` to a thread for each worker, and sums what `work` makes of them.
pub fn share_out<W: Send>(
    workers: &mut [W],
    count: u64,
    work: impl Fn(&mut W, u64) -> Result<u64> + Sync,
) -> Result<u64> {
    let (stride, work) = (workers.len(), &work);
    std::thread::scope(|scope| {
        let start = |(worker, first)| {
            scope.spawn(move || -> Result<u64> {
                let worker: &mut W = worker;
                let mut numbers = (first..count).step_by(stride);
                numbers.try_fold(0u64, |sum, number| Ok(sum.wrapping_add(work(worker, number)?)))
            })
        };
        let threads: Vec<_> = workers.iter_mut().zip(0..).map(start).collect();
        threads.into_iter().try_fold(0u64, |sum, thread| {
            Ok(sum.wrapping_add(thread.join().map_err(|_| "a thread panicked")??))
        })
    })
}

pub fn timed<T>(body: impl FnOnce() -> Result<T>) -> Result<(Duration, T)> {
    let start = Instant::now();
    let result = body()?;
    Ok((start.elapsed(), result))
}
