//! `cofferdam run`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;

use clap::Args;
use cofferdam::{Outcome, Program, Recorder, Refusal};
use cofferdam_options::{Key, Value};
use serde_json::json;

use crate::grants::Grants;
use crate::output::{self, Destination, say};
use crate::{Ending, forward, learn, status};

// Whole programs expect more room than the library's defaults give.
const MAX_DESCRIPTORS: usize = 1024;
const MAX_MAPPINGS: usize = 32 << 10;
const MAX_THREADS: usize = 1024;

/// How many refusals a hint lists.
const MAX_HINTS: usize = 5;

const EXIT_STATUSES: &str = "\
The exit status is the program's, or:
  124    the time ran out
  125    it exited with 0 after a refusal; or Cofferdam itself failed, or was used wrongly
  126    the program cannot be run
  127    the program was not found
  128+N  signal N ended the program: 139 is a bad access, and 141 a broken pipe
  137    the program crashed after it was refused memory";

/// Runs a program with the distribution's own files, and nothing else unless it is granted here
#[derive(Args)]
#[command(after_help = EXIT_STATUSES)]
pub struct Run {
    #[command(flatten)]
    grants: Grants,

    /// Trust it with every file and the network, and add what it turns out to need to a policy file
    #[arg(long, value_name = "FILE", conflicts_with = "policy")]
    learn: Option<PathBuf>,

    /// Report how it ended as JSON: on the last line of standard error, or in a file
    #[arg(long, value_name = "FILE", require_equals = true)]
    json: Option<Option<PathBuf>>,

    /// The program, found on PATH, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    #[arg(value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

impl Run {
    pub fn execute(mut self) -> Ending {
        let learnt = self.learn.as_deref().map(Destination::check).transpose()?;
        let report = self.json.clone().flatten().as_deref().map(Destination::check).transpose()?;
        self.grants.settings.extend(learnt.is_some().then_some((Key::AllowAll, Value::On)));
        self.grants
            .files
            .extend(self.learn.clone().filter(|path| path.is_file() && !path.starts_with("/dev")));
        let mut program =
            Program::new(&self.command[0]).args(&self.command[1..]).take_over_process();
        forward::signals_to(program.signaller()?)
            .map_err(|cause| format!("cannot pass on signals: {cause}"))?;

        let recorder = Recorder::new();
        let named = self.command[1..].iter().filter_map(|argument| named_descriptor(argument));
        let ending = self.grants.policy(|policy| {
            let policy =
                named.fold(policy, |policy, (number, file)| policy.descriptor(number, file));
            let policy = self.learn.iter().fold(policy, |policy, _| policy.recorded_by(&recorder));
            policy
                .max_descriptors(MAX_DESCRIPTORS)
                .max_mappings(MAX_MAPPINGS)
                .max_threads(MAX_THREADS)
        });
        let ending = match ending {
            Ok(policy) => program.run(&policy).map_err(|error| (status::of(&error), error)),
            Err(error) => Err((status::OUR_ERROR, error)),
        };

        let has_run = ending.as_ref().err().is_none_or(|(_, error)| error.kind().ends_call());
        if let Some(to) = learnt.filter(|_| has_run) {
            learn::save(to, &recorder.needs(), &self.grants)?;
        }
        self.report(&ending, report)
    }

    fn report(
        &self,
        ending: &Result<Outcome, (u8, cofferdam::Error)>,
        to: Option<Destination>,
    ) -> Ending {
        let (status, error, refusals, children) = match ending {
            Ok(it) => (it.status as u8, None, &*it.refusals, &*it.child_reports),
            Err((status, it)) => (*status, Some(it), it.refusals(), it.child_reports()),
        };
        let json = || {
            let (error, refusals) =
                (error.map(output::error_json), output::refusals_json(refusals));
            let children = Vec::from_iter(children.iter().map(|child| output::error_json(child)));
            output::json_line(
                &json!({ "status": status, "error": error, "refusals": refusals, "children": children }),
            )
        };
        if self.json != Some(None) && !error.is_some_and(status::needs_report) {
            children.iter().for_each(|child| say(format_args!("{child}")));
        }
        let refused = |refusal| say(format_args!("refused {refusal}"));
        match (&self.json, error) {
            // The program may have left a line unfinished.
            (Some(None), _) => _ = io::stderr().write_all(format!("\n{}", json()).as_bytes()),
            (_, Some(error)) if status::needs_report(error) => say(format_args!("{error:#}")),
            (_, Some(error)) => error.missing_grants().iter().for_each(refused),
            // These refusals have most likely changed nothing, so only a person is told of them.
            (_, None) if status != 0 && io::stderr().is_terminal() => {
                refusals[refusals.len().saturating_sub(MAX_HINTS)..].iter().for_each(refused);
            }
            // A program that has met a limit and failed seldom says why.
            (_, None) if status != 0 => {
                let is_limit =
                    |it: &&Refusal| matches!(it, Refusal::Limit(_) | Refusal::AddressSpace);
                refusals.iter().filter(is_limit).for_each(refused);
            }
            _ => {}
        }
        to.into_iter().try_for_each(|mut to| to.write(&json()))?;
        Ok(status)
    }
}

/// The pipe that an argument such as `/dev/fd/63` names, which is how a shell passes `<(command)`.
fn named_descriptor(argument: &OsStr) -> Option<(u16, File)> {
    let number = argument.to_str()?.strip_prefix("/dev/fd/")?.parse().ok().filter(|&it| it > 2)?;
    std::fs::metadata(argument).ok().filter(|it| it.file_type().is_fifo())?;
    // The link's own mode shows which end this is.
    let writes = std::fs::symlink_metadata(argument).ok()?.permissions().mode() & 0o200 != 0;
    // The other end may be gone already, and must not be waited for.
    let flags = rustix::fs::OFlags::NONBLOCK;
    let file = File::options()
        .read(!writes)
        .write(writes)
        .custom_flags(flags.bits() as i32)
        .open(argument)
        .ok()?;
    rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::empty()).ok()?;
    Some((number, file))
}
