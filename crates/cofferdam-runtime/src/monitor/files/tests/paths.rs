use super::*;

#[test]
fn links_outside_a_grant_may_lead_into_it() {
    let tree = Tree::new();
    tree.link("lib", "read");
    tree.link("secret/alternative", "../lib/file");
    tree.link("write/program", tree.at("secret/alternative"));
    let mut guest = tree.guest();
    for path in ["lib/file", "lib/../read/./file", "write/program"] {
        assert_eq!(guest.contents(tree.at(path)).unwrap(), "read", "{path}");
    }
    assert_eq!(guest.read_link(tree.at("lib")).unwrap(), Path::new("read"));
    assert_eq!(guest.call(SYS_unlink, &[&tree.at("lib")]), Err(Errno::NOENT));
    assert_eq!(guest.record.missing_grants().len(), 1);
}

#[test]
fn errors_inside_a_grant_are_the_kernels() {
    let tree = Tree::new();
    tree.link("write/loop", "loop");
    tree.link("write/dangling", "none");
    tree.link("write/to-file", "file");
    tree.link("write/to-self", ".");
    let mut guest = tree.guest();
    let names =
        ["", ".", "file", "file/", "file/.", "file/..", "file/x", "none/", "none/..", "loop"];
    let links =
        ["loop/x", "dangling/", "to-file", "to-file/", "to-self", "to-self/", "to-self/file"];
    for name in names.into_iter().chain(links) {
        let path = tree.at("write").join(name);
        for flags in
            [O_RDONLY, O_WRONLY, O_NOFOLLOW, O_DIRECTORY, O_PATH | O_NOFOLLOW | O_DIRECTORY]
        {
            let native_flags = rustix::fs::OFlags::from_bits_retain(flags as u32);
            let native = rustix::fs::open(&path, native_flags, rustix::fs::Mode::empty());
            assert_eq!(guest.open(&path, flags).err(), native.err(), "{name} {flags:o}");
        }
    }
    assert_eq!(guest.record.refusals(), []);
    assert_eq!(guest.open("a/".repeat(2048), O_RDONLY), Err(Errno::NAMETOOLONG));
}

#[test]
fn open_directories_follow_the_guests_renames() {
    let tree = Tree::new();
    let mut guest = tree.guest();
    guest.call(SYS_mkdir, &[&tree.at("write/old/"), &0o755]).unwrap();
    guest.call(SYS_chdir, &[&tree.at("write/old")]).unwrap();
    let directory = guest.open(".", O_DIRECTORY).unwrap();
    guest.call(SYS_rename, &[&"../old", &"../new"]).unwrap();
    guest.call(SYS_renameat, &[&directory, &"../file", &directory, &"moved"]).unwrap();
    assert_eq!(tree.contents("write/new/moved"), "write");
    assert_eq!(guest.contents("moved").unwrap(), "write");
}

#[test]
fn times_and_links_are_set_without_following() {
    let tree = Tree::new();
    let (mut guest, link) = (tree.guest(), tree.at("write/link"));
    guest.call(SYS_symlink, &[&"file", &link]).unwrap();
    let (early, late) = (guest.put(&[1i64, 2, 3, 4]), guest.put(&[5i64, 6, 7, 8]));
    guest.call(SYS_utimes, &[&link, &early]).unwrap();
    guest.call(SYS_utimensat, &[&AT_FDCWD, &link, &late, &AT_SYMLINK_NOFOLLOW]).unwrap();
    assert_eq!(guest.stat(&link).unwrap().modified, [3, 4000]);

    let into = guest.space(256);
    guest.call(SYS_statx, &[&AT_FDCWD, &link, &AT_SYMLINK_NOFOLLOW, &0xfff, &into]).unwrap();
    let field = |offset: usize| into + offset as u64;
    assert_eq!(guest.get::<[i64; 2]>(field(std::mem::offset_of!(statx, stx_mtime))), [7, 8]);
    assert_eq!(guest.get::<u64>(field(std::mem::offset_of!(statx, stx_size))), 4);
}

#[test]
fn each_domain_has_its_own_scratch_directory() {
    let tree = Tree::new();
    let frozen = Files::new(&tree.policy().scratch_directory(), Role::Library, None).unwrap();
    let [mut first, mut second] = [(); 2].map(|()| Guest::with(frozen.instantiate()));
    assert!(first.files.scratch.is_none());
    let fd = first.open("/tmp/note", O_CREAT | O_WRONLY).unwrap();
    first.write(fd, "mine").unwrap();
    assert_eq!(first.contents("/tmp/../tmp/note").unwrap(), "mine");
    assert_eq!(second.contents("/tmp/note"), Err(Errno::NOENT));
    assert_eq!(first.stat("/tmp").unwrap().mode & 0o777, 0o700);
    assert_eq!(first.call(SYS_chmod, &[&"/tmp", &0o777]), Err(Errno::PERM));
    assert_eq!(first.contents(tree.at("read/file")).unwrap(), "read");
    assert!(first.contents(tree.at("secret/file")).is_err());
}

#[test]
fn scratch_is_removed_however_deep_and_closed_it_is() {
    let tree = Tree::new();
    let mut guest = Guest::new(Policy::new().scratch_directory());
    guest.call(SYS_mkdir, &[&"/tmp/a", &0o700]).unwrap();
    guest.call(SYS_symlink, &[&tree.at("secret"), &"/tmp/a/link"]).unwrap();
    for _ in 0..2100 {
        guest.call(SYS_mkdir, &[&"/tmp/b", &0o700]).unwrap();
        guest.call(SYS_rename, &[&"/tmp/a", &"/tmp/b/a"]).unwrap();
        guest.call(SYS_chmod, &[&"/tmp/b/a", &0]).unwrap();
        guest.call(SYS_rename, &[&"/tmp/b", &"/tmp/a"]).unwrap();
    }
    let directory =
        std::os::fd::AsRawFd::as_raw_fd(&**guest.files.scratch.as_ref().unwrap().directory);
    let path = std::fs::read_link(format!("/proc/self/fd/{directory}")).unwrap();
    assert!(path.exists());
    drop(guest);
    assert!(!path.exists());
    assert_eq!(tree.contents("secret/file"), "secret");
}
