//! Hosts that give up root and the file system, or never had them.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use cofferdam::{ErrorKind, Image};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::thread::CapabilitySet;
use testkit::needs::{self, is_root};
use testkit::tenant::{self, Tenant};
use testkit::{child, fails, policy};

use crate::daemons::can_open;

const NOBODY: u32 = 65534;

fn drop_root() {
    // SAFETY: an empty list is not read, and the rest take only numbers.
    unsafe {
        assert_eq!(libc::setgroups(0, std::ptr::null()), 0);
        assert_eq!(libc::setgid(NOBODY), 0);
        assert_eq!(libc::setuid(NOBODY), 0);
    }
}

#[test]
fn the_host_can_chroot_and_drop_root_after_loading() {
    needs::capability(CapabilitySet::SYS_CHROOT);
    child::passes(|| {
        let (tenant, jail) = (Tenant::load(), tempfile::tempdir().unwrap());
        let mut earlier = tenant.spawn();
        // A directory that has been removed is as empty as can be, and leaves nothing behind.
        std::env::set_current_dir(&jail).unwrap();
        jail.close().unwrap();
        std::os::unix::fs::chroot(".").unwrap();
        drop_root();
        assert!(!std::path::Path::new("/proc").exists());

        tenant.exercise();
        let crash = earlier.call(&tenant.fail, (0,)).unwrap_err();
        assert!(format!("{crash:#}").contains("in fail"), "{crash:#}");
        child::passes_in_fork(|| tenant.exercise());
    });
}

#[test]
fn grants_outlast_a_chroot_and_the_loss_of_root() {
    needs::capability(CapabilitySet::SYS_CHROOT);
    // A child that has left root behind cannot remove a directory, so only the parent makes one.
    let tree = (!child::is_child()).then(|| tempfile::tempdir().unwrap());
    let path = tree.as_ref().map_or("", |tree| tree.path().to_str().unwrap());
    let ended = child::run(&[("TREE", path)], || {
        let at = |name: &str| PathBuf::from(std::env::var_os("TREE").unwrap()).join(name);
        ["read", "jail"].into_iter().for_each(|name| std::fs::create_dir(at(name)).unwrap());
        std::fs::write(at("read/file"), "").unwrap();
        std::os::unix::fs::symlink("read", at("link")).unwrap();
        for (name, mode) in [("", 0o700), ("read", 0o755), ("read/file", 0o644)] {
            std::fs::set_permissions(at(name), Permissions::from_mode(mode)).unwrap();
        }
        let image = Image::open_with(tenant::library(), &policy().read(at("read"))).unwrap();
        std::os::unix::fs::chroot(at("jail")).unwrap();
        assert!(can_open(&image, &at("link/file")).unwrap());
        drop_root();
        assert!(can_open(&image, &at("read/./file")).unwrap());
    });
    ended.assert_exit(child::PASSED);
}

#[test]
fn a_device_needs_a_grant_of_its_own() {
    needs::device_nodes();
    let directory = tempfile::tempdir().unwrap();
    let node = directory.path().join("null");
    mknodat(CWD, &node, FileType::CharacterDevice, Mode::RUSR, makedev(1, 3)).unwrap();
    let granted = |path| Image::open_with(tenant::library(), &policy().read(path)).unwrap();
    fails(can_open(&granted(directory.path()), &node), ErrorKind::Refused, "null");
    assert!(can_open(&granted(&node), &node).unwrap());
}

#[test]
fn the_host_need_not_be_root() {
    child::passes(|| {
        // The build directory may be closed to other users.
        let directory = tempfile::tempdir().unwrap();
        let library = directory.path().join("tenant.so");
        std::fs::copy(tenant::library(), &library).unwrap();
        for path in [directory.path(), &library] {
            std::fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
        }
        child::passes_in_fork(|| {
            if is_root() {
                drop_root();
            }
            Tenant::open(&library).unwrap().exercise();
        });
    });
}
