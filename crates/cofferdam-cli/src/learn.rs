//! Adding what `--learn` has found to a policy file.

use std::collections::BTreeSet;
use std::error::Error;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use cofferdam::Needs;
use cofferdam_options::{Key, Spec, Value as Setting};
use rustix::fs::FlockOperation;
use toml_edit::{Array, DocumentMut, Item, Value};

use crate::grants::Grants;
use crate::output::{Destination, say};

const HEADING: &str = "\
# What the runs so far needed. A directory stands for all that is below it, so read this before you use it.
version = 1
";

/// Adds a run's needs, and the options that came with `--learn`, to the file. Nothing in it is
/// removed.
pub fn save(mut to: Destination, needs: &Needs, given: &Grants) -> Result<(), String> {
    let path = to.path.canonicalize().or_else(|_| std::path::absolute(&to.path));
    let path = path.unwrap_or(to.path.clone());
    let directory = path.parent().unwrap_or(&path);
    let fresh = || add(String::new(), directory, needs, given).unwrap_or_default();
    if to.is_stream() {
        return to.write(&fresh());
    }
    let update = || -> Result<(), Box<dyn Error>> {
        // Other runs may be learning into the same file.
        let lock = File::open(directory)?;
        rustix::fs::flock(&lock, FlockOperation::LockExclusive)?;
        let (old, permissions) = match fs::read(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => (Vec::new(), None),
            old => (old?, Some(fs::metadata(&path)?.permissions())),
        };
        let old = encoding_rs::UTF_8.decode(&old).0.replace("\r\n", "\n").replace('\r', "\n");
        let mut file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(directory)?;
        permissions.into_iter().try_for_each(|it| file.as_file().set_permissions(it))?;
        file.write_all(add(old, directory, needs, given)?.as_bytes())?;
        Ok(file.persist(&path).map(drop)?)
    };
    update().map_err(|cause| {
        format!("cannot write {:?}: {cause}. This run needed:\n{}", to.path, fresh())
    })
}

fn add(
    old: String,
    directory: &Path,
    needs: &Needs,
    given: &Grants,
) -> Result<String, Box<dyn Error>> {
    let mut policy: DocumentMut = if old.trim().is_empty() { HEADING } else { &old }.parse()?;
    let mut given_paths = Vec::new();
    for (key, value) in &given.settings {
        let Spec { name, kind, .. } = *key.spec();
        let value: Value = match value {
            // `--learn` itself sets this. Only a run that uses the network needs it.
            Setting::On if *key == Key::AllowAll => continue,
            Setting::On => true.into(),
            Setting::Name(item) if kind.is_list() => {
                extend(&mut policy, name, [OsStr::new(item)].into_iter());
                continue;
            }
            Setting::Name(text) => (*text).into(),
            Setting::Size(bytes) => size(*bytes).into(),
            Setting::Time(time) => format!("{}s", time.as_secs_f64()).into(),
            Setting::Count(count) => count.to_string().into(),
            Setting::Path(path) => {
                given_paths.push((*key, path));
                continue;
            }
            Setting::Variable(..) => continue,
        };
        policy[name] = Item::Value(value);
    }
    if needs.network {
        policy[Key::AllowAll.spec().name] = toml_edit::value(true);
        say("it used the network, which a policy can grant only together with every file");
    }

    let paths = |wanted: Key, needed: &[PathBuf]| -> BTreeSet<_> {
        let given = given_paths.iter().filter(|(key, _)| *key == wanted).map(|(_, path)| *path);
        given.chain(needed).flat_map(std::path::absolute).collect()
    };
    let lists = [
        ("read", paths(Key::Read, &needs.read), &["read", "write"][..]),
        ("write", paths(Key::Write, &needs.write), &["write"]),
        ("hide", paths(Key::Hide, &[]), &[]),
    ];
    for (key, paths, covering) in lists {
        let granted: Vec<_> = covering
            .iter()
            .flat_map(|key| texts(&policy, key))
            .flat_map(|it| real(directory, it))
            .collect();
        let new = paths.iter().filter(|path| !granted.iter().any(|grant| path.starts_with(grant)));
        extend(&mut policy, key, new.map(|path| path.as_os_str()));
    }

    for (_, setting) in &given.settings {
        let Setting::Variable(name, value) = setting else { continue };
        match value {
            // A value that is passed on may be a secret, so only its name is kept.
            None => extend(&mut policy, "pass_env", [&**name].into_iter()),
            Some(value) => {
                if let Some((value, name)) = quoted(value).zip(name.to_str()) {
                    policy.entry("env").or_insert_with(toml_edit::table)[name] = Item::Value(value);
                }
            }
        }
    }
    Ok(policy.to_string())
}

fn size(bytes: u64) -> String {
    if bytes.is_multiple_of(1 << 20) { format!("{}M", bytes >> 20) } else { bytes.to_string() }
}

/// The strings of a list. A lone value stands for a list of one.
fn texts<'a>(policy: &'a DocumentMut, key: &str) -> Vec<&'a str> {
    let value = policy.get(key).and_then(Item::as_value);
    let items = value.and_then(Value::as_array).into_iter().flatten();
    items.chain(value).filter_map(Value::as_str).collect()
}

fn real(directory: &Path, written: &str) -> Option<PathBuf> {
    match Path::new(written).strip_prefix("~") {
        Ok(rest) => std::env::home_dir()?.join(rest).canonicalize().ok(),
        Err(_) => directory.join(written).canonicalize().ok(),
    }
}

/// Adds the items that a list lacks, one to a line.
fn extend<'a>(policy: &mut DocumentMut, key: &str, items: impl Iterator<Item = &'a OsStr>) {
    for text in items {
        let is_new = !texts(policy, key).iter().any(|old| text == *old);
        let Some(value) = is_new.then(|| quoted(text)).flatten() else { continue };
        let entry = policy.entry(key).or_insert_with(|| Item::Value(Array::new().into()));
        if let Some(lone) = entry.as_str().map(String::from) {
            let decor = entry.as_value().map(|value| value.decor().clone()).unwrap_or_default();
            let mut list = Array::from_iter([Value::from(lone).decorated("\n    ", "")]);
            *list.decor_mut() = decor;
            *entry = Item::Value(list.into());
        }
        let Some(list) = entry.as_array_mut() else { continue };
        // A comment after the last item stays with that item.
        let after_last = list.trailing().as_str().unwrap_or_default().trim_end().to_owned();
        list.push_formatted(value.decorated(after_last + "\n    ", ""));
        list.set_trailing_comma(true);
        list.set_trailing("\n");
    }
}

/// A TOML string. The guest chose its files' names, so each character that does not show is spelled
/// out.
fn quoted(text: &OsStr) -> Option<Value> {
    let Some(text) = text.to_str() else {
        say(format_args!("left out {text:?}, since a policy file holds only UTF-8"));
        return None;
    };
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if c == '\'' || c.escape_debug().len() == 1 => c.to_string(),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>()).parse().ok()
}
