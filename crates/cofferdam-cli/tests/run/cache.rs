//! The cache on disk: what it keeps, who can reach it, and that no state of it changes an answer.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::PathBuf;
use std::process::Command;

use cofferdam::Engine;
use testkit::needs;
use twox_hash::XxHash3_128;

use crate::harness::{COFFERDAM, Place, Ran, build, finish, wait};

const SUM: [&str; 4] = ["expr", "6", "*", "7"];
const CACHE: &str = ".cache/cofferdam";
const NOBODY: u32 = 65534;

/// A home directory, with the cache in its default place.
struct Home(Place);

impl Home {
    fn new() -> Self {
        needs::engine(&[Engine::Translate]);
        Self(Place::new())
    }

    fn command(&self, flags: &str, command: &[&str]) -> Command {
        let mut command = self.0.confined(flags, command);
        command.env("HOME", self.0.at(""));
        command
    }

    fn run(&self, flags: &str, command: &[&str]) -> Ran {
        finish(&mut self.command(flags, command))
    }

    #[track_caller]
    fn computes(&self) {
        self.run("", &SUM).prints("42\n");
    }

    fn cache(&self, args: &[&str]) -> Ran {
        finish(self.0.command(COFFERDAM).arg("cache").args(args).env("HOME", self.0.at("")))
    }

    /// The inode of each file, which changes whenever the file is stored.
    fn files(&self) -> BTreeMap<PathBuf, u64> {
        let entries = self.0.at(CACHE).read_dir().into_iter().flatten().map(Result::unwrap);
        entries.map(|entry| (entry.path(), entry.metadata().unwrap().ino())).collect()
    }
}

#[test]
fn a_later_run_has_nothing_to_add_and_the_command_shows_and_clears_it() {
    let home = Home::new();
    home.computes();
    let mut files = home.files();
    assert!(files.len() >= 3 && home.0.at(CACHE).metadata().unwrap().mode() & 0o777 == 0o700);
    // A run at other addresses may take a path of its own.
    let adds_nothing = |_| {
        home.computes();
        std::mem::replace(&mut files, home.files()) == files
    };
    assert!((0..5).any(adds_nothing));
    let shown = home.cache(&[]).stdout;
    assert!(shown.contains(&format!("{CACHE}: {} files, ", files.len())), "{shown}");

    home.run("", &["expr", "hello", ":", r"h\(.*\)o"]).prints("ell\n");
    assert_ne!(home.files(), files, "new code is added");
    home.run("", &["expr", "hello", ":", r"h\(.*\)o"]).prints("ell\n");

    fs::write(home.0.at(CACHE).join("notes"), "mine").unwrap();
    home.cache(&["clear"]).prints("");
    assert_eq!(home.files().len(), 1);
    assert_eq!(home.cache(&["prepare", "libz.so.1"]).status, 0);
    assert!(home.files().len() > 3);
}

#[test]
fn damaged_misplaced_and_unverifiable_files_are_replaced() {
    let home = Home::new();
    home.computes();
    let good: Vec<_> = home.files().into_keys().map(|it| (fs::read(&it).unwrap(), it)).collect();
    type Damage<'a> = &'a dyn Fn(&mut Vec<u8>);
    let damages: [Damage<'_>; 5] = [
        &|bytes| bytes.clear(),
        &|bytes| bytes.truncate(bytes.len() / 2),
        &|bytes| bytes.iter_mut().skip(200).step_by(101).for_each(|byte| *byte ^= 1),
        &|bytes| *bytes = good.iter().find(|(other, _)| other != bytes).unwrap().0.clone(),
        // The end of the code becomes `hlt`, under a checksum that is right.
        &|bytes| {
            let code = bytes.len() / 4 * 3;
            bytes[code..].fill(0xf4);
            let sum = XxHash3_128::oneshot(&XxHash3_128::oneshot(&bytes[32..]).to_ne_bytes());
            bytes[16..32].copy_from_slice(&sum.to_ne_bytes());
        },
    ];
    for damage in damages {
        for (bytes, path) in &good {
            let mut bytes = bytes.clone();
            damage(&mut bytes);
            fs::write(path, bytes).unwrap();
        }
        let damaged = home.files();
        home.computes();
        assert!(home.files().iter().all(|(path, inode)| damaged[path] != *inode));
    }
}

#[test]
fn a_program_that_has_changed_is_translated_again() {
    let mut home = Home::new();
    for (program, status) in [("/usr/bin/true", 0), ("/usr/bin/false", 1)] {
        home = Home(home.0.executable("tool", fs::read(program).unwrap()));
        for _ in 0..2 {
            assert_eq!(home.run("", &["./tool"]).status, status);
        }
    }
}

#[test]
fn racing_runs_agree() {
    let home = Home::new();
    let start = |_| home.command("", &SUM).stdout(std::process::Stdio::piped()).spawn().unwrap();
    (0..4).map(start).collect::<Vec<_>>().into_iter().for_each(|it| wait(it).prints("42\n"));
    home.computes();
    assert!(home.files().keys().all(|path| path.extension().unwrap() == "cofferdam"));
}

#[test]
fn variables_move_it_bound_it_and_turn_it_off() {
    let home = Home::new();
    let with = |name: &str, value: PathBuf| {
        finish(home.command("", &SUM).env(name, value)).prints("42\n");
    };
    with("COFFERDAM_CACHE", "off".into());
    with("COFFERDAM_CACHE", "/dev/null/cache".into());
    with("COFFERDAM_CACHE", home.0.at("moved"));
    with("XDG_CACHE_HOME", home.0.at("xdg"));
    assert!(!home.0.at(".cache").exists() && !home.0.at("off").exists());
    for place in ["moved", "xdg/cofferdam"] {
        assert!(home.0.at(place).read_dir().unwrap().count() >= 3);
    }

    let size = || home.files().keys().map(|it| it.metadata().unwrap().len()).sum::<u64>();
    home.computes();
    let limit = size() * 3 / 4;
    let mut other = home.command("", &["true"]);
    finish(other.env("COFFERDAM_CACHE_SIZE", limit.to_string())).prints("");
    assert!((1..=limit).contains(&size()));
}

#[test]
fn a_cache_that_cannot_be_written_only_costs_time() {
    let home = Home::new();
    home.computes();
    let files = home.files();
    fs::set_permissions(home.0.at(CACHE), Permissions::from_mode(0o500)).unwrap();
    home.run("", &["expr", "hello", ":", r"h\(.*\)o"]).prints("ell\n");
    fs::set_permissions(home.0.at(CACHE), Permissions::from_mode(0o700)).unwrap();
    // No file can take the place of a directory, not even for root.
    for path in files.keys() {
        fs::remove_file(path).and_then(|()| fs::create_dir(path)).unwrap();
    }
    home.computes();
    assert_eq!(home.files().len(), files.len(), "no draft is left");
}

#[test]
fn a_full_disk_only_costs_time() {
    needs::mount_namespaces();
    let home = Home::new();
    let script = r#"mount -t tmpfs -o size=64k,mode=700 none "$HOME" && "$@" && "$@" &&
        ! ls "$HOME/.cache/cofferdam" | grep 'cofferdam\.'"#;
    let mut unshare = home.0.command("unshare");
    unshare.args(["--map-root-user", "--mount", "sh", "-c", script, "sh", COFFERDAM, "run"]);
    fs::create_dir(home.0.at("small")).unwrap();
    finish(unshare.args(SUM).env("HOME", home.0.at("small"))).prints("42\n42\n");
}

#[test]
fn a_cache_that_others_may_write_is_not_used() {
    let home = Home::new();
    fs::create_dir_all(home.0.at(CACHE)).unwrap();
    fs::set_permissions(home.0.at(CACHE), Permissions::from_mode(0o777)).unwrap();
    home.computes();
    assert!(home.files().is_empty());
    home.cache(&[]).fails(125, "others may write");
}

#[test]
fn another_users_cache_is_not_used_and_a_set_id_host_has_none() {
    needs::root();
    let home = Home::new();
    chown(home.0.at(""), Some(NOBODY), None).unwrap();
    home.computes();
    assert!(!home.0.at(".cache").exists());
    fs::create_dir_all(home.0.at(CACHE)).unwrap();
    chown(home.0.at(CACHE), Some(NOBODY), None).unwrap();
    home.computes();
    assert!(home.files().is_empty());

    home.0
        .native(&["install", "-g", &NOBODY.to_string(), "-m", "2755", COFFERDAM, "copy"])
        .prints("");
    let mut copy = home.0.command(home.0.at("copy").to_str().unwrap());
    let shown = finish(copy.arg("cache").env("COFFERDAM_CACHE", home.0.at("chosen"))).stdout;
    assert!(shown.starts_with("the cache is off"), "{shown}");
}

#[test]
fn no_grant_reaches_it() {
    let home = Home(Place::new().file("real/cofferdam/file", "kept"));
    symlink("real", home.0.at(".cache")).unwrap();
    let script = r#"
        for my $cache ('.cache/cofferdam', 'real/cofferdam') {
            print 'read' if open(my $in, '<', "$cache/file");
            print 'written' if open(my $out, '>', "$cache/new");
            print 'listed' if opendir(my $list, $cache);
            print 'moved' if rename($cache, 'away');
        }
        print 'moved' if rename('real', 'away') or rename('.cache', 'away');
        print 'unlinked' if unlink('.cache');
        print 'ok' if open(my $beside, '>', '.cache/beside');"#;
    let mut command = home.command("--write . --write real/cofferdam", &["perl", "-e", script]);
    // Other processes would still use what this one's guest had put there.
    assert_eq!(finish(command.env("COFFERDAM_CACHE", "off")).stdout, "ok");

    fs::remove_file(home.0.at(".cache")).unwrap();
    let mut command = home.command("--write .", &["ln", "-s", "real", ".cache"]);
    assert_ne!(finish(command.env("COFFERDAM_CACHE", "off")).status, 0);
    assert!(!home.0.at(".cache").exists());
}

#[test]
fn generated_code_and_files_that_the_guest_may_write_are_not_kept() {
    let program = fs::read(build("writes_code.c", &["-Wl,-z,execstack"])).unwrap();
    let home = Home(Home::new().0.executable("bin/tool", program));
    let (command, native) = (["bin/tool", "rewrite"], home.0.native(&["bin/tool", "rewrite"]));
    assert_eq!(home.run("--write bin", &command), native);
    let system = home.files().len();
    assert_eq!(home.run("", &command), native);
    assert_eq!(home.files().len(), system + 1, "the program itself, now that it is read-only");
    assert_eq!(home.run("", &command), native);
}
