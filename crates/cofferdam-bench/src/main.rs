//! Measures each workload beside its baseline. `scripts/bench` builds and runs it.
#![allow(unsafe_code, reason = "the baselines call C natively")]

mod calls;
mod code_size;
mod cold;
mod domains;
mod external;
mod guests;
mod keys;
mod libraries;
mod measure;
mod peers;
mod programs;
mod python;
mod report;
mod rollback;
mod safe_regions;
#[cfg(any(feature = "macro", clippy))]
mod sandboxed;
mod scale;
mod servers;
mod soak;
mod start;
mod vaults;

use std::io::Write;
use std::process::ExitCode;

use cofferdam::{Engine, Policy};
use testkit::library::Result;

use crate::measure::Pair;
use crate::report::Report;

const ENGINES: &[&str] = &["translate", "keys", "process"];

/// Each group's name, what its rows are measured on, and the rows.
const GROUPS: &[(&str, &[&str], &[Row])] = &[
    ("libraries", ENGINES, libraries::ROWS),
    ("branchy", ENGINES, libraries::BRANCHY_ROWS),
    ("method", &["native"], libraries::METHOD_ROWS),
    ("calls", ENGINES, calls::ROWS),
    ("domains", ENGINES, domains::ROWS),
    ("rollback", rollback::TARGETS, rollback::ROWS),
    ("programs", ENGINES, programs::ROWS),
    ("start", ENGINES, start::ROWS),
    ("scale", ENGINES, scale::ROWS),
    ("vaults", vaults::TARGETS, vaults::ROWS),
    ("python", ENGINES, python::ROWS),
    ("servers", servers::TARGETS, servers::ROWS),
    ("peers", peers::TARGETS, peers::ROWS),
    ("safe-regions", safe_regions::TARGETS, safe_regions::ROWS),
    #[cfg(any(feature = "macro", clippy))]
    ("macro", ENGINES, sandboxed::ROWS),
];

/// Groups that take minutes to build, and so are measured only when they are named.
const ON_REQUEST: [&str; 3] = ["peers", "safe-regions", "servers"];

const ENGINE: &str = "--engine=";

const USAGE: &str = "\
usage: scripts/bench [--json] [--engine=E]... [GROUP | GROUP/ROW]...

Measures each workload beside its baseline, in short alternating rounds, and
fails if their outputs differ. A time is the median of the rounds. A ratio is
the median of the rounds' own ratios, and is within its margin with 95%
confidence. Rounds go on until that margin is 1%, or for at most 6 seconds.
With --json, prints one object a line, with bytes and baseline_bytes where
memory is measured. The groups peers, safe-regions and servers run only when
they are named.
";

/// A workload and its baseline.
struct Row {
    name: &'static str,
    baseline: &'static str,
    prepare: fn(&Target) -> Result<Pair>,
}

/// The engine, technique or peer that a row is measured on.
struct Target {
    engine: &'static str,
    policy: Policy,
}

impl Target {
    fn all() -> impl Iterator<Item = Self> {
        ENGINES.iter().map(|name| Self::named(name))
    }

    fn named(engine: &'static str) -> Self {
        // OpenSSL reads its settings, which many machines have edited.
        let policy = Policy::new().preset(cofferdam::Preset::Certificates);
        Self { engine, policy: policy.engine(engine.parse().unwrap_or_default()) }
    }

    fn is(&self, engine: Engine) -> bool {
        self.engine == engine.name()
    }

    /// Leaves a row out on all other engines.
    fn only(&self, engines: &[Engine]) -> Result<()> {
        if engines.iter().any(|&engine| self.is(engine)) { Ok(()) } else { Err(Elsewhere.into()) }
    }
}

#[derive(Debug)]
struct Elsewhere;

impl std::fmt::Display for Elsewhere {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the row is for other engines")
    }
}

impl std::error::Error for Elsewhere {}

fn main() -> ExitCode {
    #[cfg(any(feature = "macro", clippy))]
    sandboxed::init();
    // `cargo bench` adds `--bench`.
    let args = std::env::args_os().skip(1).filter(|arg| arg != "--bench");
    let args: Vec<_> = args.map(|arg| arg.to_string_lossy().into_owned()).collect();
    let outcome = match &args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [cold::FLAG, engine] => cold::child(engine),
        [scale::FLAG, engine, count] => scale::child(engine, count),
        [rollback::FLAG, path, function, set_up, argument] => {
            rollback::fork_server(path, function, set_up, argument)
        }
        #[cfg(any(feature = "macro", clippy))]
        [sandboxed::FLAG, engine] => sandboxed::child(engine),
        args if args.contains(&"--help") || args.contains(&"-h") => help(),
        args => run(args),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("bench: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn help() -> Result<()> {
    let mut out = std::io::stdout();
    writeln!(out, "{USAGE}")?;
    GROUPS.iter().try_for_each(|(group, _, rows)| Ok(writeln!(out, "{group}: {}", names(rows))?))
}

fn run(args: &[&str]) -> Result<()> {
    let engines: Vec<_> = args.iter().filter_map(|arg| arg.strip_prefix(ENGINE)).collect();
    let is_known = |name: &&str| GROUPS.iter().any(|(_, targets, _)| targets.contains(name));
    if let Some(unknown) = engines.iter().find(|name| !is_known(name)) {
        return Err(format!("{unknown:?} is no engine, technique or peer").into());
    }
    let is_choice = |arg: &&str| *arg != "--json" && !arg.starts_with(ENGINE);
    let choices: Vec<_> = args.iter().copied().filter(is_choice).collect();
    choices.iter().try_for_each(|choice| check(choice))?;
    let is_chosen = |group: &str, row: &Row| {
        let names = |choice: &&str| *choice == group || *choice == format!("{group}/{}", row.name);
        choices.is_empty() && !ON_REQUEST.contains(&group) || choices.iter().any(names)
    };
    let mut failures = 0;
    for (group, targets, rows) in GROUPS {
        let chosen = targets.iter().filter(|name| engines.is_empty() || engines.contains(name));
        for target in chosen.map(|name| Target::named(name)) {
            if target.is(Engine::Keys) && !keys::are_present() {
                if rows.iter().any(|row| is_chosen(group, row)) {
                    eprintln!("bench: {group} on keys: not measured, since this CPU has none");
                }
                continue;
            }
            let mut report = Report::new(group, target.engine, args.contains(&"--json"));
            for row in rows.iter().filter(|row| is_chosen(group, row)) {
                match (row.prepare)(&target).and_then(Pair::measure) {
                    Ok(times) => report.row(row, times)?,
                    Err(error) if error.is::<Elsewhere>() => {}
                    Err(error) => {
                        eprintln!("bench: {group}/{} on {}: {error:#}", row.name, target.engine);
                        failures += 1;
                    }
                }
            }
            report.finish()?;
        }
    }
    if failures == 0 { Ok(()) } else { Err(format!("{failures} of the rows failed").into()) }
}

fn check(choice: &str) -> Result<()> {
    if choice.starts_with('-') {
        return Err(format!("unknown option {choice:?}: try --help").into());
    }
    let (group, row) = choice.split_once('/').map_or((choice, None), |(g, row)| (g, Some(row)));
    let Some((.., rows)) = GROUPS.iter().find(|(name, ..)| *name == group) else {
        let groups = GROUPS.iter().map(|(name, ..)| *name).collect::<Vec<_>>().join(", ");
        return Err(format!("unknown group {group:?}: choose from {groups}").into());
    };
    match row {
        Some(name) if rows.iter().all(|row| row.name != name) => {
            Err(format!("{group} has no row {name:?}: choose from {}", names(rows)).into())
        }
        _ => Ok(()),
    }
}

fn names(rows: &[Row]) -> String {
    rows.iter().map(|row| row.name).collect::<Vec<_>>().join(", ")
}
