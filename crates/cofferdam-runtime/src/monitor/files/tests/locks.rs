use super::*;
use crate::monitor::files::descriptors::locks::GuestLock;

fn range(guest: &mut Guest, kind: i32, start: i64, length: i64) -> u64 {
    guest.put(&[GuestLock { kind: kind as i16, whence: 0, padding: 0, start, length, process: 0 }])
}

fn lock(guest: &mut Guest, fd: u64, kind: i32, start: i64, length: i64) -> Result<u64, Errno> {
    let range = range(guest, kind, start, length);
    guest.call(SYS_fcntl, &[&fd, &F_SETLK, &range])
}

/// Two clones of a guest that had opened the file, and its descriptor.
fn clones(tree: &Tree) -> (Guest, Guest, u64) {
    let mut first = tree.guest();
    let fd = first.open(tree.at("write/file"), O_RDWR).unwrap();
    let second = Guest::with(first.files.checkpoint().unwrap().instantiate());
    (first, second, fd)
}

#[test]
fn clones_exclude_each_other_until_one_is_rolled_back() {
    let tree = Tree::new();
    let (mut first, mut second, fd) = clones(&tree);
    assert_eq!(lock(&mut first, fd, F_WRLCK, 10, 5), Ok(0));
    assert_eq!(lock(&mut second, fd, F_RDLCK, 14, 1), Err(Errno::AGAIN));
    assert_eq!(lock(&mut second, fd, F_WRLCK, 15, 0), Ok(0));
    let query = range(&mut second, F_RDLCK, 0, 0);
    second.call(SYS_fcntl, &[&fd, &F_GETLK, &query]).unwrap();
    let found: GuestLock = second.get(query);
    assert_eq!((found.kind.into(), found.start, found.length), (F_WRLCK, 10, 5));

    first.call(SYS_flock, &[&fd, &LOCK_EX]).unwrap();
    let wanted = range(&mut second, F_WRLCK, 10, 1);
    let (mut by_range, _) = second.start(SYS_fcntl, &[&fd, &F_SETLKW, &wanted]);
    let (mut whole, _) = second.start(SYS_flock, &[&fd, &LOCK_SH]);
    drop(first);
    assert!(second.finish(&mut by_range).is_ok() && second.finish(&mut whole).is_ok());
}

#[test]
fn record_locks_belong_to_the_domain_and_end_with_any_close() {
    let tree = Tree::new();
    let (mut first, mut second, fd) = clones(&tree);
    let read_only = first.open(tree.at("write/file"), O_RDONLY).unwrap();
    assert_eq!(lock(&mut first, read_only, F_WRLCK, 0, 1), Err(Errno::BADF));
    assert_eq!(lock(&mut first, read_only, F_RDLCK, 0, 1), Ok(0));
    assert_eq!(lock(&mut first, fd, F_WRLCK, 0, 1), Ok(0));
    first.call(SYS_close, &[&read_only]).unwrap();
    assert_eq!(lock(&mut second, fd, F_WRLCK, 0, 0), Ok(0));
}

#[test]
fn a_checkpoint_waits_for_the_last_byte_to_be_unlocked() {
    let tree = Tree::new();
    let (mut guest, _, fd) = clones(&tree);
    lock(&mut guest, fd, F_RDLCK, 0, 3).unwrap();
    for byte in [1, 0, 2] {
        assert!(guest.files.checkpoint().err().unwrap().to_string().contains("write/file"));
        lock(&mut guest, fd, F_UNLCK, byte, 1).unwrap();
    }
    assert!(guest.files.checkpoint().is_ok());
}
