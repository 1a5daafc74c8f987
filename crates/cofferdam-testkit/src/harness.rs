//! A test harness in which a running test can skip itself, which Rust's own does not allow.
//!
//! To use it, give the program `harness = false` in `Cargo.toml`, and put this in its `main.rs`:
//!
//! ```text
//! #[macro_use]
//! extern crate testkit;
//! use testkit::harness::main;
//! ```
//!
//! `#[test]` is then the testkit's attribute. As under Rust's harness, each test has a new thread
//! of its name, and the report has the same lines. Output is not captured.

use std::panic::{catch_unwind, resume_unwind};
use std::process::ExitCode;
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

pub use inventory::submit;

pub struct Test {
    /// With the program's name in front.
    pub path: &'static str,
    pub run: fn() -> ExitCode,
}

inventory::collect!(Test);

/// What `#[test]` expands to.
#[macro_export]
macro_rules! register {
    ($name:ident) => {
        $crate::harness::submit! {
            $crate::harness::Test {
                path: concat!(module_path!(), "::", stringify!($name)),
                run: || std::process::Termination::report($name()),
            }
        }
    };
}

impl Test {
    fn name(&self) -> &'static str {
        self.path.split_once("::").unwrap().1
    }
}

/// The payload with which a skipped test unwinds: what it lacks.
struct Skip(String);

/// Ends the running test as skipped. Under Rust's own harness, the test fails.
pub(crate) fn skip(need: &str) -> ! {
    resume_unwind(Box::new(Skip(need.into())))
}

#[derive(Default)]
struct Options {
    filters: Vec<String>,
    excluded: Vec<String>,
    is_exact: bool,
    only_lists: bool,
    only_ignored: bool,
    threads: Option<String>,
}

impl Options {
    fn parse() -> Self {
        let mut options =
            Self { threads: std::env::var("RUST_TEST_THREADS").ok(), ..<_>::default() };
        let mut arguments = std::env::args().skip(1);
        while let Some(argument) = arguments.next() {
            let (name, attached) = argument.split_once('=').unzip();
            let mut value = || attached.map(String::from).or_else(|| arguments.next());
            match name.unwrap_or(&argument) {
                "--exact" => options.is_exact = true,
                "--list" => options.only_lists = true,
                "--ignored" => options.only_ignored = true,
                "--skip" => options.excluded.extend(value()),
                "--test-threads" => options.threads = value(),
                "--color" | "--format" => drop(value()),
                "--nocapture" | "--no-capture" | "--show-output" | "--include-ignored" => {}
                "--quiet" | "-q" => {}
                other if other.starts_with('-') => panic!("unknown option {other}"),
                _ => options.filters.push(argument),
            }
        }
        options
    }

    fn select(&self, name: &str) -> bool {
        let matches =
            |part: &String| if self.is_exact { name == part } else { name.contains(part) };
        (self.filters.is_empty() || self.filters.iter().any(matches))
            && !self.excluded.iter().any(matches)
            && !self.only_ignored
    }
}

pub fn main() -> ExitCode {
    let (options, start) = (Options::parse(), Instant::now());
    let (mut tests, others): (Vec<_>, Vec<_>) =
        inventory::iter::<Test>().partition(|test| options.select(test.name()));
    tests.sort_by_key(|test| test.path);
    if options.only_lists {
        tests.iter().for_each(|test| println!("{}: test", test.name()));
        return ExitCode::SUCCESS;
    }
    let threads = match options.threads {
        Some(count) => count.parse().expect("a positive number of threads"),
        None => thread::available_parallelism().unwrap(),
    };

    println!("\nrunning {} tests", tests.len());
    let (sender, finished) = mpsc::channel();
    let mut started = tests.iter().copied().map(|test| {
        let sender = sender.clone();
        let run = move || sender.send((test.name(), catch_unwind(test.run))).unwrap();
        thread::Builder::new().name(test.name().into()).spawn(run).unwrap();
    });
    started.by_ref().take(threads.get()).for_each(drop);
    let (mut failed, mut ignored) = (Vec::new(), 0);
    for (name, outcome) in finished.iter().take(tests.len()) {
        match outcome.map_err(|payload| payload.downcast::<Skip>()) {
            Ok(ExitCode::SUCCESS) => println!("test {name} ... ok"),
            Err(Ok(skip)) => {
                println!("test {name} ... ignored, needs {}", skip.0);
                ignored += 1;
            }
            _ => {
                println!("test {name} ... FAILED");
                failed.push(name);
            }
        }
        started.next();
    }

    if !failed.is_empty() {
        println!("\nfailures:\n    {}", failed.join("\n    "));
    }
    println!(
        "\ntest result: {}. {} passed; {} failed; {ignored} ignored; 0 measured; {} filtered out; \
         finished in {:.2}s\n",
        if failed.is_empty() { "ok" } else { "FAILED" },
        tests.len() - failed.len() - ignored,
        failed.len(),
        others.len(),
        start.elapsed().as_secs_f64(),
    );
    if failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
