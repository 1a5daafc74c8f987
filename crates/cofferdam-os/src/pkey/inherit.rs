//! Keys that a new thread inherits.
//!
//! Linux gives a thread that starts inside a scope its parent's rights, and no other thread can
//! take them away. So the key is *retired* until every thread that could have it has ended.

use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fs, io};

use rustix::time::{ClockId, clock_gettime};

use super::{Key, KeyKind, cpu};

const THREADS: &str = "/proc/self/task";

/// A key that no page has, since some thread may have it open.
pub(super) struct Retired {
    pub key: Key,
    pub kind: KeyKind,
    /// A thread that started before this time cannot have inherited the key.
    since: Ticks,
    /// The thread that last prevented reclaiming. Checking it first saves listing all threads.
    blocker: Option<String>,
}

impl Hash for Retired {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.key, self.kind, self.since.0).hash(hasher);
    }
}

/// Time since boot, as `/proc` gives the start of a thread.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(super) struct Ticks(pub u64);

impl Ticks {
    pub fn now() -> Self {
        let (time, rate) =
            (clock_gettime(ClockId::Boottime), rustix::param::clock_ticks_per_second());
        Self(time.tv_sec as u64 * rate + time.tv_nsec as u64 * rate / 1_000_000_000)
    }
}

/// True if this thread may have started another since the last call.
#[inline(always)]
pub(super) fn has_started_thread() -> bool {
    // The mark differs between two copies of this library, so neither hides a thread from the
    // other.
    static MARK: u8 = 0;
    let mark = (&raw const MARK).addr() as u32 | 2;
    cpu::swap_thread_mark(mark) != mark
}

/// `false` if this C library starts threads without `has_started_thread` seeing it.
pub fn sees_new_threads() -> bool {
    static HAS_SEEN: AtomicBool = AtomicBool::new(false);
    if HAS_SEEN.load(Relaxed) {
        return true;
    }
    super::scope::note_new_threads();
    let trial = crate::thread::without_signals(|| std::thread::Builder::new().spawn(|| ()));
    // In a host that may not start threads, no key is inherited.
    let Ok(trial) = trial else { return true };
    let _ = trial.join();
    let is_seen = super::scope::note_new_threads();
    HAS_SEEN.store(is_seen, Relaxed);
    is_seen
}

impl Retired {
    pub fn new(key: Key, kind: KeyKind, since: Ticks) -> Self {
        Self { key, kind, since, blocker: None }
    }

    /// True if it is certain that no thread but this one has the key open.
    pub fn is_reclaimable(&mut self) -> bool {
        let is_young = |id: &String| start_of(id).is_ok_and(|start| start >= self.since);
        let is_caller = |id: &String| own_ids().is_ok_and(|ids| ids.contains(id));
        if self.blocker.as_ref().is_some_and(|id| is_young(id) && !is_caller(id)) {
            return false;
        }
        self.find_blocker().is_ok_and(|blocker| {
            self.blocker = blocker;
            self.blocker.is_none()
        })
    }

    /// A thread that may have the key. Rights pass on to grandchildren, so any young enough thread
    /// counts.
    fn find_blocker(&self) -> io::Result<Option<String>> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let ids: Vec<_> =
            fs::read_dir(THREADS)?.map(|it| it.map(name)).collect::<Result<_, _>>()?;
        // A listing can miss a thread. This one is complete if its length matches the current
        // count, and every listed thread still exists below.
        if rustix::fs::stat(THREADS)?.st_nlink as usize != ids.len() + 2 {
            return Err(io::ErrorKind::Interrupted.into());
        }
        let own = own_ids()?;
        for id in ids.into_iter().filter(|id| !own.contains(id)) {
            if start_of(&id)? >= self.since {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }
}

/// The ids of the main thread, which inherits nothing, and of this thread.
fn own_ids() -> io::Result<Vec<String>> {
    let path = fs::read_link("/proc/thread-self")?;
    Ok(path.to_string_lossy().split("/task/").map(String::from).collect())
}

fn start_of(thread: &str) -> io::Result<Ticks> {
    const AFTER_NAME: usize = 19;
    let status = fs::read(format!("{THREADS}/{thread}/stat"))?;
    let status = String::from_utf8_lossy(&status);
    let field = status.rsplit(')').next().and_then(|rest| rest.split_whitespace().nth(AFTER_NAME));
    field.and_then(|field| field.parse().ok()).map(Ticks).ok_or(io::ErrorKind::InvalidData.into())
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn starting_a_thread_is_seen_by_its_parent_alone() {
        has_started_thread();
        assert!(!has_started_thread());
        let quiet = || (has_started_thread(), has_started_thread()).1;
        assert!(!std::thread::spawn(quiet).join().unwrap());
        assert_eq!((has_started_thread(), has_started_thread()), (true, false));
    }

    #[test]
    fn a_key_stays_retired_while_a_younger_thread_lives() {
        let mut retired = Retired::new(Key(1), KeyKind::Secret, Ticks::now());
        let (end, ended) = channel::<()>();
        let inheritor = std::thread::spawn(move || ended.recv());
        assert!(!retired.is_reclaimable());
        drop((end, inheritor));
    }
}
