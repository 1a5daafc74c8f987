//! `cofferdam doctor`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use clap::Args;
use cofferdam::{Engine, ErrorKind, Image, Policy, Ptr};
use serde_json::{Value, json};

use crate::Ending;
use crate::output::{self, escaped};

/// Only an engine that hangs takes this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// Tries each engine, and says which work here, and how to mend those that do not
#[derive(Args)]
#[command(after_help = "The exit status is 0 if `--engine auto` works, and otherwise 1.")]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Each trial has a process of its own, in case the machine is so odd that it dies.
    #[arg(long, hide = true)]
    trial: Option<Engine>,
}

impl Doctor {
    pub fn execute(self) -> Ending {
        if let Some(engine) = self.trial {
            let outcome = trial(engine);
            output::print(outcome.as_ref().map_or_else(ToString::to_string, ToString::to_string))?;
            return Ok(outcome.is_err().into());
        }
        let trials: Vec<_> = Engine::ALL.iter().map(|&engine| (engine, apart(engine))).collect();
        let ((_, auto), engines) = trials.split_first().expect("`Auto` comes first");
        let describe = |(engine, outcome): &(Engine, Result<Engine, String>)| {
            let problem = outcome.as_ref().err();
            let fix = problem.map(|problem| fix(*engine, problem, auto.as_ref().ok()));
            json!({ "name": engine.name(), "works": outcome.is_ok(), "problem": problem, "fix": fix })
        };
        let report = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "cpu": std::env::consts::ARCH,
            "kernel": rustix::system::uname().release().to_string_lossy(),
            "engines": engines.iter().map(describe).collect::<Value>(),
            "auto": auto.as_ref().ok().map(|engine| engine.name()),
        });
        output::print(if self.json { output::json_line(&report) } else { for_people(&report) })?;
        Ok(auto.is_err().into())
    }
}

fn for_people(report: &Value) -> String {
    let text = |value: &Value| escaped(value.as_str().unwrap_or("unknown"));
    let [version, cpu, kernel] = ["version", "cpu", "kernel"].map(|key| text(&report[key]));
    let mut page = format!("Cofferdam {version}, on Linux {kernel}, {cpu}\n\n");
    for engine in report["engines"].as_array().into_iter().flatten() {
        let [name, problem, fix] = ["name", "problem", "fix"].map(|key| text(&engine[key]));
        page += &match engine["works"] == true {
            true => format!("{name:10} works\n"),
            false => {
                format!("{name:10} does not work\n{:10} why: {problem}\n{0:10} fix: {fix}\n", "")
            }
        };
    }
    page + &match report["auto"].as_str() {
        Some(engine) => format!("\nauto chooses {engine}.\n"),
        None => "\nauto finds no engine that works, so nothing can be run.\n".into(),
    }
}

/// Errors that have a remedy end with it, after a colon.
fn fix(engine: Engine, problem: &str, auto: Option<&Engine>) -> String {
    const VERBS: [&str; 7] = ["use", "raise", "lift", "let", "allow", "choose", "turn"];
    let mut clauses =
        problem.match_indices([':', ';', '.']).map(|(at, _)| problem[at + 1..].trim());
    let remedy = clauses.find(|rest| {
        rest.split_once(' ').is_some_and(|(first, _)| VERBS.contains(&&*first.to_lowercase()))
    });
    match (remedy, auto) {
        (Some(remedy), _) => remedy.into(),
        (None, Some(other)) if *other != engine => format!("use the {other} engine"),
        (None, _) => "try it outside any container, emulator or seccomp filter".into(),
    }
}

fn apart(engine: Engine) -> Result<Engine, String> {
    // With no `/proc`, the path that started this process serves.
    let as_started = |_| OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()).into();
    let program = std::env::current_exe().unwrap_or_else(as_started);
    let mut command = Command::new(Path::new(".").join(program));
    command.args(["doctor", "--trial", engine.name()]).stdin(Stdio::null());
    let output = command.output().map_err(|cause| format!("cannot start a trial: {cause}"))?;
    let said = String::from_utf8_lossy(&output.stdout).into_owned();
    match output.status.code() {
        Some(0) => said.parse().map_err(|_| said),
        Some(1) => Err(said),
        _ => Err(format!("the whole process ended ({})", output.status)),
    }
}

/// Loads, calls, crashes, hangs and calls again. Returns the engine that was used.
fn trial(engine: Engine) -> Result<Engine, Box<dyn std::error::Error>> {
    std::thread::spawn(|| {
        std::thread::sleep(PATIENCE);
        let _ = output::print(format!("it hung for {PATIENCE:?}"));
        std::process::exit(1);
    });
    let libc = Image::open_with("libc.so.6", &Policy::new().engine(engine))?;
    let strlen = libc.function::<fn(Ptr<u8>) -> usize>("strlen")?;
    let sleep = libc.function::<fn(u32) -> u32>("sleep")?;
    let mut domain = libc.spawn()?;
    let text = domain.copy_in_c_string("cofferdam")?;
    domain.checkpoint()?;
    let expect = |outcome: cofferdam::Result<usize>, expected| match outcome {
        outcome if outcome.as_ref().copied().map_err(|error| error.kind()) == expected => Ok(()),
        Ok(result) => Err(format!("a call gave {result}, not {expected:?}")),
        Err(error) => Err(error.to_string()),
    };

    expect(domain.call(&strlen, (text,)), Ok(9))?;
    domain.write(text, &0)?;
    expect(domain.call(&strlen, (Ptr::at(8),)), Err(ErrorKind::BadRead))?;
    expect(domain.call(&strlen, (text,)), Ok(9))?;
    domain.set_timeout(Some(Duration::from_millis(1)));
    expect(domain.call(&sleep, (3600,)).map(|left| left as usize), Err(ErrorKind::Timeout))?;
    domain.set_timeout(None);
    expect(domain.call(&strlen, (text,)), Ok(9))?;
    Ok(domain.engine())
}
