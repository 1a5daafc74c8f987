//! Policy files read as the policies that their authors meant.

mod table;

use std::path::Path;
use std::time::Duration;

use cofferdam::{Engine, ErrorKind, OverBudget, Policy, Preset};

/// The sample in the manual, which has every key.
fn sample() -> &'static str {
    let manual = include_str!("../../../../docs/policy.md");
    manual.split_once("```toml\n").unwrap().1.split_once("```").unwrap().0
}

fn meaning_of_sample(directory: &Path) -> Policy {
    let drafts = Path::new(&std::env::var_os("HOME").unwrap()).join("fonts/drafts");
    meaning_of_released(directory)
        .max_processes(1)
        .cpus(1)
        .core_directory(directory.join("cores"))
        .hide(drafts)
        .preset(Preset::Fonts)
        .preset(Preset::Certificates)
}

fn meaning_of_released(directory: &Path) -> Policy {
    let policy = Policy::new()
        .read("/usr/share")
        .read(Path::new(&std::env::var_os("HOME").unwrap()).join("fonts"))
        .read(directory.join("incoming images"))
        .write("/var/tmp")
        .scratch_directory()
        .timeout(Duration::from_millis(1500))
        .memory(256 << 20)
        .env("TZ", "UTC")
        .fault_budget(10, Duration::from_secs(60), OverBudget::Reload);
    std::env::var_os("LANG").into_iter().fold(policy, |policy, value| policy.env("LANG", value))
}

#[track_caller]
fn assert_same(read: cofferdam::Result<Policy>, meant: Policy) {
    assert_eq!(format!("{:#?}", read.unwrap()), format!("{meant:#?}"));
}

fn utf16(text: &str, bytes_of: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(bytes_of).collect()
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let directory = tempfile::Builder::new().prefix("my policies").tempdir().unwrap();
    let (path, crlf) = (directory.path().join("a policy.toml"), sample().replace('\n', "\r\n"));
    for bytes in [
        sample().into(),
        sample().trim_end().into(),
        sample().replace('\n', "\r").into(),
        sample().replace('\n', " \t\n\n").into(),
        format!("\u{feff}{crlf}").into(),
        utf16(&crlf, u16::to_le_bytes),
        utf16(&crlf, u16::to_be_bytes),
    ] {
        std::fs::write(&path, bytes).unwrap();
        assert_same(Policy::from_file(&path), meaning_of_sample(directory.path()));
    }
}

#[test]
fn a_file_with_every_key_of_the_first_release_still_opens() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/policy_files");
    assert_same(
        Policy::from_file(directory.join("released.toml")),
        meaning_of_released(&directory),
    );
}

#[test]
fn each_key_sets_what_its_method_does() {
    let new = Policy::new;
    for (text, meant) in [
        ("", new()),
        ("engine = 'Process'", new().engine(Engine::Process)),
        ("read = 'one path'", new().read("one path")),
        ("write = ['~x']", new().write("~x")),
        ("scratch_directory = false", new()),
        ("timeout = 2", new().timeout(Duration::from_secs(2))),
        ("timeout = 0.5", new().timeout(Duration::from_millis(500))),
        ("memory = 1_048_576", new().memory(1 << 20)),
        ("stack = 0x10000", new().stack(1 << 16)),
        ("max_mappings = 9\nmax_threads = 7", new().max_mappings(9).max_threads(7)),
        ("max_descriptors = 8", new().max_descriptors(8)),
        ("private = true\ndiscard_output = true", new().private().discard_output()),
        ("allow_swap = true\nstrict_inspection = false", new().allow_swap()),
        ("check_return_addresses = true", new().check_return_addresses()),
        ("strict_inspection = true", new().strict_inspection()),
        (
            "dangerously_allow_reading_host_memory = true",
            new().dangerously_allow_reading_host_memory(),
        ),
        ("[env]\nhide = 'a'", new().env("hide", "a")),
        ("env = { A = 'b c' }", new().env("A", "b c")),
        ("pass_env = ['CARGO_PKG_NAME', 'NOT SET']", new().env("CARGO_PKG_NAME", "cofferdam")),
        (
            "dangerously_allow_all_files_and_network = true",
            Policy::dangerously_allow_all_files_and_network(),
        ),
    ] {
        assert_same(Policy::from_toml(text), meant);
    }
}

#[test]
fn a_file_adds_grants_and_replaces_only_the_limits_that_it_sets() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "read = ['/b']\nmax_threads = 3").unwrap();
    let before = || Policy::new().read("/a").max_threads(9).memory(5);
    assert_same(before().with_file(&file), before().read("/b").max_threads(3));
}

#[test]
fn a_mistake_names_its_line_and_the_fix() {
    for (text, expected) in [
        ("\r\nraed = []", "line 2: unknown key \"raed\". The keys are version, engine, read,"),
        ("zebra = 1\naardvark = 1", "line 1: unknown key \"zebra\""),
        ("\n\n[limits]\nmemory = 1", "line 3: unknown key \"limits\""),
        ("novelty = 1\nversion = 2", "line 2: version: this Cofferdam reads only version 1"),
        ("\nmemory = 256M", "go in quotes, as in memory = \"256M\""),
        ("read = [“/usr”]", "Use straight quotes"),
        ("memory = '2s'", "line 1: memory: \"s\" is not a unit: write a size such as"),
        ("timeout = -1", "line 1: timeout: write a time such as"),
        ("timeout = true", "line 1: timeout: write a time such as"),
        ("max_threads = 0", "line 1: max_threads: write a whole number"),
        ("read = [\n'/a',\n3]", "line 3: read: write text in quotes"),
        ("write = ['']", "line 1: write: a path cannot be empty"),
        ("read = [\"a\\u0000\"]", "line 1: read: it cannot hold a NUL"),
        ("read = []\nread = []", "line 2: duplicate key"),
        ("engine = 'fast'", "line 1: engine: \"fast\" is not one of auto, translate"),
        ("scratch_directory = 'no'", "line 1: scratch_directory: write true or false"),
        ("env = ['A']", "line 1: env: write a heading [env]"),
        ("[env]\nA = 'b'\ntimeout = '2s'", "line 3: timeout: this would set a variable"),
        ("pass_env = ['A=b']", "line 1: pass_env: \"A=b\" cannot be the name of a variable"),
        ("\n[fault_budget]\nfaults = 1", "line 2: fault_budget: it needs all of"),
        ("[fault_budget]\nmemory = 1", "line 2: memory: move the line above [fault_budget]"),
        (&format!("read = {}", "[".repeat(100_000)), "line 1: "),
    ] {
        let error = Policy::from_toml(text).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(expected), "{text:.80} gave: {error}");
    }
}

#[test]
fn what_is_not_a_policy_file_is_refused() {
    let message = |path: &Path| Policy::from_file(path).unwrap_err().to_string();
    assert_eq!(Policy::from_file("/no/such.toml").unwrap_err().kind(), ErrorKind::NotFound);
    assert!(message("/dev/zero".as_ref()).contains("over 4 MiB"));
    assert!(message("/".as_ref()).contains("Is a directory"));

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, b"\nread = ['caf\xe9']").unwrap();
    assert!(message(file.path()).contains("line 2 is not UTF-8"));
    std::fs::write(&file, "\nraed = 1").unwrap();
    assert!(message(file.path()).starts_with(&format!("{}, line 2: ", file.path().display())));
}
