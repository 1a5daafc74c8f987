//! Hosts that give up root and the file system, or never had them.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use rustix::thread::CapabilitySet;
use testkit::child;
use testkit::needs::{self, is_root};
use testkit::tenant::{self, Tenant};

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
