use super::*;
use crate::Refusal;

#[test]
fn standard_streams_are_empty_discarded_and_captured() {
    let mut guest = Guest::new(Policy::new());
    assert_eq!(guest.read(0, 9).unwrap(), "");
    assert_eq!(guest.write(1, "lost"), Ok(4));
    guest.write(2, &"x".repeat(5000)).unwrap();
    let again = guest.open("/dev/stderr", O_WRONLY).unwrap();
    guest.write(again, "last words").unwrap();
    assert_eq!(guest.record.stderr().len(), 4096);
    assert!(guest.record.stderr().ends_with(b"xlast words"));
    guest.record.reset(&[]);
    assert_eq!(guest.record.stderr(), b"");
}

#[test]
fn a_given_standard_error_is_written_and_captured() {
    let (reader, writer) = std::io::pipe().unwrap();
    let mut guest = Guest::new(Policy::new().descriptor(2, writer).descriptor(0, reader));
    let (one, two) = (guest.put(b"one "), guest.put(b"two"));
    let parts = guest.put(&[one, 4, 0, 0, two, 3]);
    assert_eq!(guest.call(SYS_writev, &[&2, &parts, &3]), Ok(7));
    assert_eq!(guest.read(0, 99).unwrap(), "one two");
    assert_eq!(guest.record.stderr(), b"one two");
}

#[test]
fn built_in_devices_need_no_grant() {
    let mut guest = Guest::new(Policy::new());
    assert_eq!(guest.contents("/dev/zero").unwrap(), "\0".repeat(100));
    assert_ne!(guest.contents("/dev/urandom"), guest.contents("/dev/urandom"));
    let full = guest.open("/dev/full", O_WRONLY).unwrap();
    assert_eq!(guest.write(full, "x"), Err(Errno::NOSPC));
    assert_eq!(guest.stat("/dev/null").unwrap().special_device, makedev(1, 3));
}

#[test]
fn appends_seeks_and_positioned_writes_keep_the_offset_right() {
    let tree = Tree::new();
    let mut guest = tree.guest();
    let fd = guest.open(tree.at("write/file"), O_RDWR | O_APPEND).unwrap();
    guest.write(fd, "r").unwrap();
    assert_eq!(guest.call(SYS_lseek, &[&fd, &0, &SEEK_CUR]), Ok(6));
    guest.call(SYS_fcntl, &[&fd, &F_SETFL, &0]).unwrap();
    assert_eq!(guest.call(SYS_lseek, &[&fd, &-3, &SEEK_END]), Ok(3));
    guest.call(SYS_pwrite64, &[&fd, &"W", &1, &0]).unwrap();
    guest.write(fd, "T").unwrap();
    assert_eq!(guest.call(SYS_lseek, &[&fd, &-5, &SEEK_CUR]), Err(Errno::INVAL));
    assert_eq!(tree.contents("write/file"), "WriTer");
}

#[test]
fn the_descriptor_limit_is_checked_before_any_effect() {
    let tree = Tree::new();
    let mut guest = Guest::new(tree.policy().max_descriptors(4));
    let ends = guest.space(8);
    assert_eq!(guest.call(SYS_pipe, &[&ends]), Err(Errno::MFILE));
    assert_eq!(guest.call(SYS_dup2, &[&0, &4]), Err(Errno::BADF));
    assert_eq!(guest.call(SYS_dup, &[&0]), Ok(3));
    assert_eq!(guest.open(tree.at("write/file"), O_WRONLY | O_TRUNC), Err(Errno::MFILE));
    assert_eq!(tree.contents("write/file"), "write");
    assert_eq!(guest.record.refusals(), [Refusal::Limit("max_descriptors")]);
}

#[test]
fn the_record_keeps_the_latest_distinct_refusals() {
    let mut record = Record::default();
    let refusal = |number: u32| Refusal::Read(number.to_string().into());
    (0..20).chain([19, 4]).for_each(|number| record.refuse(refusal(number)));
    assert_eq!(record.refusals(), Vec::from_iter((5..20).chain([4]).map(refusal)));
}

/// Without a network grant and with only a scratch directory, no value can name anything real.
#[test]
fn extreme_arguments_cause_no_panic() {
    let frozen = Files::new(&Policy::new().scratch_directory(), Role::Library, None).unwrap();
    let (mut random, mut served) = (0x9e37_79b9_7f4a_7c15_u64, 0);
    // `fallocate` would fill the disk.
    for number in (0..470).filter(|&number| number != SYS_fallocate) {
        let mut guest = Guest::with(frozen.instantiate());
        let words = [0, 1, 2, 3, 4, 5, 6, 7, 8, 1 << 31, i64::MAX as u64, 1 << 63, u64::MAX];
        let mut values = words.to_vec();
        values.extend(words[9..].iter().map(|&word| guest.put(&[word; 16])));
        values.extend([guest.put(&[1, i64::MAX, i64::MAX, 0]), "/tmp/file".pass(&mut guest)]);
        let pair = guest.space(8);
        guest.open("/tmp/file", O_CREAT | O_RDWR).unwrap();
        guest.pipe();
        guest.call(SYS_socketpair, &[&AF_UNIX, &SOCK_STREAM, &0, &pair]).unwrap();
        guest.call(SYS_epoll_create1, &[]).unwrap();
        for _ in 0..1000 {
            let registers = [(); 6].map(|()| {
                random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                values[(random >> 33) as usize % values.len()]
            });
            let mut call = Syscall::new(number, registers, false);
            let reply = guest.attempt(&mut call);
            assert!(!matches!(reply, Ok(result) if result > i64::MAX as u64), "{call:?}");
            served += usize::from(!matches!(reply, Err(Stall::Failed(Errno::NOSYS))));
        }
    }
    assert!(served > 100_000);
}
