//! Processes, as `/proc` shows them.

use std::fs;
use std::os::unix::fs::FileExt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process(pub i32);

impl Process {
    pub fn this() -> Self {
        Self(std::process::id() as i32)
    }

    /// Zombies included.
    pub fn children(self) -> Vec<Self> {
        let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
        let all = names.filter_map(|name| name.to_str()?.parse().ok()).map(Self);
        all.filter(|each| each.status("PPid") == Some(self.0.to_string())).collect()
    }

    /// The one child that `start` adds to this process's.
    #[track_caller]
    pub fn started_by(start: impl FnOnce()) -> Self {
        let before = Self::this().children();
        start();
        let mut added = Self::this().children();
        added.retain(|each| !before.contains(each));
        assert_eq!(added.len(), 1, "{added:?}");
        added[0]
    }

    /// `None` once the process has been reaped.
    pub fn status(self, field: &str) -> Option<String> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0)).ok()?;
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        Some(value?.trim().into())
    }

    pub fn is_gone(self) -> bool {
        self.status("State").is_none()
    }

    pub fn is_in_state(self, letter: char) -> bool {
        self.status("State").is_some_and(|state| state.starts_with(letter))
    }

    /// The kernel's flags for the page at `address`. `None` without the right to ask.
    pub fn page_flags(self, address: u64) -> Option<u64> {
        let word = |path: &str, index: u64| {
            let mut bytes = [0; 8];
            fs::File::open(path).ok()?.read_exact_at(&mut bytes, 8 * index).ok()?;
            Some(u64::from_ne_bytes(bytes))
        };
        let page = address / rustix::param::page_size() as u64;
        let frame = word(&format!("/proc/{}/pagemap", self.0), page)? & ((1 << 55) - 1);
        word("/proc/kpageflags", Some(frame).filter(|&frame| frame != 0)?)
    }

    /// Only for a child that has not been reaped, so that the number is still its own.
    pub fn send(self, signal: i32) {
        // SAFETY: it takes only numbers.
        assert_eq!(unsafe { libc::kill(self.0, signal) }, 0);
    }
}
