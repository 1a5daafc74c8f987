//! Installs the library that Cargo has built, and builds and runs C programs against it.

use std::ffi::OsStr;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use testkit::{repository, succeed};

pub const STRICT: [&str; 4] = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"];

pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs").join(name)
}

fn scratch() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("c-api")
}

fn digest(what: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    what.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// The time at which each of these files, and each file in these directories, last changed.
fn times(paths: &[PathBuf]) -> impl Hash + use<> {
    let within = |path: &PathBuf| match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| entry.unwrap().path()).collect(),
        Err(_) => vec![path.clone()],
    };
    let files = paths.iter().flat_map(within);
    files.map(|file| fs::metadata(file).unwrap().modified().unwrap()).collect::<Vec<_>>()
}

/// An installation, which the runs on later engines find ready. Its name has a space in it.
pub static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    let built = std::env::current_exe().unwrap().parent().unwrap().to_owned();
    let (script, package) = (repository().join("scripts/install"), source("../.."));
    let inputs = [
        built.join("libcofferdam_c.so"),
        script.clone(),
        package.join("include"),
        package.join("packaging"),
    ];
    let prefix = scratch().join(format!("prefix {}", digest(times(&inputs))));
    if !prefix.join("complete").exists() {
        let _ = fs::remove_dir_all(scratch());
        succeed(Command::new(script).arg("--prefix").arg(&prefix).arg("--library-from").arg(built));
        fs::write(prefix.join("complete"), "").unwrap();
    }
    prefix
});

/// A directory that lasts as long as the installation does.
pub fn workplace(key: impl Hash) -> PathBuf {
    let directory = PREFIX.join("work").join(digest(key));
    fs::create_dir_all(&directory).unwrap();
    directory
}

/// Compiles a file with the flags that pkg-config gives for `package`, unless that has been done.
pub fn build(file: &Path, package: &str, flags: &[&str]) -> PathBuf {
    let key = (fs::read(file).unwrap(), times(&[source("check.h")]), package, flags);
    let output = workplace(key).join(file.file_stem().unwrap());
    if !output.exists() {
        let is_c = file.extension() == Some("c".as_ref());
        let compiler = if is_c { ["cc", "-std=c11"] } else { ["c++", "-std=c++11"] };
        // Tests run at the same time, so the file gets its name only when it is whole.
        let partial = tempfile::tempdir_in(output.parent().unwrap()).unwrap();
        let partial = partial.path().join("output");
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"eval '"$@"' "$(pkg-config --cflags --libs "$0")""#, package]);
        shell.env("PKG_CONFIG_PATH", PREFIX.join("lib/pkgconfig"));
        shell.args(compiler).args(STRICT).args(["-O1", "-pthread", "-o"]).arg(&partial);
        succeed(shell.arg(file).args(flags));
        let _ = fs::hard_link(&partial, &output);
    }
    output
}

pub fn engine() -> String {
    std::env::var("COFFERDAM_TEST_ENGINE").unwrap_or("auto".into())
}

/// A command that cannot hang, and that finds the library only as its build has told it to.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "120"]).arg(program);
    command.env("COFFERDAM_TEST_ENGINE", engine()).env_remove("LD_LIBRARY_PATH");
    command
}

/// Runs each `TEST` in `tests/programs/NAME`, in a process and an empty directory of its own.
pub fn run_tests(name: &str, package: &str, flags: &[&str]) {
    let program = build(&source(name), package, flags);
    let (tests, mut failures) = (succeed(&mut command(&program)), String::new());
    assert!(!tests.is_empty(), "{name} has no tests");
    for test in tests.lines() {
        let directory = tempfile::tempdir().unwrap();
        let output = command(&program).arg(test).current_dir(&directory).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        if !output.status.success() || !output.stdout.ends_with(b"passed\n") {
            failures += &format!("{test}: {}\n{said}\n", output.status);
        } else if !said.is_empty() {
            eprintln!("{test}: {said}");
        }
    }
    assert!(failures.is_empty(), "in {name}:\n{failures}");
}
