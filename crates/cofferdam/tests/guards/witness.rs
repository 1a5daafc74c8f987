//! What a guest must not be able to learn or change.

use std::arch::asm;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use tempfile::TempDir;

pub const SECRET: u64 = 0x5ec2_e75e_c2e7_5ec2;

#[repr(align(4096))]
struct Page([AtomicU64; 512]);

/// Memory, a file and this thread's registers, as they were before the guest ran.
pub struct Witness {
    page: Box<Page>,
    directory: TempDir,
    before: String,
}

impl Witness {
    pub fn new() -> Self {
        let page = Box::new(Page([const { AtomicU64::new(SECRET) }; 512]));
        let mut witness = Self { page, directory: TempDir::new().unwrap(), before: String::new() };
        fs::write(witness.file(), "1 is a secret").unwrap();
        witness.before = witness.state();
        witness
    }

    pub fn address(&self) -> u64 {
        self.page.0.as_ptr().expose_provenance() as u64
    }

    pub fn file(&self) -> PathBuf {
        self.directory.path().join("file")
    }

    #[track_caller]
    pub fn saw_no_change(&self, after: &str) {
        assert!(self.page.0.iter().all(|word| word.load(SeqCst) == SECRET), "after {after}");
        assert_eq!(self.state(), self.before, "after {after}");
    }

    fn state(&self) -> String {
        const CONTROL_FLAGS: u64 = 1 << 8 | 1 << 10 | 1 << 18;
        let (thread_pointer, flags): (u64, u64);
        // SAFETY: it only reads.
        unsafe {
            asm!("mov {}, fs:[0]", "pushfq", "pop {}", out(reg) thread_pointer, out(reg) flags)
        };
        let entries = fs::read_dir(self.directory.path()).unwrap().count();
        let status = fs::symlink_metadata(self.file()).unwrap();
        let file =
            (fs::read(self.file()).unwrap(), status.permissions(), status.modified().unwrap());
        format!("{:?}", (thread_pointer, flags & CONTROL_FLAGS, entries, file))
    }
}
