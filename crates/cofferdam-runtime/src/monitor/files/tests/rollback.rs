use super::*;
use crate::ErrorKind;

#[test]
fn copies_have_their_own_offsets_flags_and_descriptors() {
    let tree = Tree::new();
    let mut original = tree.guest();
    let fd = original.open(tree.at("write/file"), O_RDONLY).unwrap();
    let twin = original.call(SYS_dup, &[&fd]).unwrap();
    assert_eq!(original.read(fd, 1).unwrap(), "w");
    let flags = original.call(SYS_fcntl, &[&fd, &F_GETFL]);
    original.call(SYS_umask, &[&0o27]).unwrap();
    let frozen = original.files.checkpoint().unwrap();
    assert_eq!(original.read(fd, 9).unwrap(), "rite");

    for _ in 0..2 {
        let mut copy = Guest::with(frozen.instantiate());
        assert_eq!(copy.call(SYS_fcntl, &[&fd, &F_GETFL]), flags);
        assert_eq!(copy.call(SYS_umask, &[&0]), Ok(0o27));
        assert_eq!(copy.read(fd, 2).unwrap(), "ri");
        assert_eq!(copy.read(twin, 2).unwrap(), "te");
        assert_eq!(copy.contents("file"), Err(Errno::NOENT));
        copy.call(SYS_chdir, &[&tree.at("read")]).unwrap();
        copy.call(SYS_fcntl, &[&fd, &F_SETFL, &O_NONBLOCK]).unwrap();
        copy.call(SYS_close_range, &[&0, &-1]).unwrap();
        assert_eq!(copy.read(twin, 1), Err(Errno::BADF));
    }
}

#[test]
fn copies_list_a_directory_independently() {
    let tree = Tree::new();
    let next = |guest: &mut Guest, fd: u64| {
        let into = guest.space(32);
        let length = guest.call(SYS_getdents64, &[&fd, &into, &32]).unwrap();
        (length > 0).then(|| guest.memory.read_c_string(into + 19, 9).unwrap().unwrap())
    };
    let mut original = tree.guest();
    let fd = original.open(tree.at("read"), O_DIRECTORY).unwrap();
    let mut names = Vec::from_iter(next(&mut original, fd));
    let mut copy = Guest::with(original.files.checkpoint().unwrap().instantiate());
    while let Some(name) = next(&mut original, fd) {
        assert_eq!(next(&mut copy, fd).as_ref(), Some(&name));
        names.push(name);
    }
    names.sort();
    assert_eq!(names, [&b"."[..], b"..", b"file"]);
}

#[test]
fn a_given_descriptor_keeps_the_kernels_offset() {
    let tree = Tree::new();
    let file = std::fs::File::open(tree.at("secret/file")).unwrap();
    let frozen = Files::new(&Policy::new().descriptor(0, file), Role::Library, None).unwrap();
    assert_eq!(Guest::with(frozen.instantiate()).read(0, 3).unwrap(), "sec");
    assert_eq!(Guest::with(frozen.instantiate()).read(0, 3).unwrap(), "ret");
}

#[test]
fn a_checkpoint_names_what_it_cannot_copy() {
    let mut guest = Guest::new(Policy::new().scratch_directory());
    let (pair, lowest) = (guest.space(8), 3);
    let obstacles: [(i64, Arguments, &str); 6] = [
        (SYS_pipe, &[&pair], "descriptor 3 is a pipe"),
        (SYS_socketpair, &[&AF_UNIX, &SOCK_STREAM, &0, &pair], "a socket"),
        (SYS_eventfd, &[], "an eventfd"),
        (SYS_epoll_create1, &[], "an epoll"),
        (SYS_open, &[&"/tmp", &O_DIRECTORY], "in the scratch directory"),
        (SYS_mkdir, &[&"/tmp/left", &0o700], "holds \"left\""),
    ];
    for (number, arguments, words) in obstacles {
        assert!(guest.files.checkpoint().is_ok());
        guest.call(number, arguments).unwrap();
        let error = guest.files.checkpoint().err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains(words), "{error}");
        guest.call(SYS_close_range, &[&lowest, &-1]).unwrap();
    }
}
