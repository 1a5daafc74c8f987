//! Policy files, and learning them.

use std::fs;

use crate::harness::{PYTHON, Place, finish};

#[test]
fn a_file_grants_from_its_own_directory_and_options_add_to_it() {
    let policy =
        "\u{feff}read = ['my data']\r\ntimeout = '1 h'\r\n[env]\r\nA = 'file'\r\nB = 'file'";
    let place = Place::new().file("etc/p.toml", policy).file("etc/my data/a", "a").file("b", "b");
    let both = ["cat", "etc/my data/a", "b"];
    place.run("--policy etc/p.toml", &both).fails(1, "b: No such file");
    place.run("--policy etc/p.toml --read b", &both).prints("ab");
    place.run("--env B=option --policy etc/p.toml", &["env"]).prints("A=file\nB=option\n");
    place.run("--policy etc/p.toml --timeout 1s", &["sleep", "600"]).fails(124, "after 1s");
}

#[test]
fn a_mistake_in_a_file_runs_nothing() {
    let place = Place::new().file("p.toml", "version = 1\n\"\\u001b[2Jraed\" = []");
    let ran = place.run("--policy p.toml", &["echo", "ran"]);
    ran.fails(125, "p.toml, line 2: unknown key");
    assert!(ran.stdout.is_empty() && !ran.stderr.contains('\x1b'));
    place.run("--policy missing.toml", &["true"]).fails(125, "cannot read the policy missing.toml");
    place.run("--learn no/p.toml", &["true"]).fails(125, "a directory that exists");
    place.run("--learn p.toml --policy p.toml", &["true"]).fails(125, "cannot be used with");
    place.run("--learn p.toml", &["true"]).fails(125, "p.toml, line 2");
    place.run("--learn new.toml", &["no-such-command"]).fails(127, "not found");
    assert!(fs::read_to_string(place.at("p.toml")).unwrap().contains("raed"));
}

/// The lines of the learned policy that name something in the working directory.
fn learned_here(place: &Place) -> Vec<String> {
    let here = place.at("").canonicalize().unwrap().display().to_string();
    let text = fs::read_to_string(place.at("p.toml")).unwrap();
    let lines = text.lines().filter(|line| line.contains(&here) || line.ends_with('['));
    lines.map(|line| line.trim().replace(&here, ".")).collect()
}

#[test]
fn a_learned_policy_allows_that_run_and_no_more() {
    let script = r#"
import json, os, sqlite3, tempfile
print(json.load(open('in put/"a"\n.json')), os.listdir('listed'), os.path.exists('absent'))
open('out/result', 'w').write('done')
os.makedirs('made/deep/deeper', exist_ok=True)
with tempfile.NamedTemporaryFile(dir='work') as file: print(sqlite3.connect(file.name).execute('select 1').fetchall())
"#;
    let place = (Place::new().file("in put/\"a\"\n.json", "[1]").file("in put/secret", ""))
        .file("listed/x", "")
        .file("out/other", "")
        .file("made/x", "")
        .file("work/x", "");
    let (command, printed) = ([PYTHON, "-I", "-B", "-c", script], "[1] ['x'] False\n[(1,)]\n");
    place.run("--learn p.toml", &command).prints(printed);
    assert!(
        !fs::read_to_string(place.at("p.toml")).unwrap().contains("json/decoder"),
        "it needs no grant"
    );
    let expected = [
        "read = [",
        r#""./in put/\"a\"\U0000000a.json","#,
        r#""./listed","#,
        "write = [",
        r#""./made","#,
        r#""./out/result","#,
        r#""./work","#,
    ];
    assert_eq!(learned_here(&place), expected);

    fs::remove_file(place.at("out/result")).and(fs::remove_dir_all(place.at("made/deep"))).unwrap();
    place.run("--policy p.toml", &command).prints(printed);
    place.run("--policy p.toml", &["cat", "in put/secret"]).fails(1, "No such file");
    place.run("--policy p.toml", &["touch", "out/other"]).fails(1, "Permission denied");
}

#[test]
fn options_are_learned_but_not_the_values_that_are_passed_on() {
    let place = Place::new();
    let mut learning =
        place.confined("--learn p.toml --env TOKEN --env A=b --memory 64M", &["env"]);
    finish(learning.env("TOKEN", "secret")).prints("A=b\nTOKEN=secret\n");
    let text = fs::read_to_string(place.at("p.toml")).unwrap();
    assert!(text.contains("memory = \"64M\"") && !text.contains("secret"), "{text}");
    finish(place.confined("--policy p.toml", &["env"]).env("TOKEN", "new"))
        .prints("A=b\nTOKEN=new\n");
}

#[test]
fn a_crowd_of_files_is_learned_as_its_directory() {
    let names: Vec<_> = (0..300).map(|n| format!("many/{}/{n}", n % 100)).collect();
    let place = names.iter().fold(Place::new().file("few/a", "a"), |place, it| place.file(it, ""));
    let command: Vec<_> =
        ["cat", "few/a"].into_iter().chain(names.iter().map(|it| &**it)).collect();
    place.run("--learn p.toml", &command).prints("a");
    assert_eq!(learned_here(&place), ["read = [", "\"./few/a\",", "\"./many\","]);
    place.run("--policy p.toml", &command).prints("a");
}

#[test]
fn learning_follows_an_exec_and_warns_of_the_network() {
    let (place, command) = (Place::new(), ["env", "perl", "-e", "print socket(S, 2, 1, 0)"]);
    let ran = place.run("--env PATH --learn p.toml", &command);
    ran.fails(0, "it used the network");
    place.run("--policy p.toml", &command).prints("1");

    let place = place.executable("own", "#!/bin/sh\necho again");
    place.run("", &["env", "./own"]).fails(127, "--read");
    place.run("--learn q.toml", &["env", "./own"]).prints("again\n");
    place.run("--policy q.toml", &["env", "./own"]).prints("again\n");
}

#[test]
fn learning_adds_to_a_file_however_it_was_saved_and_keeps_what_is_there() {
    let text = "# Mine.\nread = 'a' # the first\nhide = [\n  'x', # secret\n]\n[env]\nK = 'v'\n";
    let wide: Vec<_> =
        "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    for saved in [text.into(), format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(), wide]
    {
        let place = Place::new().file("p.toml", saved).file("a", "a").file("b", "b").file("c", "c");
        place.run("--learn p.toml --hide y", &["cat", "a", "b"]).prints("ab");
        place.run("--learn p.toml", &["cat", "b", "c"]).prints("bc");
        assert_eq!(
            learned_here(&place),
            ["read = [", "\"./b\",", "\"./c\",", "hide = [", "\"./y\","]
        );
        place.run("--policy p.toml", &["cat", "a", "b", "c"]).prints("abc");
        place.run("--policy p.toml", &["env"]).prints("K=v\n");
        let learned = fs::read_to_string(place.at("p.toml")).unwrap();
        assert!(
            ["# Mine.", "# the first", "'x', # secret"].iter().all(|it| learned.contains(it)),
            "{learned}"
        );
    }
}
