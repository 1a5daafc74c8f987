//! A guest has no files, network or environment but those that it is granted.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cofferdam::ErrorKind::{self, Refused};
use cofferdam::{Image, OverBudget, Policy, Preset, Ptr, Refusal};
use libc::{O_CREAT, O_RDONLY, O_WRONLY};
use tempfile::TempDir;
use testkit::{engine, fails, policy};

use crate::support::{BASIC_FILE, Guest};

type Transfer = fn(i32, Ptr<u8>, usize) -> isize;

impl Guest {
    fn open(&mut self, path: impl AsRef<Path>, flags: i32) -> Option<i32> {
        Some(self.try_open(path, flags).unwrap()).filter(|&fd| fd >= 0)
    }

    fn try_open(&mut self, path: impl AsRef<Path>, flags: i32) -> cofferdam::Result<i32> {
        let path = self.path(path);
        self.attempt::<fn(Ptr<u8>, i32, u32) -> i32>("open", (path, flags, 0o600))
    }

    #[track_caller]
    fn lacks(&mut self, path: impl AsRef<Path>, flags: i32) -> Vec<Refusal> {
        fails(self.try_open(path, flags), Refused, "allow it with").missing_grants().into()
    }

    fn list(&mut self, directory: impl AsRef<Path>) -> Vec<String> {
        let path = self.path(directory);
        let (stream, mut names) = (self.run::<fn(Ptr<u8>) -> u64>("opendir", (path,)), Vec::new());
        while let Some(entry) =
            Some(self.run::<fn(u64) -> Ptr<u8>>("readdir", (stream,))).filter(|it| !it.is_null())
        {
            let name = entry.add(std::mem::offset_of!(libc::dirent64, d_name));
            names.push(self.read_c_string(name).unwrap().into_string().unwrap());
        }
        names.retain(|name| !name.starts_with('.'));
        names
    }

    fn receive(&mut self, fd: i32, most: usize) -> Option<String> {
        let buffer = self.alloc(most).unwrap();
        let length = self.run::<Transfer>("read", (fd, buffer, most)).try_into().ok()?;
        Some(String::from_utf8(self.copy_out(buffer, length).unwrap()).unwrap())
    }

    fn send(&mut self, fd: i32, text: &str) -> bool {
        let buffer = self.copy_in(text.as_bytes()).unwrap();
        self.run::<Transfer>("write", (fd, buffer, text.len())) == text.len() as isize
    }

    fn load(&mut self, path: impl AsRef<Path>) -> Option<String> {
        self.open(path, O_RDONLY).and_then(|fd| self.receive(fd, 100))
    }

    fn store(&mut self, path: impl AsRef<Path>, text: &str) -> bool {
        self.open(path, O_WRONLY | O_CREAT).is_some_and(|fd| self.send(fd, text))
    }

    fn getenv(&mut self, name: &str) -> Option<String> {
        let name = self.copy_in_c_string(name).unwrap();
        let value = self.run::<fn(Ptr<u8>) -> Ptr<u8>>("getenv", (name,));
        (!value.is_null()).then(|| self.read_c_string(value).unwrap().into_string().unwrap())
    }

    fn tcp_socket(&mut self) -> i32 {
        self.run::<fn(i32, i32, i32) -> i32>("socket", (libc::AF_INET, libc::SOCK_STREAM, 0))
    }
}

/// A directory `inside` that holds `file`, and beside it the file `secret`.
fn tree() -> (TempDir, PathBuf, PathBuf) {
    let root = TempDir::new().unwrap();
    let [inside, secret] =
        ["inside", "secret"].map(|it| root.path().canonicalize().unwrap().join(it));
    fs::create_dir(&inside).unwrap();
    fs::write(inside.join("file"), "public").unwrap();
    fs::write(&secret, "secret").unwrap();
    (root, inside, secret)
}

#[test]
fn by_default_there_are_no_files_and_each_refusal_names_its_grant() {
    let ((_root, inside, secret), mut guest) = (tree(), Guest::basic());
    guest.count();
    let error =
        fails(guest.try_open(&secret, O_RDONLY), Refused, &format!("Policy::read({secret:?})"));
    assert!(error.to_string().contains("Policy::hide("), "{error}");
    assert_eq!(guest.count(), 1, "the domain is rolled back");
    assert_eq!(
        guest.lacks(inside.join("new"), O_WRONLY | O_CREAT),
        [Refusal::Write(inside.join("new"))]
    );

    let hosts = File::open(&secret).unwrap();
    assert_eq!(guest.receive(hosts.as_raw_fd(), 6), None);
}

#[test]
fn what_does_not_exist_is_only_missing() {
    let ((_root, inside, secret), mut guest) = (tree(), Guest::basic());
    for (path, flags) in [
        (inside.join("none"), O_RDONLY),
        (inside.join("none"), O_WRONLY),
        (inside.join("none/new"), O_WRONLY | O_CREAT),
        (secret.join("below"), O_RDONLY),
    ] {
        assert_eq!(
            (guest.open(&path, flags), guest.errno().unwrap()),
            (None, libc::ENOENT),
            "{path:?}"
        );
    }
    assert_eq!(guest.refusals(), []);
}

#[test]
fn caches_and_the_working_directory_are_only_listed() {
    let ((_root, inside, _), mut guest) = (tree(), Guest::basic());
    fs::create_dir(inside.join("__pycache__")).unwrap();
    assert!(!guest.store(inside.join("__pycache__/module.pyc"), "code"));
    assert_eq!((guest.open(".", O_RDONLY), guest.errno().unwrap()), (None, libc::EACCES));
    assert_eq!(guest.refusals().len(), 2);
}

#[test]
fn the_grant_that_a_refusal_names_lifts_it() {
    let (_root, inside, secret) = tree();
    let mut guest = Guest::basic();
    let lacking =
        [guest.lacks(&secret, O_RDONLY), guest.lacks(inside.join("new"), O_CREAT)].concat();
    let mut guest = Guest::under(lacking.iter().fold(policy(), |policy, refusal| match refusal {
        Refusal::Read(path) => policy.read(path),
        Refusal::Write(path) => policy.write(path),
        other => panic!("{other}"),
    }));
    assert!(guest.load(&secret).is_some() && guest.store(inside.join("new"), "x"));
}

#[test]
fn a_refusal_spends_no_fault_budget() {
    let (_root, _, secret) = tree();
    let mut guest = Guest::under(policy().fault_budget(1, Duration::MAX, OverBudget::Refuse));
    assert_eq!([(); 3].map(|()| guest.lacks(&secret, O_RDONLY).len()), [1; 3]);
}

#[test]
fn the_most_specific_path_wins_and_hide_wins_a_tie() {
    let (root, inside, secret) = tree();
    fs::create_dir(inside.join("deep")).unwrap();
    fs::write(inside.join("deep/file"), "deep").unwrap();
    let policy = policy()
        .write(root.path())
        .read(&secret)
        .hide(&secret)
        .hide(&inside)
        .read(inside.join("deep"));
    let mut guest = Guest::under(policy);
    assert_eq!((guest.load(&secret), guest.load(inside.join("file"))), (None, None));
    assert!(!guest.store(&secret, "x") && !guest.store(inside.join("new"), "x"));
    assert_eq!(guest.load(inside.join("deep/file")).as_deref(), Some("deep"));
    assert_eq!(guest.list(root.path()), ["inside"]);
    assert_eq!(guest.lacks(inside.join("deep/file"), O_WRONLY).len(), 1);
}

#[test]
fn a_hidden_file_cannot_be_moved_or_linked_into_view() {
    let (root, inside, _) = tree();
    let mut guest = Guest::under(policy().write(root.path()).hide(inside.join("file")));
    for (function, from) in
        [("rename", inside.clone()), ("rename", inside.join("file")), ("link", inside.join("file"))]
    {
        let args = (guest.path(from), guest.path(root.path().join("moved")));
        assert_eq!(guest.run::<fn(Ptr<u8>, Ptr<u8>) -> i32>(function, args), -1, "{function}");
    }
}

#[test]
fn the_distributions_files_need_no_grant_until_they_are_hidden() {
    let packaged = "/usr/include/stdio.h";
    assert_eq!(
        Guest::basic().load(packaged).unwrap(),
        fs::read_to_string(packaged).unwrap()[..100]
    );
    assert!(Guest::basic().list("/usr/include/arpa").contains(&"inet.h".into()));
    assert_eq!(Guest::under(policy().hide("/")).load(packaged), None);
    for private in ["/etc/passwd", "/var/lib/dpkg/status"] {
        assert_eq!(Guest::basic().lacks(private, O_RDONLY), [Refusal::Read(private.into())]);
    }
    assert!(Guest::under(policy().hide("/").preset(Preset::Users)).load("/etc/passwd").is_some());
}

#[test]
fn a_database_that_is_opened_for_writing_needs_that_grant_only_to_write() {
    let (_root, _, secret) = tree();
    let mut guest = Guest::under(policy().read(&secret));
    let fd = guest.open(&secret, libc::O_RDWR | O_CREAT).unwrap();
    assert_eq!(guest.receive(fd, 6).unwrap(), "secret");
    assert_eq!(guest.lacks(format!("/dev/fd/{fd}"), O_WRONLY), [Refusal::Write(secret.clone())]);
    let (fd, text) = (guest.open(&secret, libc::O_RDWR | O_CREAT).unwrap(), guest.path("x"));
    fails(guest.attempt::<Transfer>("write", (fd, text, 1)), Refused, "Policy::write");
    assert_eq!(fs::read(&secret).unwrap(), b"secret");
}

#[test]
fn by_default_there_is_no_network_and_no_way_to_start_a_process() {
    let (mut guest, tcp) = (Guest::basic(), (libc::AF_INET, libc::SOCK_STREAM, 0));
    let socket = guest.attempt::<fn(i32, i32, i32) -> i32>("socket", tcp);
    fails(socket, Refused, "Policy::dangerously_allow_all_files_and_network");
    fails(guest.attempt::<fn() -> i32>("fork", ()), Refused, "starting a process");
    assert_eq!(guest.run::<fn(i32) -> i32>("acct", (0,)), -1);
    guest.was_refused("the system call acct");
}

#[test]
fn a_unix_socket_needs_a_grant_of_its_own() {
    let (_root, inside, _) = tree();
    let path = inside.join("daemon");
    let _listener = UnixListener::bind(&path).unwrap();
    let address =
        [&(libc::AF_UNIX as u16).to_ne_bytes(), path.as_os_str().as_encoded_bytes()].concat();
    let attempt = |policy| {
        let mut guest = Guest::under(policy);
        let socket =
            guest.run::<fn(i32, i32, i32) -> i32>("socket", (libc::AF_UNIX, libc::SOCK_STREAM, 0));
        let args = (socket, guest.copy_in(&address).unwrap(), address.len() as u32);
        guest.attempt::<fn(i32, Ptr<u8>, u32) -> i32>("connect", args)
    };
    fails(attempt(policy().write(&inside)), Refused, "daemon");
    assert_eq!(attempt(policy().write(&path)).unwrap(), 0);

    // Moving it among the guest's own sockets does not make it one.
    let mut guest = Guest::under(policy().write(&inside).scratch_directory());
    let paths = (guest.path(&path), guest.path("/tmp/moved"));
    assert_eq!(guest.run::<fn(Ptr<u8>, Ptr<u8>) -> i32>("rename", paths), 0);
    let socket =
        guest.run::<fn(i32, i32, i32) -> i32>("socket", (libc::AF_UNIX, libc::SOCK_STREAM, 0));
    let address = [&address[..2], b"/tmp/moved"].concat();
    let args = (socket, guest.copy_in(&address).unwrap(), address.len() as u32);
    assert_eq!(guest.run::<fn(i32, Ptr<u8>, u32) -> i32>("connect", args), -1);
}

#[test]
fn the_environment_holds_only_what_is_granted() {
    let mut guest = Guest::under(policy().env("GREETING", "a=b c"));
    assert_eq!(guest.getenv("GREETING").as_deref(), Some("a=b c"));
    let is_inherited =
        |name: &str| name == "TZ" || name.starts_with("LANG") || name.starts_with("LC_");
    for (name, value) in std::env::vars() {
        assert_eq!(guest.getenv(&name), is_inherited(&name).then_some(value), "{name}");
    }
}

#[test]
fn a_read_grant_lets_nothing_be_written() {
    let (_root, inside, _) = tree();
    let mut guest = Guest::under(policy().read(&inside));
    assert_eq!(guest.load(inside.join("file")).as_deref(), Some("public"));
    for path in ["file", "new"].map(|name| inside.join(name)) {
        assert_eq!(guest.lacks(&path, O_WRONLY | O_CREAT), [Refusal::Write(path)]);
    }
    assert_eq!(fs::read_dir(&inside).unwrap().count(), 1);

    let missing = Image::open_with(&*BASIC_FILE, &policy().read(inside.join("gone")));
    assert!(missing.unwrap_err().to_string().contains("inside/gone"));
}

#[test]
fn dots_links_and_proc_lead_nowhere_else() {
    let (_root, inside, secret) = tree();
    symlink(&secret, inside.join("absolute")).unwrap();
    symlink("../secret", inside.join("relative")).unwrap();
    symlink("..", inside.join("up")).unwrap();
    let mut guest = Guest::under(policy().write(&inside));
    assert!(guest.store(inside.join("new"), "written"));
    assert_eq!(fs::read(inside.join("new")).unwrap(), b"written");
    guest.rollback().unwrap();

    let beneath = ["../secret", "absolute", "relative", "up/secret"].map(|it| inside.join(it));
    for path in beneath.into_iter().chain([format!("/proc/self/root{}", secret.display()).into()]) {
        assert_eq!(guest.lacks(&path, O_RDONLY), [Refusal::Read(secret.clone())], "{path:?}");
        assert_eq!(guest.lacks(&path, O_WRONLY), [Refusal::Write(secret.clone())], "{path:?}");
    }
    let hosts = File::open(&secret).unwrap();
    for process in ["self".into(), std::process::id().to_string()] {
        assert_eq!(guest.load(format!("/proc/{process}/fd/{}", hosts.as_raw_fd())), None);
    }
    assert_eq!(fs::read(&secret).unwrap(), b"secret");
}

#[test]
fn single_descriptors() {
    let ((input, mut feed), (mut drain, output)) =
        (std::io::pipe().unwrap(), std::io::pipe().unwrap());
    let mut guest = Guest::under(policy().descriptor(7, input).descriptor(1, output));
    feed.write_all(b"in").unwrap();
    assert_eq!(guest.receive(7, 10).as_deref(), Some("in"));
    assert_eq!(guest.run::<fn(i32) -> i32>("close", (1,)), 0);
    guest.crash();
    assert!(guest.send(1, "out"));
    let mut text = [0; 3];
    drain.read_exact(&mut text).unwrap();
    assert_eq!(&text, b"out");
}

#[test]
fn open_files_and_their_positions_are_part_of_a_checkpoint() {
    let (_root, inside, _) = tree();
    let mut guest = Guest::under(policy().read(&inside));
    let kept = guest.open(inside.join("file"), O_RDONLY).unwrap();
    assert_eq!(guest.receive(kept, 3).unwrap(), "pub");
    let checkpoint = guest.checkpoint().unwrap();
    let later = guest.open(inside.join("file"), O_RDONLY).unwrap();
    assert_eq!(guest.receive(kept, 3).unwrap(), "lic");
    if let Some(mut clone) = guest.cloned(&checkpoint) {
        assert_eq!(clone.receive(kept, 3).unwrap(), "lic");
    }
    guest.crash();
    assert_eq!((guest.receive(kept, 3), guest.receive(later, 3)), (Some("lic".into()), None));
}

#[test]
fn a_scratch_directory_is_private_and_rolled_back() {
    let name = format!("/tmp/cofferdam-scratch-test-{}", std::process::id());
    let mut guest = Guest::under(policy().scratch_directory().read(&*BASIC_FILE));
    assert!(guest.store(&name, "mine"));
    assert_eq!(guest.load(&name).as_deref(), Some("mine"));
    assert_eq!(Guest::of(&guest.image).load(&name), None);
    assert!(!Path::new(&name).exists());
    guest.crash();
    assert_eq!(guest.load(&name), None);
}

#[test]
fn a_library_that_the_scratch_directory_hides_gets_a_hint() {
    let directory = TempDir::new_in("/tmp").unwrap();
    let (path, policy) = (directory.path().join("basic.so"), policy().scratch_directory());
    fs::copy(&*BASIC_FILE, &path).unwrap();
    fails(Image::open_with(&path, &policy), ErrorKind::NotFound, "hides /tmp");
    Image::open_with(&path, &policy.read(&path)).unwrap();
}

#[test]
fn the_loud_preset_lets_files_and_network_through_and_still_contains_crashes() {
    let (_root, inside, secret) = tree();
    let mut guest =
        Guest::under(Policy::dangerously_allow_all_files_and_network().engine(engine()));
    assert_eq!(guest.load(&secret).as_deref(), Some("secret"));
    assert!(guest.store(inside.join("new"), "text"));
    assert_eq!(guest.load("/proc/self/mem"), None);

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let [high, low] = listener.local_addr().unwrap().port().to_be_bytes();
    let address = [libc::AF_INET as u8, 0, high, low, 127, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0];
    let (socket, address) = (guest.tcp_socket(), guest.copy_in(&address).unwrap());
    assert_eq!(guest.run::<fn(i32, Ptr<u8>, u32) -> i32>("connect", (socket, address, 16)), 0);
    assert!(guest.send(socket, "hello"));
    // The rollback closes the socket, which ends the stream.
    guest.crash();
    assert_eq!(std::io::read_to_string(listener.accept().unwrap().0).unwrap(), "hello");
}
