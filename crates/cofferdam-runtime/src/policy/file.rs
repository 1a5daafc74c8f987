//! Policies in TOML. The format is described in `docs/policy.md`.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use cofferdam_options::{Kind, Spec, TABLE, Value, quantity};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{OverBudget, Policy, PolicyExt};
use crate::{Error, ErrorKind, Result};

const VERSION: usize = 1;
const MAX_BYTES: usize = 4 << 20;

/// Keys that a file of version 1 may also use as the names of variables. Add each new key here, or a
/// file that has a variable of that name would no longer open.
const ALSO_VARIABLES: [&str; 7] = [
    "hide",
    "presets",
    "discard_output",
    "max_processes",
    "cpus",
    "core_directory",
    "execute_only_code",
];

const BUDGET_KEYS: [&str; 3] = ["faults", "period", "then"];

impl Policy {
    /// Reads a policy file. Relative paths in it start from the directory that holds it.
    ///
    /// A mistake is an [`InvalidInput`](ErrorKind::InvalidInput) error that names its line.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::new().with_file(path)
    }

    /// Reads the text of a policy file. Relative paths in it start from the working directory.
    ///
    /// ```
    /// let policy = cofferdam::Policy::from_toml(r#"
    ///     read = ["/usr/share"]
    ///     timeout = "2s"
    /// "#)?;
    /// # Ok::<(), cofferdam::Error>(())
    /// ```
    pub fn from_toml(text: &str) -> Result<Self> {
        Self::new().with_text(text, "the policy", Path::new(""))
    }

    /// Adds a policy file's grants to these. The limits that it sets replace these.
    pub fn with_file(self, path: impl AsRef<Path>) -> Result<Self> {
        let (path, name) = (path.as_ref(), path.as_ref().display().to_string());
        let unreadable = |cause: io::Error| {
            let is_missing = cause.kind() == io::ErrorKind::NotFound;
            let kind = if is_missing { ErrorKind::NotFound } else { ErrorKind::InvalidInput };
            Error::new(kind, format!("cannot read the policy {name}: {cause}"))
        };
        let text = read_text(path).map_err(unreadable)?;
        let absolute = std::path::absolute(path).map_err(unreadable)?;
        self.with_text(&text, &name, absolute.parent().unwrap_or(&absolute))
    }

    fn with_text(self, text: &str, name: &str, directory: &Path) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        apply(self, &text, directory).map_err(|Mistake { place, message }| {
            let line = 1 + text.bytes().take(place.start).filter(|&byte| byte == b'\n').count();
            Error::new(ErrorKind::InvalidInput, format!("{name}, line {line}: {message}"))
        })
    }
}

/// UTF-8, or UTF-16 with a byte-order mark, as some Windows tools save text.
fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_BYTES {
        return Err(io::Error::other("it is over 4 MiB: grant directories, not each file in them"));
    }
    let (text, encoding, has_errors) = encoding_rs::UTF_8.decode(&bytes);
    if has_errors {
        let before = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        let (line, name) = (before.split('\n').count(), encoding.name());
        return Err(io::Error::other(format!("line {line} is not {name}: save the file as UTF-8")));
    }
    Ok(text.into_owned())
}

struct Mistake {
    place: Range<usize>,
    message: String,
}

type Checked<T> = std::result::Result<T, Mistake>;

fn apply(mut policy: Policy, text: &str, directory: &Path) -> Checked<Policy> {
    let table = DeTable::parse(text).map_err(|error| bad_syntax(&error, text))?.into_inner();
    // First, since a later version will have keys that this one does not know.
    if let Some(value) = table.get("version") {
        let version = Setting { key: "version", place: value.span(), value };
        if version.quantity(quantity::count)? != VERSION {
            return Err(version.wrong(format!("this Cofferdam reads only version {VERSION}")));
        }
    }
    for setting in settings(&table).iter().filter(|setting| setting.key != "version") {
        let spec = Spec::named(setting.key).filter(|spec| spec.in_files);
        let spec = spec.ok_or_else(|| setting.unknown(&keys()))?;
        if spec.kind == Kind::Budget {
            policy = with_fault_budget(policy, setting)?;
            continue;
        }
        for value in setting.values(spec.kind, directory)? {
            policy = policy.set(spec.key, value).map_err(|why| setting.wrong(why))?;
        }
    }
    Ok(policy)
}

fn keys() -> Vec<&'static str> {
    let options = TABLE.iter().filter(|spec| spec.in_files).map(|spec| spec.name);
    ["version"].into_iter().chain(options).collect()
}

fn bad_syntax(error: &toml::de::Error, text: &str) -> Mistake {
    let place = error.span().unwrap_or_default();
    let start = text.get(..place.start).and_then(|before| before.rfind('\n')).map_or(0, |n| n + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    let hint = match line.split_once('=') {
        _ if line.contains(['“', '”', '‘', '’']) => ". Use straight quotes",
        _ if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) => ". Use plain spaces",
        Some((_, value)) if !value.contains(['"', '\'']) => {
            ". Paths, sizes and times go in quotes, as in memory = \"256M\""
        }
        _ => "",
    };
    Mistake { place, message: format!("{}{hint}", error.message().trim_end()) }
}

fn with_fault_budget(policy: Policy, budget: &Setting) -> Checked<Policy> {
    let (mut faults, mut period, mut then) = (None, None, None);
    for setting in settings(budget.table()?) {
        match setting.key {
            "faults" => faults = Some(setting.quantity(quantity::count)?),
            "period" => period = Some(setting.quantity(quantity::time)?),
            "then" => match setting.text()? {
                "reload" => then = Some(OverBudget::Reload),
                "refuse" => then = Some(OverBudget::Refuse),
                _ => return Err(setting.wrong("write \"reload\" or \"refuse\"")),
            },
            key if keys().contains(&key) => {
                return Err(setting.wrong("move the line above [fault_budget]"));
            }
            _ => return Err(setting.unknown(&BUDGET_KEYS)),
        }
    }
    match (faults, period, then) {
        (Some(faults), Some(period), Some(then)) => Ok(policy.fault_budget(faults, period, then)),
        _ => Err(budget.wrong("it needs all of faults, period and then")),
    }
}

/// A key with its value, or with one item of its list.
struct Setting<'a> {
    key: &'a str,
    place: Range<usize>,
    value: &'a Spanned<DeValue<'a>>,
}

/// A table's settings in the order of the file, so that the first mistake is the one reported.
fn settings<'a>(table: &'a DeTable<'a>) -> Vec<Setting<'a>> {
    let all =
        table.iter().map(|(key, value)| Setting { key: key.get_ref(), place: key.span(), value });
    let mut all: Vec<_> = all.collect();
    all.sort_by_key(|setting| setting.place.start);
    all
}

impl<'a> Setting<'a> {
    fn wrong(&self, why: impl std::fmt::Display) -> Mistake {
        Mistake { place: self.place.clone(), message: format!("{}: {why}", self.key) }
    }

    fn unknown(&self, known: &[&str]) -> Mistake {
        let message = format!("unknown key {:?}. The keys are {}", self.key, known.join(", "));
        Mistake { place: self.place.clone(), message }
    }

    fn text(&self) -> Checked<&'a str> {
        let text =
            self.value.get_ref().as_str().ok_or_else(|| self.wrong("write text in quotes"))?;
        if text.contains('\0') { Err(self.wrong("it cannot hold a NUL")) } else { Ok(text) }
    }

    fn flag(&self) -> Checked<bool> {
        self.value.get_ref().as_bool().ok_or_else(|| self.wrong("write true or false, unquoted"))
    }

    fn table(&self) -> Checked<&'a DeTable<'a>> {
        let why = || self.wrong(format!("write a heading [{}], with its keys below", self.key));
        self.value.get_ref().as_table().ok_or_else(why)
    }

    /// The items of a list. A lone value stands for a list of one.
    fn items(&self) -> Vec<Self> {
        let item = |value: &'a Spanned<_>| Self { key: self.key, place: value.span(), value };
        match self.value.get_ref().as_array() {
            Some(list) => list.iter().map(item).collect(),
            None => vec![item(self.value)],
        }
    }

    /// The values of an option of this kind. A flag that is false has none.
    fn values(&self, kind: Kind, directory: &Path) -> Checked<Vec<Value>> {
        let parse = |item: &Self, text: &str| kind.parse(text).map_err(|why| item.wrong(why));
        let item = |item: &Self| match kind {
            Kind::Paths | Kind::Directory => item.path(directory).map(Value::Path),
            Kind::VariableNames => parse(item, item.variable_name(item.text()?)?),
            Kind::Size | Kind::Time | Kind::Count => parse(item, &item.numeral()),
            _ => parse(item, item.text()?),
        };
        match kind {
            Kind::Flag => Ok(Vec::from_iter(self.flag()?.then_some(Value::On))),
            Kind::Variables => settings(self.table()?).iter().map(Self::variable).collect(),
            _ if kind.is_list() => self.items().iter().map(item).collect(),
            _ => Ok(vec![item(self)?]),
        }
    }

    fn variable(&self) -> Checked<Value> {
        // In TOML, all that follows a table's heading belongs to that table.
        let may_be_meant = ALSO_VARIABLES.contains(&self.key) && self.text().is_ok();
        if keys().contains(&self.key) && !may_be_meant {
            return Err(self.wrong("this would set a variable: move the line above [env]"));
        }
        Ok(Value::Variable(self.variable_name(self.key)?.into(), Some(self.text()?.into())))
    }

    fn path(&self, directory: &Path) -> Checked<PathBuf> {
        let path = Path::new(self.text()?);
        match path.strip_prefix("~") {
            Ok(rest) => {
                let home = std::env::var_os("HOME").filter(|home| !home.is_empty());
                Ok(Path::new(&home.ok_or_else(|| self.wrong("~ needs HOME to be set"))?).join(rest))
            }
            Err(_) if path.as_os_str().is_empty() => Err(self.wrong("a path cannot be empty")),
            Err(_) => Ok(directory.join(path)),
        }
    }

    fn variable_name<'n>(&self, name: &'n str) -> Checked<&'n str> {
        match name.is_empty() || name.contains(['=', '\0']) {
            true => Err(self.wrong(format!("{name:?} cannot be the name of a variable"))),
            false => Ok(name),
        }
    }

    /// A number with no quotes, or any text, as the readers of quantities take it.
    fn numeral(&self) -> String {
        match self.value.get_ref() {
            DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
                .map_or_else(|_| number.as_str().into(), |number| number.to_string()),
            DeValue::Float(number) => number.as_str().into(),
            other => other.as_str().unwrap_or_default().into(),
        }
    }

    fn quantity<T>(&self, read: fn(&str) -> std::result::Result<T, String>) -> Checked<T> {
        read(&self.numeral()).map_err(|why| self.wrong(why))
    }
}
