//! A million mixed faults and calls on several threads, with no wrong result and no growth.

use cofferdam::{Domain, ErrorKind, Function, Image};
use testkit::library::Result;

use crate::Target;
use crate::domains::{share_out, timed};
use crate::guests::{self, NativeUnary, Unary};
use crate::measure::{Pair, number, rounds};

const THREADS: usize = 4;
const ROUNDS: usize = 20;
const PER_ROUND: u64 = 50_000;

/// What allocators and thread caches may settle by. A leak of ten bytes a fault is more.
const SLACK: Usage = Usage { resident_kib: 2048, mappings: 16, descriptors: 0 };

/// In the order in which the guest's `fail` numbers them.
const FAILURES: [ErrorKind; 7] = [
    ErrorKind::BadRead,
    ErrorKind::BadWrite,
    ErrorKind::BadJump,
    ErrorKind::DivisionByZero,
    ErrorKind::IllegalInstruction,
    ErrorKind::Abort,
    ErrorKind::Exited,
];

enum Step {
    Fail(usize),
    Count,
    Churn,
}

impl Step {
    /// The request with this number. One request in four causes a fault.
    fn numbered(number: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(number);
        match random.u8(..4) {
            0 => Self::Fail(random.usize(..FAILURES.len())),
            1 => Self::Count,
            _ => Self::Churn,
        }
    }
}

struct Worker {
    domain: Domain,
    /// How often the guest has counted since its last rollback.
    counted: u64,
}

struct Functions {
    fail: Function<Unary>,
    dirty_pages: Function<Unary>,
    churn: Function<Unary>,
    native_churn: NativeUnary,
}

impl Worker {
    fn step(&mut self, functions: &Functions, number: u64) -> Result<u64> {
        let check = |result, wanted| match result == wanted {
            true => Ok(result),
            false => Err(format!("step {number} gave {result}, not {wanted}").into()),
        };
        match Step::numbered(number) {
            Step::Fail(how) => match self.domain.call(&functions.fail, (how as u64,)) {
                Err(error) if error.kind() == FAILURES[how] => {
                    self.counted = 0;
                    Ok(0)
                }
                other => Err(format!("step {number} gave {other:?}, not {}", FAILURES[how]).into()),
            },
            Step::Count => {
                self.counted += 1;
                check(self.domain.call(&functions.dirty_pages, (1,))?, 8 * self.counted).and(Ok(0))
            }
            Step::Churn => {
                let wanted = (functions.native_churn)(number);
                check(self.domain.call(&functions.churn, (number,))?, wanted)
            }
        }
    }
}

pub fn prepare(target: &Target) -> Result<Pair> {
    let image = Image::open_with(guests::tiny(), &target.policy)?;
    let (churn, read_word) = (guests::native("churn")?, guests::native("read_word")?);
    let functions = Functions {
        fail: image.function("fail")?,
        dirty_pages: image.function("dirty_pages")?,
        churn: image.function("churn")?,
        native_churn: churn,
    };
    let workers = (0..THREADS).map(|_| Ok(Worker { domain: image.spawn()?, counted: 0 }));
    let mut workers = workers.collect::<Result<Vec<_>>>()?;
    let round = move |_: &mut Option<Usage>, count| {
        timed(|| share_out(&mut workers, count, |worker, number| worker.step(&functions, number)))
    };
    // Outputs are taken twice: after warming up, and at the end.
    let ours = rounds(None, round, |warm, sum| {
        let now = Usage::now()?;
        now.check_against(warm.get_or_insert(now))?;
        number(warm, sum)
    });

    let skip_faults = guests::native("skip_faults")?;
    let native_step = move |(): &mut (), number| match Step::numbered(number) {
        Step::Fail(_) => Ok(read_word(8)),
        Step::Count => Ok(0),
        Step::Churn => Ok(churn(number)),
    };
    let round = move |(): &mut (), count| {
        let share = || timed(|| share_out(&mut [(); THREADS], count, native_step));
        guests::skipping_faults(skip_faults, share)
    };
    Ok(Pair::new(ours, rounds((), round, number)).in_rounds(ROUNDS, PER_ROUND))
}

#[derive(Clone, Copy, Debug)]
struct Usage {
    resident_kib: usize,
    mappings: usize,
    descriptors: usize,
}

impl Usage {
    fn now() -> Result<Self> {
        let status = std::fs::read_to_string("/proc/self/status")?;
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
        Ok(Self {
            resident_kib: resident.ok_or("no VmRSS")?.trim_end_matches("kB").trim().parse()?,
            mappings: std::fs::read_to_string("/proc/self/maps")?.lines().count(),
            descriptors: std::fs::read_dir("/proc/self/fd")?.count(),
        })
    }

    fn check_against(&self, before: &Self) -> Result<()> {
        let has_grown = self.resident_kib > before.resident_kib + SLACK.resident_kib
            || self.mappings > before.mappings + SLACK.mappings
            || self.descriptors > before.descriptors + SLACK.descriptors;
        if has_grown { Err(format!("{before:?} grew to {self:?}").into()) } else { Ok(()) }
    }
}
