//! With no options, a program gives its native answer or a status that names the grant.

use std::fs;

use crate::harness::{PYTHON, Place, finish, run};

#[test]
fn ordinary_commands_raise_no_alarm() {
    let place = Place::new().file("text", "b 2\na 1\n").file("tree/leaf", "leaf");
    for command in [
        &["bash", "--norc", "-c", "read -r a b <<<'x y'; echo $b $a"][..],
        &["bash", "--norc", "-c", "test -d ~; echo $?"],
        &["cp", "text", "/dev/stdout"],
        &["date", "-d", "@86400"],
        &["df", "--output=fstype,target", "tree"],
        &["du", "--apparent-size", "tree"],
        &["find", "tree", "-type", "f", "-printf", "%u %g %p\n"],
        &["grep", "-r", "-P", r"\w+", "tree"],
        &["iconv", "-f", "EUC-KR", "-t", "UTF-16", "text"],
        &["id"],
        &["ls", "-l", "tree"],
        &["perl", "-MPOSIX", "-e", "print strftime('%B', gmtime 0)"],
        &["sed", "s/a/c/", "text"],
        &["sh", "-c", "exec sort -S 1b text"],
        &["tar", "-c", "tree"],
        &["tput", "-Txterm", "cols"],
        &["uname", "-a"],
    ] {
        place.agrees("--read text --read tree", command);
    }
}

#[test]
fn the_time_zone_and_the_locale_are_the_callers_unless_they_are_set() {
    let place = Place::new().file("word", "größe");
    let with = |flags, command| {
        finish(place.confined(flags, command).env("TZ", "Asia/Kolkata").env("LC_ALL", "C.UTF-8"))
    };
    let (time, count) = (&["date", "-d", "@0", "+%R"][..], &["wc", "-m", "word"][..]);
    with("", time).prints("05:30\n");
    with("--env TZ=UTC", time).prints("00:00\n");
    with("--read word", count).prints("5 word\n");
    with("--read word --env LANG=C", count).prints("7 word\n");
    with("--read word --env LC_CTYPE=C", count).prints("7 word\n");
    with("--read word --env LC_TIME=C", count).prints("5 word\n");
}

#[test]
fn a_refusal_that_the_program_ignores_makes_the_status_125() {
    let (place, probe) =
        (Place::new().file("settings", ""), ["sh", "-c", "test -e settings; echo $?"]);
    let path = place.at("settings").canonicalize().unwrap();
    let ran = place.run("", &probe);
    ran.fails(
        125,
        &format!("--read {0}, or let it read as missing with --hide {0}\n", path.display()),
    );
    assert!(!ran.stderr.contains("Policy::"), "{ran:?}");
    place.run("--hide settings", &probe).prints("1\n");
    place.run("--read settings", &probe).prints("0\n");
    place.run("", &["sh", "-c", "test -e settings; exit 7"]).fails(7, "--read");
    run("", &["stat", "-c", "%U", "/etc/passwd"]).fails(1, "--preset users");
}

#[test]
fn temporary_files_need_no_grant_but_what_is_left_would_be_lost() {
    let script =
        "import tempfile\nwith tempfile.NamedTemporaryFile() as file: print(file.write(b'abc'))";
    run("--preset system", &[PYTHON, "-I", "-c", script]).prints("3\n");

    let semaphore = "import multiprocessing as m; print(m.Semaphore(3).get_value())";
    run("--preset system", &[PYTHON, "-I", "-c", semaphore]).prints("3\n");
    let name = format!("/dev/shm/cofferdam-left-{}", std::process::id());
    run("", &["touch", &name]).fails(125, &format!("--write {name}"));

    let name = format!("/tmp/cofferdam-left-{}", std::process::id());
    run("", &["touch", &name]).fails(125, &format!("--write {name}"));
    run("--scratch", &["touch", &name]).prints("");
    assert!(!fs::exists(&name).unwrap());

    let hosts = tempfile::NamedTempFile::new_in("/tmp").unwrap();
    run("", &["cat", hosts.path().to_str().unwrap()]).fails(1, "--read /tmp/");
}

#[test]
fn a_lock_on_a_standard_stream_outlasts_the_program() {
    let place = Place::new().file("lock", "");
    let open = || fs::File::open(place.at("lock")).unwrap();
    let kept = open();
    finish(place.confined("", &["flock", "0"]).stdin(kept.try_clone().unwrap())).prints("");
    assert_eq!(finish(place.confined("", &["flock", "-n", "0"]).stdin(open())).status, 1);
}

#[test]
fn priority_and_stopping_concern_the_whole_command() {
    Place::new().agrees("", &["nice", "-n", "3", "nice"]);
    let script = "print qq(ready\\n); close STDOUT; kill STOP, $$; exit 9";
    let mut child = crate::harness::start(&mut Place::new().confined("", &["perl", "-e", script]));
    assert_eq!(crate::harness::next_line(&mut child), "", "its output has ended");
    let id = rustix::process::Pid::from_child(&child);
    let stopped = rustix::process::waitpid(Some(id), rustix::process::WaitOptions::UNTRACED);
    assert!(stopped.unwrap().unwrap().1.stopped());
    rustix::process::kill_process(id, rustix::process::Signal::CONT).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(9));
}
