//! Very many live domains. A domain should cost the same time and memory however many there are.

use std::process::Command;
use std::time::Duration;

use cofferdam::{Engine, Image};
use testkit::library::Result;

use crate::domains::timed;
use crate::guests::{self, Unary};
use crate::measure::{Pair, Subject};
use crate::{Row, Target};

pub const ROWS: &[Row] = &[
    Row {
        name: "100000-domains",
        baseline: "10,000 domains",
        prepare: |on| tenfold(on, Engine::Translate, 100_000),
    },
    // So few that none is parked.
    Row {
        name: "300-domains",
        baseline: "30 domains",
        prepare: |on| tenfold(on, Engine::Translate, 300),
    },
    Row {
        name: "1000-domains",
        baseline: "100 domains",
        prepare: |on| tenfold(on, Engine::Keys, 1000),
    },
];

/// Makes this program the child. An engine and a number of domains follow.
pub const FLAG: &str = "--scale-child";

fn tenfold(target: &Target, engine: Engine, domains: u64) -> Result<Pair> {
    target.only(&[engine])?;
    let side = |domains| Box::new(Crowd { engine, domains, sum_is_right: false, bytes: 0 });
    Ok(Pair::new(side(domains), side(domains / 10)).in_rounds(3, 1))
}

/// Many domains, reported per domain. Each round has a new process, so that none reuses memory.
struct Crowd {
    engine: Engine,
    domains: u64,
    sum_is_right: bool,
    bytes: u64,
}

impl Subject for Crowd {
    fn time(&mut self, _: u64) -> Result<Duration> {
        let mut child = Command::new(std::env::current_exe()?);
        let output = child.args([FLAG, self.engine.name(), &self.domains.to_string()]).output()?;
        let said = String::from_utf8_lossy(&output.stdout);
        let figures: Vec<u64> = said.split_whitespace().flat_map(str::parse).collect();
        let [nanoseconds, bytes, sum] = figures[..] else {
            return Err(String::from_utf8_lossy(&output.stderr).into());
        };
        self.sum_is_right = sum == self.domains * (self.domains + 1) / 2;
        self.bytes = bytes / self.domains;
        Ok(Duration::from_nanos(nanoseconds / self.domains))
    }

    fn output(&mut self) -> Result<Vec<u8>> {
        if self.sum_is_right { Ok(vec![1]) } else { Err("a domain lost its state".into()) }
    }

    fn bytes(&self) -> Option<u64> {
        Some(self.bytes)
    }
}

/// Gives each domain a number, and once all are alive, asks each for it. Prints the time that
/// took, the memory that they hold, and the sum of the answers.
pub fn child(engine: &str, count: &str) -> Result<()> {
    let count: u64 = count.parse()?;
    let image =
        Image::open_with(guests::tiny(), &cofferdam::Policy::new().engine(engine.parse()?))?;
    let (exchange, before) = (image.function::<Unary>("exchange")?, bytes_in_use()?);
    let mut domains = Vec::with_capacity(count as usize);
    let (elapsed, sum) = timed(|| {
        for number in 1..=count {
            let mut domain = image.spawn()?;
            domain.call(&exchange, (number,))?;
            domains.push(domain);
        }
        let ask = |(domain, number): (&mut cofferdam::Domain, u64)| {
            domain.call(&exchange, (number,)).map(|kept| if kept == number { kept } else { 0 })
        };
        Ok(domains.iter_mut().zip(1..).map(ask).sum::<cofferdam::Result<u64>>()?)
    })?;
    println!("{} {} {sum}", elapsed.as_nanos(), bytes_in_use()?.saturating_sub(before));
    // Dropping them one by one would only make the round longer.
    std::process::exit(0)
}

/// Pages of files are left out, since all domains share them.
fn bytes_in_use() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kib =
        status.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["RssAnon:" | "VmPTE:", kib, _] => kib.parse::<u64>().ok(),
            _ => None,
        });
    Ok(kib.sum::<u64>() << 10)
}
