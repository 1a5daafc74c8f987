//! Making system calls fail, as an old kernel or a container would. Each filter holds for the
//! calling thread, and for those that it starts.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};

pub fn forbid(calls: &[i64], errno: i32) {
    let refuse = |&call: &i64| [skip_unless(call as u32, 1), fail_with(errno)];
    install([load(0)].into_iter().chain(calls.iter().flat_map(refuse)));
}

pub fn forbid_ioctl(request: u32) {
    const SECOND_ARGUMENT: u32 = 24;
    install([
        load(0),
        skip_unless(libc::SYS_ioctl as u32, 3),
        load(SECOND_ARGUMENT),
        skip_unless(request, 1),
        fail_with(libc::ENOTTY),
    ]);
}

fn step(code: u32, jf: u8, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf, k }
}

fn load(offset: u32) -> sock_filter {
    step(BPF_LD | BPF_W | BPF_ABS, 0, offset)
}

fn skip_unless(value: u32, steps: u8) -> sock_filter {
    step(BPF_JMP | BPF_JEQ, steps, value)
}

fn fail_with(errno: i32) -> sock_filter {
    step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | errno as u32)
}

fn install(steps: impl IntoIterator<Item = sock_filter>) {
    let mut steps = Vec::from_iter(steps);
    steps.push(step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the filter.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter), 0);
    }
}
