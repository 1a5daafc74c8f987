//! Wrappers for real headers, and for an awkward one, are compiled and run.

use std::path::{Path, PathBuf};
use std::process::Command;

use cofferdam_bindgen::{Bindgen, Language};
use testkit::succeed;

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");
const STRICT: [&str; 3] = ["-Wall", "-Wextra", "-Werror"];

fn awkward(library: &str) -> Bindgen {
    Bindgen::new(format!("{PROGRAMS}/awkward.h"), library)
}

/// Each header's short name, and its wrappers. The awkward library is to be in `directory`.
fn headers(directory: &Path) -> [(&'static str, Bindgen); 5] {
    [
        ("zlib", Bindgen::new("zlib.h", "libz.so.1")),
        ("png", Bindgen::new("png.h", "libpng16.so.16")),
        ("expat", Bindgen::new("expat.h", "libexpat.so.1")),
        ("sqlite3", Bindgen::new("sqlite3.h", "libsqlite3.so.0")),
        ("awkward", awkward(directory.join("\"awkward\" é.so").to_str().unwrap())),
    ]
}

/// A directory that holds the awkward library.
fn workshop() -> tempfile::TempDir {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (source, library) = (format!("{PROGRAMS}/awkward.c"), "\"awkward\" é.so");
    let flags = ["-shared", "-fPIC", &source, "-o", library];
    succeed(Command::new("cc").current_dir(&directory).args(STRICT).args(flags));
    directory
}

/// Saves the manual's sample in this language.
fn sample(directory: &Path, language: &str, name: &str) -> PathBuf {
    std::fs::write(directory.join(name), &testkit::samples("bindgen.md", language)[0]).unwrap();
    directory.join(name)
}

/// Plays `build.rs`, when the next test starts it with `OUT_DIR` set.
#[test]
fn a_build_script_needs_its_directory() {
    match std::env::var_os("OUT_DIR") {
        Some(directory) => headers(directory.as_ref()).into_iter().for_each(|(name, bindgen)| {
            bindgen.write_for_cargo(format!("{name}.rs")).unwrap();
        }),
        None => {
            let error = awkward("a").write_for_cargo("a.rs").unwrap_err();
            assert!(error.to_string().contains("only in build.rs"));
        }
    }
}

#[test]
fn the_rust_compiles_and_runs() {
    let directory = workshop();
    let mut build_script = Command::new(std::env::current_exe().unwrap());
    build_script.args(["a_build_script", "--nocapture"]).env("OUT_DIR", directory.path());
    let told = succeed(&mut build_script);
    assert!(told.contains("cargo::rerun-if-changed=/usr/include/zconf.h\n"), "{told}");

    let run = |source: &Path, flags: &[&str]| {
        let mut rustc = testkit::rustc();
        rustc.current_dir(&directory).env("OUT_DIR", directory.path()).arg(source).args(flags);
        succeed(rustc.args(["--edition=2024", "-ouser"]));
        succeed(&mut Command::new(directory.path().join("user")))
    };
    assert!(run(&Path::new(PROGRAMS).join("user.rs"), &["--test"]).contains("ok. 7 passed"));
    run(&sample(directory.path(), "rust", "sample.rs"), &[]);
}

#[test]
fn what_is_skipped_is_listed_with_the_reason() {
    let bindings = awkward("a").generate(Language::Rust).unwrap();
    let expected = [
        ("per_thread", "thread-local"),
        ("in_header", "defined in the header"),
        ("flags.ready", "bit-field, and lies in `bytes_at_1`"),
        ("flags.count", "bit-field, and lies in `bytes_at_1`"),
        ("add_list", "va_list"),
        ("across", "`struct gapped` by value"),
        ("on_wire", "`struct wire` by value"),
        ("API", "no constant value"),
        ("BEGIN", "no constant value"),
        ("BEGIN_TOO", "no constant value"),
        ("TWICE", "macro with parameters"),
        ("UNKNOWN_ONE", "no constant value"),
        ("UNKNOWN_TWO", "no constant value"),
    ];
    let names: Vec<_> = bindings.skipped.iter().map(|each| &*each.name).collect();
    assert_eq!(names, expected.map(|(name, _)| name));
    for (skipped, (_, reason)) in bindings.skipped.iter().zip(expected) {
        assert!(skipped.reason.contains(reason), "{skipped}");
        assert!(bindings.code.contains(&format!("// Skipped {skipped}.")));
    }
}

/// The library's own list of exports is a second opinion on what its header declares.
#[test]
fn no_function_goes_missing_in_silence() {
    for (header, library) in [("png.h", "libpng16.so.16"), ("expat.h", "libexpat.so.1")] {
        let flags = ["-DXML_DTD", "-DXML_GE=1"];
        let bindgen = Bindgen::new(header, library).compiler_flags(flags);
        let code = bindgen.generate(Language::Rust).unwrap().code;
        let path = succeed(Command::new("cc").arg(format!("-print-file-name={library}")));
        let exports = succeed(Command::new("nm").args(["-D", "--defined-only", path.trim()]));
        let names = exports.lines().filter_map(|line| line.split_once(" T ")?.1.split('@').next());
        let names: Vec<_> =
            names.filter(|it| it.starts_with("png_") || it.starts_with("XML_")).collect();
        assert!(names.len() > 50);
        names.iter().for_each(|name| assert!(code.contains(&format!("fn {name}(")), "{name}"));
    }
}

#[test]
fn a_header_with_nothing_to_wrap_is_an_error() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("hollow.h");
    for (text, words) in [
        ("", "hollow.h\" has no function or variable"),
        ("#define ZLIB_CONST 1\n#include <zlib.h>\n", "only if named: <zlib.h>"),
        ("#ifdef FEATURE\nint f(void);\n#endif\n", "-D flags"),
        ("static inline int f(void) { return 1; }\n", "Skipped f: it is defined in the header"),
        ("int f(__builtin_va_list);\n", "Skipped f: it takes a va_list"),
    ] {
        std::fs::write(&path, text).unwrap();
        for language in [Language::Rust, Language::C] {
            let error = Bindgen::new(&path, "a").generate(language).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}

#[test]
fn a_header_reads_the_same_however_it_was_saved() {
    let directory = tempfile::Builder::new().prefix("my headers").tempdir().unwrap();
    let path = directory.path().join("a header.h");
    let generate = |text: &str| {
        std::fs::write(&path, text).unwrap();
        Bindgen::new(&path, "a").generate(Language::Rust).map(|bindings| bindings.code)
    };
    let clean = std::fs::read_to_string(format!("{PROGRAMS}/awkward.h")).unwrap();
    let from_windows = format!("\u{feff}{}", clean.trim_end().replace('\n', "\r\n"));
    assert_eq!(generate(&from_windows).unwrap(), generate(&clean).unwrap());
    assert!(generate("\nint f(FILE *, int);").unwrap_err().to_string().contains("a header.h:2:"));

    let missing = Bindgen::new("no/such.h", "a").generate(Language::C).unwrap_err();
    assert!(missing.to_string().contains("cannot compile <no/such.h>"), "{missing}");
}
