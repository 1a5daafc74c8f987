//! `--json`, and `cofferdam check`.

use serde_json::{Value, json};
use testkit::engine;

use crate::harness::{COFFERDAM, Place, Ran, build, run};

/// An escape sequence, its one-character form, a change of direction and a new line.
const NASTY: &str = "/no/\x1b[31m\u{9b}\u{202e}\nsuch";

#[track_caller]
fn last_line(text: &str) -> Value {
    let line = text.lines().last().unwrap();
    assert!(line.bytes().all(|byte| (b' '..=b'~').contains(&byte)), "{line:?}");
    serde_json::from_str(line).unwrap()
}

#[test]
fn a_run_is_reported_on_the_last_line_or_in_a_file() {
    let ran = run("--json", &["sh", "-c", "printf unfinished >&2; exit 3"]);
    let report = last_line(&ran.stderr);
    assert_eq!((ran.status, &report["status"], &report["error"]), (3, &json!(3), &Value::Null));

    let place = Place::new().file(&NASTY[1..], "");
    let path = place.at(&NASTY[1..]).canonicalize().unwrap();
    let report = last_line(&place.run("--json", &["cat", &NASTY[1..]]).stderr);
    let refusal = &report["refusals"][0];
    assert_eq!(
        json!([report["error"]["kind"], refusal["kind"], refusal["path"]]),
        json!(["Refused", "read", path])
    );

    place.run("--json=report", &[&build("dies.c", &[]), "write"]).fails(139, "bad write");
    let report = last_line(&std::fs::read_to_string(place.at("report")).unwrap());
    let error = &report["error"];
    assert_eq!(
        json!([error["kind"], error["address"], error["signal"]]),
        json!(["BadWrite", "0x8", 11])
    );
    assert!(error["backtrace"][0].as_str().unwrap().starts_with("main"), "{report}");

    let report = last_line(&run("--json", &["no-such-command"]).stderr);
    assert_eq!(json!([report["status"], report["error"]["kind"]]), json!([127, "NotFound"]));
}

fn check(arguments: &[&str]) -> Ran {
    Place::new().native(&[&[COFFERDAM, "check", "--engine", engine().name()], arguments].concat())
}

#[test]
fn check_lists_what_a_library_pulls_in() {
    let ran = check(&["libpng16.so.16"]);
    assert!(ran.stdout.starts_with(&format!("libpng16.so.16 loads, on the {} engine", engine())));
    for name in ["/libpng16.so.16", "/libz.so.1", "/libc.so.6", "may open files (fopen"] {
        assert!(ran.status == 0 && ran.stdout.contains(name), "{name}: {ran:#?}");
    }
    assert!(!ran.stdout.contains("Instructions"), "{}", ran.stdout);
}

#[test]
fn check_finds_refusals_needs_and_instructions() {
    let library = build("curious.c", &["-shared", "-fPIC"]);
    let report = last_line(&check(&[&library, "--json"]).stdout);
    let refused = |report: &Value| {
        let all = report["refusals"].as_array().unwrap().iter().filter(|it| it["kind"] == "read");
        all.map(|it| it["path"].clone()).collect::<Value>()
    };
    assert_eq!(refused(&report), json!(["/etc/passwd"]));
    assert_eq!(report["loads"], false);

    let report = last_line(&check(&[&library, "--json", "--read", "/etc/passwd"]).stdout);
    assert_eq!(refused(&report), json!([]));
    let file =
        report["files"].as_array().unwrap().iter().find(|it| it["path"] == *library).unwrap();
    let functions: Value =
        file["needs"].as_array().unwrap().iter().map(|it| it["functions"].clone()).collect();
    assert_eq!(functions, json!([["fopen"], ["getenv"], ["fork"]]));
    match &file["refused_instructions"].as_array().unwrap()[..] {
        [found] => assert_eq!(json!([found["name"], found["count"]]), json!(["xend", 2])),
        none => assert!(none.is_empty() && engine() != cofferdam::Engine::Translate),
    }
}

#[test]
fn check_escapes_what_a_library_chose_and_says_why_it_does_not_load() {
    let library = std::fs::read(build("curious.c", &["-shared", "-fPIC"])).unwrap();
    let place = Place::new().file(&NASTY[1..], library).file("text.so", "hello");
    let path = |name| place.at(name).into_os_string().into_string().unwrap();
    for (arguments, status, words) in [
        (&[&*path(&NASTY[1..])][..], 1, "--read /etc/passwd"),
        (&[&path(&NASTY[1..]), "--preset", "users"], 0, "Refused while it loaded"),
        (&[&path(&NASTY[1..]), "--env", "CRASH=1"], 1, "does not load"),
        (&[&path("text.so")], 1, "not an ELF"),
        (&["libnothing.so.9"], 1, "no library has that name"),
    ] {
        let ran = check(arguments);
        assert!(ran.status == status && ran.stdout.contains(words), "{ran:#?}");
        assert!(ran.stdout.is_ascii() && !ran.stdout.contains('\x1b'), "{ran:#?}");
        assert!(!ran.stdout.contains("\nsuch"), "{ran:#?}");
    }
    assert_eq!(last_line(&check(&["--json", "libnothing.so.9"]).stdout)["loads"], false);
}

#[test]
fn a_profiler_gets_the_names_of_translated_code() {
    let mut command = Place::new().confined("", &["true"]);
    let mut child = command.current_dir("/").env("COFFERDAM_PERF_MAP", "1").spawn().unwrap();
    let path = format!("/tmp/perf-{}.map", child.id());
    assert!(child.wait().unwrap().success());
    let map = std::fs::read_to_string(&path).unwrap_or_default();
    let _ = std::fs::remove_file(path);
    let is_named = map.lines().any(|line| line.contains(" exit+0x0 (libc.so"));
    assert_eq!(is_named, engine() == cofferdam::Engine::Translate, "{map}");
}
