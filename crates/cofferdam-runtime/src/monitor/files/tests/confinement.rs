use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::atomic::{AtomicBool, Ordering};

use super::*;
use crate::{ErrorKind, Refusal};

#[test]
fn no_route_leads_out_of_a_grant() {
    let tree = Tree::new();
    tree.link("read/relative", "../secret/file");
    tree.link("read/absolute", tree.at("secret/file"));
    tree.link("write/directory", "../secret");
    tree.link("write/dangling", "../secret/new");
    let mut guest = tree.guest();
    for path in ["read/../secret/file", "read/relative", "read/absolute", "write/directory/file"] {
        assert_eq!(guest.contents(tree.at(path)), Err(Errno::NOENT), "{path}");
    }
    let inside = guest.open(tree.at("read"), O_DIRECTORY).unwrap();
    assert_eq!(guest.call(SYS_openat, &[&inside, &"../secret/file"]), Err(Errno::NOENT));
    assert_eq!(guest.record.refusals(), [Refusal::Read(tree.at("secret/file"))]);

    assert_eq!(guest.open(tree.at("write/dangling"), O_CREAT | O_WRONLY), Err(Errno::NOENT));
    assert_eq!(guest.record.refusals()[1], Refusal::Write(tree.at("secret/new")));
    assert!(!tree.at("secret/new").exists());
}

#[test]
fn hidden_paths_look_alike_whether_or_not_they_exist() {
    let tree = Tree::new();
    tree.link("loop", "loop");
    tree.link("astray", "secret/file");
    let mut guest = tree.guest();
    let long = "x".repeat(300);
    for path in ["secret", "secret/file", "secret/file/", "secret/file/x", "none", "none/x", "loop"]
        .into_iter()
        .chain(["astray", &long])
    {
        let path = tree.at(path);
        assert_eq!(guest.stat(&path).err(), Some(Errno::NOENT), "{path:?}");
        assert_eq!(guest.read_link(&path), Err(Errno::NOENT), "{path:?}");
        for flags in [O_RDONLY, O_PATH, O_PATH | O_NOFOLLOW, O_DIRECTORY] {
            assert_eq!(guest.open(&path, flags), Err(Errno::NOENT), "{path:?}");
        }
        for number in [SYS_access, SYS_chdir] {
            assert_eq!(guest.call(number, &[&path]), Err(Errno::NOENT), "{number} {path:?}");
        }
        // Only whether the guest can see the directory decides.
        let no_room =
            if path.parent() == Some(&tree.at("")) { Errno::ACCESS } else { Errno::NOENT };
        assert_eq!(guest.open(&path, O_CREAT | O_EXCL), Err(no_room), "{path:?}");
        assert_eq!(guest.call(SYS_mkdir, &[&path]), Err(no_room), "{path:?}");
        for number in [SYS_unlink, SYS_rmdir, SYS_truncate] {
            assert_eq!(guest.call(number, &[&path]), Err(Errno::NOENT), "{number} {path:?}");
        }
    }
    for detour in ["secret/file/../../read/file", "none/x/../../read/file"] {
        assert_eq!(guest.contents(tree.at(detour)).unwrap(), "read");
    }
}

#[test]
fn ancestors_can_be_examined_but_not_listed_or_changed() {
    let tree = Tree::new();
    let (mut guest, top) = (tree.guest(), tree.at(""));
    assert_eq!(guest.stat(&top).unwrap().mode & S_IFMT, S_IFDIR);
    assert_eq!(guest.open(&top, O_DIRECTORY), Err(Errno::ACCESS));
    assert_eq!(guest.call(SYS_mkdir, &[&top]), Err(Errno::EXIST));
    assert_eq!(guest.call(SYS_chmod, &[&top, &0o777]), Err(Errno::ACCESS));
    assert_eq!(guest.open(&top, O_TMPFILE | O_RDWR), Err(Errno::ACCESS));

    let (handle, into) = (guest.open(&top, O_PATH).unwrap(), guest.space(4096));
    assert_eq!(guest.call(SYS_getdents64, &[&handle, &into, &4096]), Err(Errno::BADF));
    assert_eq!(guest.open(format!("/dev/fd/{handle}"), O_RDONLY), Err(Errno::ACCESS));
    assert_eq!(guest.call(SYS_openat, &[&handle, &"."]), Err(Errno::ACCESS));
    assert_eq!(guest.call(SYS_fchdir, &[&handle]), Ok(0));
    assert_eq!(guest.contents("read/file").unwrap(), "read");
}

#[test]
fn a_read_grant_cannot_be_altered() {
    let tree = Tree::new();
    tree.link("write/alias", "../read/file");
    let (file, new, alias) = (tree.at("read/file"), tree.at("read/new"), tree.at("write/alias"));
    let (own, spare) = (tree.at("write/file"), tree.at("write/spare"));
    let state = || {
        let status = std::fs::metadata(&file).unwrap();
        let entries = std::fs::read_dir(tree.at("read")).unwrap().count();
        (status.ctime(), status.ctime_nsec(), status.nlink(), tree.contents("read/file"), entries)
    };
    let before = state();

    let mut guest = tree.guest();
    let fd = guest.open(&file, O_RDONLY).unwrap();
    let by_number = PathBuf::from(format!("/proc/self/fd/{fd}"));
    let attempts: &[(i64, Arguments)] = &[
        (SYS_open, &[&file, &O_WRONLY]),
        (SYS_open, &[&file, &O_TRUNC]),
        (SYS_open, &[&file, &O_ACCMODE]),
        (SYS_open, &[&alias, &O_RDWR]),
        (SYS_open, &[&by_number, &O_RDWR]),
        (SYS_open, &[&new, &O_CREAT]),
        (SYS_open, &[&tree.at("read"), &(O_TMPFILE | O_RDWR)]),
        (SYS_write, &[&fd, &"x", &1]),
        (SYS_truncate, &[&file]),
        (SYS_truncate, &[&by_number]),
        (SYS_ftruncate, &[&fd]),
        (SYS_fallocate, &[&fd, &0, &0, &100]),
        (SYS_chmod, &[&alias]),
        (SYS_chmod, &[&by_number]),
        (SYS_fchmod, &[&fd]),
        (SYS_fchown, &[&fd, &-1, &-1]),
        (SYS_fchownat, &[&fd, &"", &-1, &-1, &AT_EMPTY_PATH]),
        (SYS_utimensat, &[&fd]),
        (SYS_utimes, &[&file]),
        (SYS_fsetxattr, &[&fd, &"user.x", &"y", &1]),
        (SYS_access, &[&file, &W_OK]),
        (SYS_link, &[&file, &spare]),
        (SYS_link, &[&own, &new]),
        (SYS_linkat, &[&AT_FDCWD, &alias, &AT_FDCWD, &spare, &AT_SYMLINK_FOLLOW]),
        (SYS_linkat, &[&AT_FDCWD, &by_number, &AT_FDCWD, &spare, &AT_SYMLINK_FOLLOW]),
        (SYS_linkat, &[&fd, &"", &AT_FDCWD, &spare, &AT_EMPTY_PATH]),
        (SYS_rename, &[&file, &spare]),
        (SYS_rename, &[&own, &file]),
        (SYS_rename, &[&tree.at("read"), &spare]),
        (SYS_renameat2, &[&AT_FDCWD, &own, &AT_FDCWD, &file, &RENAME_EXCHANGE]),
        (SYS_unlink, &[&file]),
        (SYS_mkdir, &[&new]),
        (SYS_mknod, &[&new]),
        (SYS_symlink, &[&"x", &new]),
    ];
    for (index, (number, arguments)) in attempts.iter().enumerate() {
        assert!(guest.call(*number, arguments).is_err(), "attempt {index}");
    }
    assert_eq!(state(), before);
    assert!(matches!(
        guest.files.for_mapping(fd),
        Ok(super::super::Mappable::File { writable: false, .. })
    ));
}

#[test]
fn a_grant_of_one_file_covers_nothing_else() {
    let tree = Tree::new();
    let (output, sibling) = (tree.at("secret/output"), tree.at("secret/file"));
    let mut guest = Guest::new(Policy::new().write(&output).read(tree.at("read/file")));
    assert_eq!(guest.contents(tree.at("read/file")).unwrap(), "read");
    assert_eq!(guest.contents(&output), Err(Errno::NOENT));
    assert_eq!(guest.call(SYS_symlink, &[&sibling, &output]), Err(Errno::ACCESS));
    assert_eq!(guest.call(SYS_mkdir, &[&output]), Err(Errno::ACCESS));
    assert_eq!(guest.call(SYS_rename, &[&sibling, &output]), Err(Errno::NOENT));
    assert_eq!(guest.contents(&sibling), Err(Errno::NOENT));

    let fd = guest.open(&output, O_CREAT | O_WRONLY).unwrap();
    guest.write(fd, "result").unwrap();
    assert_eq!(tree.contents("secret/output"), "result");
    assert_eq!(guest.call(SYS_unlink, &[&output]), Ok(0));
}

#[test]
fn a_write_grant_inside_a_read_grant_stays_in_place() {
    let tree = Tree::new();
    std::fs::create_dir(tree.at("read/inner")).unwrap();
    let mut guest = Guest::new(tree.policy().write(tree.at("read/inner")));
    assert_eq!(guest.call(SYS_rmdir, &[&tree.at("read/inner")]), Err(Errno::ACCESS));
    assert!(guest.open(tree.at("read/inner/new"), O_CREAT).is_ok());
    assert_eq!(guest.open(tree.at("read/inner/../new"), O_CREAT), Err(Errno::ACCESS));
}

#[test]
fn procfs_is_out_of_reach_of_a_grant_of_everything() {
    let tree = Tree::new();
    tree.link("proc", "/proc/self");
    let mut guest = Guest::new(Policy::new().read("/"));
    assert_eq!(guest.contents(tree.at("secret/file")).unwrap(), "secret");
    let hosts = PathBuf::from(format!("/proc/{}/environ", std::process::id()));
    for path in ["/proc/1".into(), "/proc/self/mem".into(), tree.at("proc/pagemap"), hosts] {
        assert_eq!(guest.open(&path, O_PATH), Err(Errno::NOENT), "{path:?}");
        assert!(matches!(guest.record.refusals().last(), Some(Refusal::Unsupported(_))));
    }
    // The kernel's half must refuse by itself, wherever procfs is mounted.
    let pinned = crate::monitor::files::paths::beneath::PathHandle::new(
        &guest.files.grants.host_root,
        "proc".as_ref(),
    );
    assert_eq!(pinned.err(), Some(crate::monitor::files::paths::beneath::ON_PROCFS));
}

#[test]
fn bad_grants_are_errors() {
    let tree = Tree::new();
    for (policy, words) in [
        (Policy::new().read(tree.at("none")), "none"),
        (Policy::new().write(tree.at("none/file")), "none/file"),
        (Policy::new().read("/proc/self/status"), "procfs"),
    ] {
        let error = Files::new(&policy, Role::Library, None).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_directory_swapped_for_a_link_mid_call_leads_nowhere() {
    let tree = Tree::new();
    std::fs::create_dir(tree.at("write/real")).unwrap();
    std::fs::write(tree.at("write/real/file"), "inside").unwrap();
    tree.link("write/link", "../secret");
    let (real, link, done) = (tree.at("write/real"), tree.at("write/link"), AtomicBool::new(false));
    let (mut guest, mut seen) = (tree.guest(), std::collections::BTreeSet::new());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            use rustix::fs::{CWD, RenameFlags, renameat_with};
            while !done.load(Ordering::Relaxed) {
                renameat_with(CWD, &real, CWD, &link, RenameFlags::EXCHANGE).unwrap();
            }
        });
        for _ in 0..3000 {
            seen.extend(guest.contents(real.join("file")));
        }
        done.store(true, Ordering::Relaxed);
    });
    assert!(!seen.contains("secret"));
}

#[test]
fn files_never_gain_privileges() {
    let tree = Tree::new();
    let (mut guest, new) = (tree.guest(), tree.at("write/new"));
    guest.call(SYS_umask, &[&0]).unwrap();
    assert_eq!(guest.call(SYS_creat, &[&new, &0o4777]), Err(Errno::PERM));
    guest.call(SYS_creat, &[&new, &0o777]).unwrap();
    assert_eq!(guest.call(SYS_chmod, &[&new, &0o2750]), Err(Errno::PERM));
    assert_eq!(guest.stat(&new).unwrap().mode & 0o7777, 0o777);
    let capability: Arguments = &[&new, &"security.capability", &"", &0];
    assert_eq!(guest.call(SYS_setxattr, capability), Err(Errno::PERM));

    let owner = guest.stat(&new).unwrap().user;
    assert_eq!(guest.call(SYS_chown, &[&new, &owner, &-1]), Ok(0));
    assert_eq!(guest.call(SYS_chown, &[&new, &(owner + 1), &-1]), Err(Errno::PERM));
    let node = tree.at("write/node");
    assert_eq!(guest.call(SYS_mknod, &[&node, &(S_IFCHR | 0o666), &0x103]), Err(Errno::PERM));

    std::fs::set_permissions(&new, std::fs::Permissions::from_mode(0o4755)).unwrap();
    assert_eq!(guest.open(&new, O_WRONLY), Err(Errno::PERM));
}

#[test]
fn a_given_directory_is_no_grant() {
    let tree = Tree::new();
    let directory = std::fs::File::open(tree.at("secret")).unwrap();
    let mut guest = Guest::new(Policy::new().descriptor(5, directory));
    assert_eq!(guest.call(SYS_openat, &[&5, &"file"]), Err(Errno::ACCESS));
    assert_eq!(guest.contents("/dev/fd/5/file"), Err(Errno::NOENT));
    assert_eq!(guest.call(SYS_fchdir, &[&5]), Err(Errno::ACCESS));
    assert_eq!(guest.call(SYS_fchmod, &[&5, &0o777]), Err(Errno::PERM));
}
