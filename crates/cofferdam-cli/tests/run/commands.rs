//! The commands that have no engine to choose.

use cofferdam::{Engine, Image, Policy};
use serde_json::Value;
use testkit::needs;

use crate::harness::{COFFERDAM, Place, Ran};

/// Runs a line of shell, in which `$0` is the command.
fn shell(place: &Place, line: &str) -> Ran {
    place.native(&["bash", "-c", line, COFFERDAM])
}

fn diagnosis(limit: &str) -> (i32, Value) {
    let ran = shell(&Place::new(), &format!("{limit}\n\"$0\" doctor --json"));
    (ran.status, serde_json::from_str(&ran.stdout).unwrap())
}

#[test]
fn doctor_and_check_need_no_proc() {
    needs::mount_namespaces();
    let without = |line: &str| {
        let script = format!("mount -t tmpfs none /proc && {line}");
        Place::new().native(&[
            "unshare",
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            &script,
            COFFERDAM,
        ])
    };
    let ran = without("cd \"${0%/*}\" && ./cofferdam doctor --json");
    assert_eq!((ran.status, serde_json::from_str(&ran.stdout).unwrap()), diagnosis(""));
    assert_eq!(without("\"$0\" check libz.so.1").status, 0);
}

#[test]
fn doctor_agrees_with_what_works() {
    let (status, report) = diagnosis("");
    let load = |engine| Image::open_with("libc.so.6", &Policy::new().engine(engine));
    assert_eq!(
        (status, report["auto"].as_str()),
        (0, Some(load(Engine::Auto).unwrap().engine().name()))
    );
    let engines = report["engines"].as_array().unwrap();
    assert_eq!(engines.len(), Engine::ALL.len() - 1);
    for each in engines {
        let works = load(each["name"].as_str().unwrap().parse().unwrap()).is_ok();
        assert_eq!((each["works"] == true, each["fix"].is_null()), (works, works), "{each}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn doctor_names_a_limit_and_what_auto_does_about_it() {
    let ran = shell(&Place::new(), "ulimit -v 2000000; \"$0\" doctor");
    for words in [
        "translate  does not work",
        "fix: lift `ulimit -v`",
        "process    works",
        "auto chooses process",
    ] {
        assert!(ran.status == 0 && ran.stdout.contains(words), "{words}: {ran:#?}");
    }
}

#[test]
fn doctor_fails_when_nothing_works() {
    let (status, report) = diagnosis("ulimit -f 100");
    assert_eq!((status, &report["auto"]), (1, &Value::Null));
    assert!(
        report["engines"][2]["fix"].as_str().unwrap().starts_with("lift `ulimit -f`"),
        "{report}"
    );
}

#[test]
fn bindgen_writes_code_and_lists_what_it_skipped() {
    let header = "#define TWICE(x) (2 * (x))\nWIDE add(WIDE left, int right);";
    let place = Place::new().file("sum.h", header);
    let bindgen = |rest| shell(&place, &format!("\"$0\" bindgen sum.h --library libsum.so {rest}"));
    let ran = bindgen("--lang rust -- -DWIDE=long");
    ran.fails(0, "skipped TWICE: it is a macro with parameters");
    assert!(
        ran.stdout
            .contains("fn add(&self, domain: &mut Domain, left: i64, right: i32) -> Result<i64>")
    );

    assert_eq!(bindgen("--lang c -o wrapped.h -- -DWIDE=long").stdout, "");
    assert!(std::fs::read_to_string(place.at("wrapped.h")).unwrap().contains("sandboxed_add("));
    bindgen("").fails(125, "sum.h:2:");
    bindgen("--lang c -o ./sum.h -- -DWIDE=long").fails(125, "one of the headers that were read");
    assert_eq!(std::fs::read_to_string(place.at("sum.h")).unwrap(), header);
}

#[test]
fn completions_complete() {
    let line =
        "source <(\"$0\" completions bash); COMP_WORDS=(cofferdam run --engine pro) COMP_CWORD=3
        _cofferdam cofferdam pro --engine; echo \"${COMPREPLY[@]}\"";
    shell(&Place::new(), line).prints("process\n");
    for other in ["zsh", "fish"] {
        let ran = Place::new().native(&[COFFERDAM, "completions", other]);
        assert!(ran.status == 0 && ran.stdout.contains("dangerously-allow-all"), "{ran:#?}");
    }
}

#[test]
fn the_manual_page_and_the_docs_have_every_option() {
    let (place, docs) = (
        Place::new(),
        [include_str!("../../../../docs/cli.md"), include_str!("../../../../docs/bindgen.md")]
            .concat(),
    );
    let page = place.native(&[COFFERDAM, "man"]).stdout.replace("\\-", "-");
    assert!(page.contains(".TH cofferdam 1") && page.contains("124    the time ran out"), "{page}");
    for command in ["run", "check", "doctor", "bindgen"] {
        let help = place.native(&[COFFERDAM, command, "--help"]).stdout;
        let words = help.split(|c: char| c != '-' && !c.is_alphabetic());
        for option in words.filter(|word| word.starts_with("--") && *word != "--help") {
            assert!(page.contains(option) && docs.contains(option), "{command} {option}");
        }
    }
}

#[test]
fn the_first_sample_in_the_manual_runs() {
    let (_, sample) = include_str!("../../../../docs/cli.md").split_once("```sh\n").unwrap();
    let lines = sample.lines().map_while(|line| (line != "```").then_some(line));
    let runs: Vec<_> =
        lines.filter_map(|line| line.strip_prefix("target/release/cofferdam")).collect();
    let place = Place::new().file("LICENSE-MIT", "text");
    let script: String =
        runs.iter().map(|rest| format!("\"$0\"{} &&", rest.replace("/tmp/", ""))).collect();
    // A debug build on a busy machine can miss the sample's deadline.
    let script = script.replace("--timeout 2s", "--timeout 5m");
    shell(&place, &format!("{script} gunzip <licence.gz")).prints("42\ntext");
}
