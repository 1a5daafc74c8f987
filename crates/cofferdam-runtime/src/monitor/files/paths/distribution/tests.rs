use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use super::*;

/// The sum of "stock\n".
const SUM: &str = "72e6225074d4688085433eea256544e8";

#[test]
fn only_what_a_package_installed_and_nobody_has_changed_is_public() {
    let root = tempfile::tempdir().unwrap();
    let set_mode =
        |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    let put = |path: &str, text: &str| {
        let path = root.path().join(&path[1..]);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path.ancestors()
            .take_while(|it| it.starts_with(root.path()))
            .for_each(|it| set_mode(it, 0o755));
    };
    let data = [
        "/usr/share/p/data",
        "/usr/share/p/edited",
        "/usr/share/p/m.py",
        "/lib/p/merged",
        "/usr/share/shut/data",
    ];
    put(
        "/var/lib/dpkg/info/p.list",
        &format!("/usr/share/p\n/etc/p.conf\n/etc/q.conf\n{}\n", data.join("\n")),
    );
    put(
        "/var/lib/dpkg/info/p.md5sums",
        &data.map(|path| format!("{SUM}  {}\n", &path[1..])).concat(),
    );
    put("/var/lib/dpkg/status", &format!("Conffiles:\n /etc/p.conf {SUM}\n /etc/q.conf {SUM}\n"));
    let files = [
        ("/etc/p.conf", "stock\n", true),
        ("/etc/q.conf", "password\n", false),
        ("/usr/lib/p/merged", "stock\n", true),
        ("/usr/lib/libfake.so", "password\n", false),
        ("/usr/local/app/key", "password\n", false),
        ("/usr/share/p/data", "stock\n", true),
        ("/usr/share/p/edited", "password\n", false),
        ("/usr/share/p/added", "stock\n", false),
        ("/usr/share/p/m.py", "stock\n", true),
        ("/usr/share/p/__pycache__/m.cpython-311.pyc", "code", true),
        ("/usr/share/p/__pycache__/other.cpython-311.pyc", "code", false),
        ("/usr/share/zoneinfo/Mars", "zone", true),
        ("/usr/share/shut/data", "stock\n", false),
    ];
    files.iter().for_each(|(path, text, _)| put(path, text));
    set_mode(&root.path().join("usr/share/shut"), 0o750);

    let handle = OwnedFd::from(fs::File::open(root.path()).unwrap());
    let has =
        |path: &str| Distribution { root: &handle, uses_disk: false }.has_path(Path::new(path));
    for (path, _, is_public) in files {
        assert_eq!(has(path), is_public, "{path}");
    }
    assert!(has("/usr/share/p") && !has("/usr/local/app"));
    put("/etc/p.conf", "a password\n");
    assert!(!has("/etc/p.conf"), "an edit is noticed at once");
}
