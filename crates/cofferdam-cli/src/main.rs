//! The `cofferdam` command.

mod bindgen;
mod cache;
mod check;
mod doctor;
mod forward;
mod grants;
mod learn;
mod manual;
mod output;
mod run;
mod status;

use std::process::ExitCode;

use clap::Parser;

/// Runs unmodified native code in an isolated domain
#[derive(Parser)]
#[command(name = "cofferdam", version)]
enum Command {
    Run(run::Run),
    Check(check::Check),
    Doctor(doctor::Doctor),
    Cache(cache::Cache),
    Bindgen(bindgen::Bindgen),
    /// Prints a script that completes this command's arguments in a shell
    Completions {
        /// The shell that is to read it
        shell: clap_complete::Shell,
    },
    /// Prints the manual page: read it with `cofferdam man | man -l -`
    Man,
}

/// A command's exit status, or what kept it from doing its job.
type Ending = Result<u8, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    cofferdam::embed::Interface::Shell.adopt();
    let ending = match Command::try_parse() {
        Ok(Command::Run(run)) => run.execute(),
        Ok(Command::Check(check)) => check.execute(),
        Ok(Command::Doctor(doctor)) => doctor.execute(),
        Ok(Command::Cache(cache)) => cache.execute(),
        Ok(Command::Bindgen(bindgen)) => bindgen.execute(),
        Ok(Command::Completions { shell }) => manual::completions(shell),
        Ok(Command::Man) => manual::page(),
        Err(message) => {
            let _ = message.print();
            Ok(if message.use_stderr() { status::OUR_ERROR } else { 0 })
        }
    };
    ExitCode::from(ending.unwrap_or_else(|problem| {
        output::say(problem);
        status::OUR_ERROR
    }))
}
