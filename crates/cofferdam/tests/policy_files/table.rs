//! `Policy`, its files, the nesting check and the manual agree with the option table.

use std::collections::BTreeSet;

use cofferdam::embed::{Interface, PolicyExt};
use cofferdam::{Engine, Policy};
use cofferdam_options::{ENGINES, Kind, Nesting, Spec, TABLE, Value};

use crate::{assert_same, sample};

/// A value that no option has by default, as text and in TOML. `None` if the kind has no such form.
fn example(kind: Kind) -> Option<(Value, String)> {
    let text = match kind {
        Kind::Flag => return Some((Value::On, "true".into())),
        Kind::Variables => return Some((kind.parse("A=b").unwrap(), "{ A = 'b' }".into())),
        Kind::Budget | Kind::Object => return None,
        Kind::Engine => "process",
        Kind::Presets => "fonts",
        Kind::Paths | Kind::Directory => "/usr",
        Kind::VariableNames => "CARGO_PKG_NAME",
        Kind::Size | Kind::Time | Kind::Count => "7",
    };
    Some((kind.parse(text).unwrap(), format!("'{text}'")))
}

fn with_example(spec: &Spec) -> Policy {
    Policy::new().set(spec.key, example(spec.kind).unwrap().0).unwrap()
}

#[test]
fn each_option_sets_something_of_its_own_and_a_file_sets_the_same() {
    let mut seen = BTreeSet::from([format!("{:?}", Policy::new())]);
    for spec in TABLE {
        let Some((_, toml)) = example(spec.kind) else { continue };
        let policy = with_example(spec);
        assert!(seen.insert(format!("{policy:?}")), "{}", spec.name);
        let read = Policy::from_toml(&format!("{} = {toml}", spec.name));
        match spec.in_files {
            true => assert_same(read, policy),
            false => assert!(read.unwrap_err().to_string().contains("unknown key")),
        }
    }
}

#[test]
fn a_new_policy_has_the_defaults() {
    for spec in TABLE {
        let default = spec.default.map(|text| spec.kind.parse(text).unwrap());
        assert_eq!(Policy::new().get(spec.key), default, "{}", spec.name);
    }
    let names = Engine::ALL.iter().map(|engine| format!("{engine:?}").to_lowercase());
    assert_eq!(names.collect::<Vec<_>>(), ENGINES);
}

#[test]
fn the_methods_of_policy_are_the_options() {
    let source = include_str!("../../../cofferdam-runtime/src/policy/mod.rs");
    let signatures = source.split("    pub fn ").skip(1).filter_map(|it| it.split_once('{'));
    let builders = signatures.filter(|(signature, _)| signature.ends_with("-> Self "));
    let names = builders.filter_map(|(signature, _)| Some(signature.split_once('(')?.0));
    let methods: BTreeSet<_> = names.filter(|name| !["new", "of"].contains(name)).collect();
    assert_eq!(methods, TABLE.iter().filter_map(|spec| spec.method).collect());
}

#[test]
fn each_option_nests_by_its_rule() {
    let new = Policy::new;
    new().check_within(&new()).unwrap();
    for spec in TABLE.iter().filter(|spec| spec.nesting != Nesting::Custom) {
        // The example is a grant or a precaution that is on, or a limit below the default.
        let (name, set) = (spec.name, with_example(spec));
        let inherited = new().within(&set).unwrap().get(spec.key);
        let (set_in_new, new_in_set) = (set.check_within(&new()), new().check_within(&set));
        let expected = match spec.nesting {
            Nesting::Grant(lack) => (Err(lack.into()), Ok(()), None),
            Nesting::Limit(lack) => (Ok(()), Err(lack.into()), set.get(spec.key)),
            _ => (Ok(()), Ok(()), set.get(spec.key)),
        };
        assert!(set.get(spec.key).is_some(), "{name}");
        assert_eq!((set_in_new, new_in_set, inherited), expected, "{name}");
    }
}

#[test]
fn the_manual_has_each_option() {
    let policy = include_str!("../../../../docs/policy.md");
    let [cli, python, sandbox] = [
        include_str!("../../../../docs/cli.md"),
        include_str!("../../../../docs/python.md"),
        include_str!("../../../../docs/sandbox.md"),
    ];
    for spec @ Spec { name, .. } in TABLE {
        let is_in_sample = |start: &String| sample().lines().any(|line| line.starts_with(start));
        let is_described = match spec.in_files {
            true => [format!("{name} ="), format!("[{name}]")].iter().any(is_in_sample),
            false => policy.contains(&format!("`{name}(")),
        };
        assert!(is_described, "policy.md lacks {name}");
        let flag = format!("`{}", Interface::Shell.option(name));
        assert!(spec.flag.is_none() || cli.contains(&flag), "cli.md lacks {name}");
        assert!(!spec.in_python || python.contains(&format!("`{name}`")), "python.md lacks {name}");
        let attribute = format!("`{name} = ");
        assert!(!spec.in_attribute || sandbox.contains(&attribute), "sandbox.md lacks {name}");
        if let (Kind::Size | Kind::Count, Some(default)) = (spec.kind, spec.default) {
            let row = format!("| `{name}` | {default} |");
            assert!(policy.replace(',', "").contains(&row), "policy.md lacks {row}");
        }
    }
}
