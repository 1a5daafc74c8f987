//! The options that make up a policy. All but `--policy` come from the option table.

use std::path::PathBuf;

use clap::builder::{OsStringValueParser, PathBufValueParser, PossibleValuesParser};
use clap::builder::{TypedValueParser, ValueParser};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, ValueHint};
use cofferdam::embed::PolicyExt;
use cofferdam::{Error, ErrorKind, Policy};
use cofferdam_options::{Key, Kind, Spec, TABLE, Value};

pub struct Grants {
    /// The policy files to start from.
    pub files: Vec<PathBuf>,
    /// The options that were given, in the order of the table.
    pub settings: Vec<(Key, Value)>,
}

impl Grants {
    /// `defaults` sets what neither a file nor an option does.
    pub fn policy(&self, defaults: impl FnOnce(Policy) -> Policy) -> cofferdam::Result<Policy> {
        let policy = self.files.iter().try_fold(defaults(Policy::new()), Policy::with_file)?;
        let mut settings = self.settings.iter().cloned();
        let policy = settings.try_fold(policy, |policy, (key, value)| policy.set(key, value));
        policy.map_err(|why| Error::new(ErrorKind::InvalidInput, why))
    }
}

impl Args for Grants {
    fn augment_args(command: Command) -> Command {
        let files = Arg::new("policy")
            .long("policy")
            .value_name("FILE")
            .value_parser(PathBufValueParser::new())
            .action(ArgAction::Append)
            .help(
                "Start from a policy file: other options add to its grants and replace its limits",
            );
        command.arg(files).args(TABLE.iter().filter_map(argument))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Grants {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut settings = Vec::new();
        for spec in TABLE.iter().filter(|spec| spec.flag.is_some()) {
            if spec.kind != Kind::Flag {
                let values = matches.get_many::<Value>(spec.name).into_iter().flatten();
                settings.extend(values.map(|value| (spec.key, value.clone())));
            } else if matches.get_flag(spec.name) {
                settings.push((spec.key, Value::On));
            }
        }
        let files = matches.get_many("policy").into_iter().flatten().cloned().collect();
        Ok(Self { files, settings })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}

fn argument(spec: &Spec) -> Option<Arg> {
    let default = spec.default.map(|text| format!(" [default: {text}]")).unwrap_or_default();
    let arg = Arg::new(spec.name)
        .long(spec.flag?)
        .aliases((spec.key == Key::ScratchDirectory).then_some("scratch-directory"))
        .help(format!("{}{default}", spec.help));
    let arg = match spec.kind {
        Kind::Flag => return Some(arg.action(ArgAction::SetTrue)),
        Kind::Engine => arg.value_name("E"),
        Kind::Presets => arg.value_name("NAME").value_delimiter(','),
        Kind::Paths => arg.value_name("PATH").value_hint(ValueHint::AnyPath),
        Kind::Directory => arg.value_name("DIR").value_hint(ValueHint::DirPath),
        Kind::Variables => arg.value_name("NAME[=VALUE]"),
        // A negative number then gets the parser's advice, and is not taken for an option.
        Kind::Size => arg.value_name("SIZE").allow_hyphen_values(true),
        Kind::Time => arg.value_name("TIME").allow_hyphen_values(true),
        _ => arg.value_name("VALUE"),
    };
    let action = if spec.kind.is_list() { ArgAction::Append } else { ArgAction::Set };
    Some(arg.action(action).value_parser(parser(spec.kind)))
}

fn parser(kind: Kind) -> ValueParser {
    match kind {
        Kind::Paths => PathBufValueParser::new().map(Value::Path).into(),
        Kind::Engine | Kind::Presets => {
            PossibleValuesParser::new(kind.choices()).try_map(move |name| kind.parse(name)).into()
        }
        _ => OsStringValueParser::new().try_map(move |text| kind.parse(text)).into(),
    }
}
