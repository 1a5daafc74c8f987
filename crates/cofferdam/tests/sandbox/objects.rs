//! The attribute on an `impl` block.

use std::cell::Cell;
use std::io::{self, Read, Write};
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use cofferdam::ErrorKind::{BadReply, BadWrite, Deadlock, Timeout, Unavailable, Unsupported};
use cofferdam::sandbox::{configure, counters};
use cofferdam::{Engine, OverBudget, Policy, Result, guest, sandbox};
use testkit::fails;

use crate::{crash, start};

static MADE: AtomicU32 = AtomicU32::new(0);

/// Neither `Send` nor serialisable.
#[derive(Default)]
struct Tally {
    sum: Rc<Cell<u64>>,
}

#[sandbox(memory = "64M")]
impl Tally {
    const MOST: u64 = 1 << 40;

    fn new(sum: u64) -> Self {
        MADE.fetch_add(1, Relaxed);
        Self { sum: Rc::new(sum.into()) }
    }

    fn parse(text: &str) -> io::Result<Tally> {
        assert!(!text.is_empty());
        Ok(Self::new(text.parse().map_err(io::Error::other)?))
    }

    fn below(sum: u64) -> Option<Self> {
        (sum < Self::MOST).then_some(sum).map(Tally::new)
    }

    fn add(&mut self, numbers: &[u64], history: &mut Vec<u64>) -> Result<u64> {
        history.push(self.sum());
        self.sum.set(self.sum() + numbers.iter().sum::<u64>());
        Ok(self.sum())
    }

    fn sum(&self) -> u64 {
        self.sum.get()
    }

    fn neighbours(&self) -> Result<u32> {
        Ok(MADE.load(Relaxed) - 1)
    }

    fn count(&self, mut input: impl Read) -> io::Result<u64> {
        io::copy(&mut input, &mut io::sink())
    }

    fn decline(&self) -> io::Result<()> {
        Err(io::ErrorKind::InvalidData.into())
    }

    fn crash(&self) -> Result<()> {
        crash()
    }

    #[allow(unsafe_code)]
    fn garble(&self) -> Result<String> {
        // SAFETY: none. The host must notice.
        Ok(unsafe { String::from_utf8_unchecked(vec![0xff]) })
    }

    #[sandbox(timeout = "30ms")]
    fn hang(&self) -> Result<()> {
        loop {
            std::hint::spin_loop();
        }
    }

    fn finish(mut self) -> (u64, bool) {
        (std::mem::take(&mut self).sum(), guest::is_guest())
    }

    #[cfg(any())]
    fn absent(&self) -> Undefined {}
}

#[test]
fn each_object_has_a_domain_of_its_own() {
    start();
    let (mut first, second): (TallyHandle, _) = (Tally::new(1), Tally::parse("20").unwrap());
    let mut history = Vec::new();
    assert_eq!(first.add(&[2, 3], &mut history).unwrap(), 6);
    assert_eq!(first.add(&[4], &mut history).unwrap(), 10);
    assert_eq!((history, second.sum()), (vec![1, 6], 20));
    assert_eq!((second.neighbours().unwrap(), MADE.load(Relaxed)), (0, 0));
    assert_eq!(second.count(&b"dam"[..]).unwrap(), 3);
    assert_eq!(std::thread::spawn(|| first.finish()).join().unwrap(), (10, true));
}

#[test]
fn a_constructor_can_decline_or_fail() {
    start();
    assert_eq!(Tally::parse("x").unwrap_err().to_string(), "invalid digit found in string");
    assert!(Tally::parse("").unwrap_err().to_string().contains("panicked"));
    assert_eq!([7, u64::MAX].map(|it| Tally::below(it).map(|it| it.sum())), [Some(7), None]);
}

#[test]
fn a_failure_loses_one_objects_state_and_its_own_error_does_not() {
    start();
    let [crashed, hung, garbled, healthy] = [1, 2, 3, 4].map(Tally::new);
    fails(crashed.crash(), BadWrite, "crash");
    fails(hung.hang(), Timeout, "after 30ms");
    fails(garbled.garble(), BadReply, "garble");
    assert_eq!(healthy.decline().unwrap_err().kind(), io::ErrorKind::InvalidData);
    for _ in 0..2 {
        fails(crashed.neighbours(), Unavailable, "state was lost when crash failed (bad write)");
        fails(hung.neighbours(), Unavailable, "state was lost when hang failed (timed out)");
        fails(garbled.neighbours(), Unavailable, "state was lost when a method sent a bad reply");
    }
    assert_eq!((healthy.sum(), Tally::new(5).sum()), (4, 5));
    assert_eq!(format!("{crashed:?} {healthy:?}"), "TallyHandle(lost) TallyHandle(live)");
}

#[test]
fn threads_take_turns_and_a_call_within_a_call_is_an_error() {
    struct Again<'a>(&'a TallyHandle);
    impl Read for Again<'_> {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            fails(self.0.neighbours(), Deadlock, "use another object");
            Ok(0)
        }
    }
    start();
    let tally = Tally::new(9);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope
                .spawn(|| (0..20).for_each(|_| assert_eq!(tally.count(Again(&tally)).unwrap(), 0)));
        }
    });
    assert_eq!(tally.sum(), 9);
}

#[test]
fn a_method_never_runs_in_the_host_and_a_guest_makes_no_handle() {
    #[sandbox]
    fn make() -> String {
        Tally::parse("1").unwrap_err().downcast::<cofferdam::Error>().unwrap().kind().to_string()
    }
    start();
    let panic = std::panic::catch_unwind(|| Tally::default().sum()).unwrap_err();
    assert!(cofferdam::embed::panic_message(&*panic).contains("Tally::sum runs only in a domain"));
    assert_eq!(make(), Unsupported.to_string());
}

#[test]
fn dropping_a_handle_drops_the_object_in_its_domain() {
    struct Journal(String);
    #[sandbox(handle = OpenJournal)]
    impl Journal {
        fn new(last_words: String) -> Self {
            Self(last_words)
        }
    }
    impl Drop for Journal {
        fn drop(&mut self) {
            io::stdout().write_all(self.0.as_bytes()).unwrap();
        }
    }
    start();
    let (mut reader, writer) = io::pipe().unwrap();
    configure("Journal", move |policy| policy.descriptor(1, writer.try_clone().unwrap())).unwrap();
    drop::<OpenJournal>(Journal::new("bye".into()));
    let mut words = [0; 3];
    reader.read_exact(&mut words).unwrap();
    assert_eq!((&words, counters("Journal").unwrap().domains), (b"bye", 0));
}

#[test]
fn objects_keep_their_state_when_anothers_crash_reloads_the_image() {
    struct Survivor(u8);
    fn reload_at_once(policy: Policy) -> Policy {
        policy.fault_budget(1, Duration::from_secs(3600), OverBudget::Reload)
    }
    #[sandbox(policy = reload_at_once)]
    impl Survivor {
        fn new(number: u8) -> Self {
            Self(number)
        }

        fn get(&self, crashes: bool) -> Result<u8> {
            if crashes { crash() } else { Ok(self.0) }
        }
    }
    start();
    let [healthy, crashed] = [1, 2].map(Survivor::new);
    fails(crashed.get(true), BadWrite, "crash");
    assert_eq!([healthy, Survivor::new(3)].map(|it| it.get(false).unwrap()), [1, 3]);
    assert_eq!(counters("Survivor").unwrap().reloads, 1);
}

#[test]
fn thousands_are_alive_at_once() {
    struct Number(usize);
    #[sandbox]
    impl Number {
        fn new(number: usize) -> Self {
            Self(number)
        }

        fn get(&self) -> usize {
            self.0
        }
    }
    start();
    // The other engines spend a process or a load on each.
    let count = if testkit::engine() == Engine::Translate { 2_000 } else { 20 };
    let numbers: Vec<_> = (0..count).map(Number::new).collect();
    assert!(numbers.iter().map(NumberHandle::get).eq(0..count));
    let counters = counters("Number").unwrap();
    assert_eq!([counters.domains, counters.calls], [count as u64, 2 * count as u64]);
}
