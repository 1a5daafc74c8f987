use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};

use rustix::event::PollFlags;

use super::*;
use crate::Refusal;

fn loopback(guest: &mut Guest, port: u16) -> u64 {
    let (family, ip) = ((AF_INET as u16).to_ne_bytes(), Ipv4Addr::LOCALHOST.octets());
    guest.put(&[&family[..], &port.to_be_bytes(), &ip, &[0; 8]].concat())
}

#[test]
fn a_blocking_write_completes_across_waits() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut guest = Guest::new(Policy::new().descriptor(1, writer));
    let sent: Vec<u32> = (0..1 << 19).collect();
    let from = guest.put(&sent);
    let (mut call, wait) = guest.start(SYS_write, &[&1, &from, &(2 << 20)]);
    assert!(call.transferred > 0 && wait.restartable);
    assert_eq!(wait.descriptors[0].1, PollFlags::OUT);
    let collector = std::thread::spawn(move || {
        let mut received = vec![0; 2 << 20];
        reader.read_exact(&mut received).map(|()| received)
    });
    assert_eq!(guest.finish(&mut call).unwrap(), 2 << 20);
    assert!(collector.join().unwrap().unwrap() == bytemuck::cast_slice::<u32, u8>(&sent));
}

#[test]
fn a_read_waits_and_a_bad_buffer_loses_nothing() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    let mut guest = Guest::new(Policy::new().descriptor(0, reader));
    let into = guest.space(9);
    let (mut call, _) = guest.start(SYS_read, &[&0, &into, &9]);
    writer.write_all(b"late").unwrap();
    assert_eq!(guest.call(SYS_read, &[&0, &8, &9]), Err(Errno::FAULT));
    assert_eq!(guest.attempt(&mut call).unwrap(), 4);
    guest.call(SYS_fcntl, &[&0, &F_SETFL, &O_NONBLOCK]).unwrap();
    assert_eq!(guest.read(0, 1), Err(Errno::AGAIN));
}

#[test]
fn a_long_transfer_yields() {
    let mut guest = Guest::new(Policy::new());
    let (zero, into) = (guest.open("/dev/zero", O_RDONLY).unwrap(), guest.space(17 << 20));
    let (mut call, wait) = guest.start(SYS_read, &[&zero, &into, &(17 << 20)]);
    assert!(wait.descriptors.is_empty() && wait.until.is_some());
    assert_eq!(guest.attempt(&mut call).unwrap(), 17 << 20);
}

#[test]
fn opening_a_fifo_does_not_block_the_host() {
    let tree = Tree::new();
    let (mut guest, fifo) = (tree.guest(), tree.at("write/fifo"));
    guest.call(SYS_mknod, &[&fifo, &(S_IFIFO | 0o600)]).unwrap();
    let (mut opening, _) = guest.start(SYS_open, &[&fifo, &O_WRONLY]);
    let (mut other, _) = guest.start(SYS_open, &[&fifo, &O_RDONLY]);
    let writer = guest.attempt(&mut opening).unwrap();
    let (reader, into) = (guest.attempt(&mut other).unwrap(), guest.space(9));
    let (mut reading, _) = guest.start(SYS_read, &[&reader, &into, &9]);
    guest.write(writer, "hello").unwrap();
    assert_eq!(guest.attempt(&mut reading).unwrap(), 5);
}

/// Runs again in a child that these signals would kill, with a limit on the size of files.
#[test]
fn writes_raise_no_signal_in_the_host() {
    if std::env::var_os("COFFERDAM_TEST_CHILD").is_none() {
        let name = std::thread::current().name().unwrap().to_owned();
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output =
            child.args(["--exact", &name]).env("COFFERDAM_TEST_CHILD", "1").output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
        return;
    }
    #[expect(unsafe_code, reason = "a C host does not ignore `SIGPIPE`, as Rust does")]
    // SAFETY: the default action runs no code of ours.
    let _ = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let limit = rustix::process::Rlimit { current: Some(100), maximum: Some(100) };
    rustix::process::setrlimit(rustix::process::Resource::Fsize, limit).unwrap();

    let tree = Tree::new();
    let mut guest = Guest::new(tree.policy().descriptor(1, std::io::pipe().unwrap().1));
    let [reader, writer] = guest.pipe();
    guest.call(SYS_close, &[&reader]).unwrap();
    for fd in [1, writer] {
        let mut call = guest.prepare(SYS_write, &[&fd, &"x", &1]);
        assert!(matches!(guest.attempt(&mut call), Err(Stall::BrokenPipe)));
    }
    let fd = guest.open(tree.at("write/file"), O_WRONLY).unwrap();
    assert_eq!(guest.write(fd, &"x".repeat(200)), Ok(100));
    assert_eq!(guest.write(fd, "x"), Err(Errno::FBIG));
    assert_eq!(guest.call(SYS_ftruncate, &[&fd, &200]), Err(Errno::FBIG));
}

#[test]
fn poll_select_and_epoll_wake_for_a_pipe() {
    let mut guest = Guest::new(Policy::new());
    let [reader, writer] = guest.pipe();
    let (entries, mask) = (guest.put(&[reader as i32, POLLIN.into(), -1, 0]), guest.put(&[6u64]));
    let (set, events) = (guest.put(&[1u64 << reader]), guest.space(24));
    let (epoll, event) = (guest.call(SYS_epoll_create1, &[]).unwrap(), guest.put(&[EPOLLIN, 7, 9]));
    guest.call(SYS_epoll_ctl, &[&epoll, &EPOLL_CTL_ADD, &reader, &event]).unwrap();
    assert_eq!(guest.call(SYS_poll, &[&entries, &2, &0]), Ok(0));

    let waiting = [
        guest.start(SYS_ppoll, &[&entries, &2, &0, &mask, &8]),
        guest.start(SYS_select, &[&64, &set]),
        guest.start(SYS_epoll_wait, &[&epoll, &events, &2, &3_600_000]),
    ];
    assert!(waiting[0].1.mask == Some(6) && waiting[2].1.until.is_some());
    guest.write(writer, "x").unwrap();
    for (mut call, wait) in waiting {
        assert!(wait.descriptors.len() == 1 && !wait.restartable);
        assert_eq!(guest.attempt(&mut call).unwrap(), 1);
    }
    assert_eq!(guest.get::<[i16; 4]>(entries)[3], POLLIN);
    assert_eq!(guest.get::<u64>(set), 1 << reader);
    assert_eq!(guest.get::<[i32; 3]>(events), [EPOLLIN, 7, 9]);
}

#[test]
fn a_given_socket_reaches_only_its_peer() {
    let [given, peer, other] = [(); 3].map(|()| UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    given.connect(peer.local_addr().unwrap()).unwrap();
    let mut guest = Guest::new(Policy::new().descriptor(3, given));
    let elsewhere = loopback(&mut guest, other.local_addr().unwrap().port());
    assert_eq!(guest.call(SYS_sendto, &[&3, &"x", &1, &0, &elsewhere, &16]), Err(Errno::ACCESS));
    assert_eq!(guest.call(SYS_connect, &[&3, &elsewhere, &16]), Err(Errno::ACCESS));
    assert_eq!(guest.call(SYS_socket, &[&AF_INET, &SOCK_STREAM]), Err(Errno::ACCESS));
    assert_eq!(guest.record.refusals(), [Refusal::Network]);
    assert_eq!(guest.write(3, "hello"), Ok(5));
    assert_eq!(peer.recv(&mut [0; 9]).unwrap(), 5);
}

#[test]
fn the_network_grant_allows_tcp_but_not_raw_sockets() {
    let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut guest = Guest::new(Policy { network: true, ..Policy::new() });
    assert_eq!(guest.call(SYS_socket, &[&AF_INET, &SOCK_RAW, &1]), Err(Errno::ACCESS));
    let fd = guest.call(SYS_socket, &[&AF_INET, &SOCK_STREAM]).unwrap();
    let address = loopback(&mut guest, server.local_addr().unwrap().port());
    let mut connecting = guest.prepare(SYS_connect, &[&fd, &address, &16]);
    assert_eq!(guest.finish(&mut connecting).unwrap(), 0);
    let (into, length) = (guest.space(16), guest.put(&[16]));
    guest.call(SYS_getpeername, &[&fd, &into, &length]).unwrap();
    assert_eq!(guest.get::<[u8; 16]>(into), guest.get::<[u8; 16]>(address));
    let filter: Arguments = &[&fd, &SOL_SOCKET, &SO_ATTACH_FILTER, &into, &16];
    assert_eq!(guest.call(SYS_setsockopt, filter), Err(Errno::NOPROTOOPT));

    let mut accepted = server.accept().unwrap().0;
    accepted.write_all(b"ab").unwrap();
    let (mut receiving, _) = guest.start(SYS_recvfrom, &[&fd, &into, &4, &MSG_WAITALL]);
    accepted.write_all(b"cd").unwrap();
    assert_eq!(guest.finish(&mut receiving).unwrap(), 4);
    assert_eq!(guest.text(into, 4), "abcd");
}
