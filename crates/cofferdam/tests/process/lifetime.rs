//! What a child holds, what it costs while it waits, and how it ends.

use std::io::{Read, Write};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use cofferdam::{Domain, ErrorKind, Image, Ptr};
use rustix::thread::CapabilitySet;
use testkit::observe::Process;
use testkit::tenant::{Meeting, Tenant};
use testkit::{child, needs};

use crate::{load_tenant, policy};

/// A domain that has counted to one, and its child.
fn running(tenant: &Tenant) -> (Domain, Process) {
    let mut domain = tenant.spawn();
    let process = Process::started_by(|| assert_eq!(tenant.count(&mut domain), 1));
    (domain, process)
}

#[test]
fn it_needs_no_privileges_and_can_gain_none() {
    child::passes(|| {
        // SAFETY: it takes only a number. It fails, and changes nothing, unless we are root.
        unsafe { libc::setuid(65534) };
        let libc = Image::open_with("libc.so.6", &policy()).unwrap();
        let (abs, mut domain) = (libc.function::<fn(i32) -> i32>("abs"), libc.spawn().unwrap());
        let abs = abs.unwrap();
        let process = Process::started_by(|| assert_eq!(domain.call(&abs, (-3,)).unwrap(), 3));
        for (field, value) in
            [("CapEff", "0000000000000000"), ("NoNewPrivs", "1"), ("Seccomp", "2")]
        {
            assert_eq!(process.status(field).unwrap(), value, "{field}");
        }
    });
}

#[test]
fn it_holds_nothing_of_the_hosts() {
    const BALLAST_KIB: usize = 256 << 10;
    static IN_DATA: u64 = 1;
    child::passes(|| {
        let (on_heap, on_stack) = (vec![0u64; BALLAST_KIB << 7], 1u64);
        let tenant = load_tenant();
        let (mut domain, process) = running(&tenant);
        let size = process.status("VmSize").unwrap();
        assert!(size.trim_end_matches(" kB").parse::<usize>().unwrap() < BALLAST_KIB / 4, "{size}");

        let strlen = tenant.function::<fn(Ptr<u8>) -> usize>("strlen");
        for address in [&raw const IN_DATA, &raw const on_stack, on_heap.as_ptr()] {
            let error = domain.call(&strlen, (Ptr::at(address.addr() as u64),)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::BadRead);
        }
    });
}

#[test]
fn it_has_none_of_the_hosts_mappings_descriptors_or_environment() {
    needs::capability(CapabilitySet::SYS_PTRACE);
    child::passes(|| {
        let _open_file = tempfile::tempfile().unwrap();
        let (_domain, process) = running(&load_tenant());
        let read = |name| std::fs::read_to_string(format!("/proc/{}/{name}", process.0));
        let maps = read("maps").unwrap();
        let is_ours = |line: &str| ["memfd:cofferdam", "[v"].iter().any(|it| line.contains(it));
        // The guest's own C library is mapped from the installed files, below 4 GiB.
        let is_guests = |line: &str| line.find('-') == Some(8) && line.contains(" r-xp ");
        let is_fit = |line| is_ours(line) || is_guests(line) || line.contains(" r--p ");
        assert!(maps.lines().all(is_fit), "{maps}");
        assert_eq!(read("environ").unwrap_or_default(), "");
        for entry in std::fs::read_dir(format!("/proc/{}/fd", process.0)).unwrap() {
            let file = entry.unwrap().path().read_link().unwrap().display().to_string();
            assert!(is_ours(&file) || file.starts_with("socket:"), "{file}");
        }
    });
}

#[test]
fn an_idle_domain_uses_no_cpu() {
    child::passes(|| {
        let tenant = load_tenant();
        let (mut domain, process) = running(&tenant);
        domain.set_timeout(Some(Duration::from_secs(3600)));
        assert_eq!(tenant.count(&mut domain), 2);

        // A process that is asleep twice, with no switch between, has not run.
        let switches = || {
            child::wait_until(|| process.is_in_state('S'));
            ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"].map(|it| process.status(it))
        };
        std::thread::sleep(Duration::from_millis(20));
        child::wait_until(|| {
            let before = switches();
            std::thread::sleep(Duration::from_millis(1100));
            switches() == before
        });
        assert_eq!(tenant.count(&mut domain), 3);
    });
}

#[test]
fn it_outlives_the_thread_that_started_it() {
    child::passes(|| {
        let tenant = load_tenant();
        let (mut domain, process) =
            std::thread::scope(|scope| scope.spawn(|| running(&tenant)).join().unwrap());
        assert_eq!(tenant.count(&mut domain), 2);
        assert!(Process::this().children().contains(&process));
    });
}

/// The host has an idle child and a busy one. It has also forked, and that copy lives on.
#[test]
fn it_dies_with_a_host_that_is_killed() {
    child::passes(|| {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid())).unwrap();
        let ((mut news, mut tell), (mut ended, end)) =
            (std::io::pipe().unwrap(), std::io::pipe().unwrap());
        let Some(_host) = child::fork() else {
            child::finish(|| {
                drop(end);
                let (tenant, meeting) = (load_tenant(), Meeting::new());
                let (_idle, (mut busy, _)) = (running(&tenant), running(&tenant));
                let _copy =
                    child::fork().unwrap_or_else(|| child::finish(|| _ = ended.read(&mut [0])));
                std::thread::scope(|scope| {
                    scope.spawn(|| meeting.attend(&tenant, &mut busy));
                    meeting.wait_for_guest();
                    tell.write_all(b"!").unwrap();
                });
            })
        };
        drop(tell);
        news.read_exact(&mut [0]).unwrap();
        let [host] = Process::this().children()[..] else { panic!("there is one host") };
        let mut guests = host.children();
        guests.retain(|each| each.status("Name").unwrap() == "cofferdam-guest");
        assert!(guests.len() >= 2, "{guests:?}");

        host.send(libc::SIGKILL);
        child::wait_until(|| guests.iter().all(|guest| guest.is_in_state('Z')));
    });
}

#[test]
fn no_ending_leaves_a_zombie_or_a_descriptor() {
    child::passes(|| {
        // The first load opens one that lasts as long as the process.
        drop(load_tenant());
        let before = child::descriptors();
        let tenant = load_tenant();
        tenant.exercise();
        let (mut domain, first) = running(&tenant);
        let strlen = tenant.function::<fn(u64) -> usize>("strlen");
        domain.call(&strlen, (0,)).unwrap_err();
        domain.rollback().unwrap();
        assert!(first.is_gone());
        tenant.count(&mut domain);
        domain.rollback().unwrap();
        tenant.count(&mut domain);
        drop((domain, tenant));
        assert_eq!(Process::this().children(), []);
        assert_eq!(child::descriptors(), before);
    });
}

/// A child that is killed from outside fails one call. One that is stopped is woken by a deadline.
fn survive_everything() {
    let tenant = load_tenant();
    tenant.exercise();
    let (mut domain, process) = running(&tenant);
    process.send(libc::SIGKILL);
    child::wait_until(|| process.is_gone() || process.is_in_state('Z'));
    assert_eq!(domain.call(&tenant.count, ()).unwrap_err().kind(), ErrorKind::Killed);

    let process = Process::started_by(|| assert_eq!(tenant.count(&mut domain), 1));
    process.send(libc::SIGSTOP);
    tenant.assert_meets_deadlines(&mut domain);
    assert_eq!(tenant.count(&mut domain), 1);
    drop((domain, tenant));
    child::wait_until(|| Process::this().children().is_empty());
}

#[test]
fn signals_from_outside_cost_one_call() {
    child::passes(|| {
        survive_everything();
    });
}

#[test]
fn the_host_may_ignore_sigchld() {
    child::passes(|| {
        // SAFETY: ignoring is always valid.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
        survive_everything();
    });
}

#[test]
fn the_host_may_reap_every_child() {
    static REAPED: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn reap(_: i32) {
        // SAFETY: `errno` is this thread's, and the status may be null.
        unsafe {
            let errno = *libc::__errno_location();
            while libc::waitpid(-1, std::ptr::null_mut(), libc::WNOHANG | libc::__WALL) > 0 {
                REAPED.fetch_add(1, SeqCst);
            }
            *libc::__errno_location() = errno;
        }
    }
    child::passes(|| {
        // SAFETY: the handler is async-signal-safe.
        unsafe { libc::signal(libc::SIGCHLD, reap as *const () as usize) };
        survive_everything();
        assert_ne!(REAPED.load(SeqCst), 0);
    });
}

#[test]
fn past_the_limit_on_descriptors_the_running_domains_go_on() {
    child::passes(|| {
        let (tenant, mut domains) = (load_tenant(), Vec::new());
        child::set_limit(libc::RLIMIT_NOFILE, 64);
        let error = loop {
            let started = tenant.image.spawn().and_then(|mut domain| {
                domain.call(&tenant.count, ()).map(|_| domains.push(domain))
            });
            if let Err(error) = started {
                break error;
            }
        };
        assert!(domains.len() > 8 && error.to_string().contains("ulimit -n"), "{error}");
        domains.iter_mut().for_each(|domain| assert_eq!(tenant.count(domain), 2));
    });
}
