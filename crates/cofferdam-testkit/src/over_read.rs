//! Playing an over-read: looking for a secret in every byte of this process that can be read.
//!
//! The test itself knows its secrets only in masked form, so that it does not find its own copy.

use std::io::{Read, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;

pub const MASK: u8 = 0x5a;
const WORD_MASK: u64 = u64::from_ne_bytes([MASK; 8]);

/// Bytes to look for, masked.
#[derive(Clone)]
pub struct Secret(Vec<u8>);

impl Secret {
    /// Random bytes that as yet are nowhere.
    pub fn new(length: usize) -> Self {
        Self(std::iter::repeat_with(|| fastrand::u8(..)).take(length).collect())
    }

    /// A secret that its owner has already masked with [`MASK`].
    pub fn masked(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }

    /// Takes a copy a byte at a time, which leaves no trace in a register.
    pub fn of(bytes: &[u8]) -> Self {
        Self(bytes.iter().map(|byte| std::hint::black_box(*byte) ^ MASK).collect())
    }

    /// Writes the secret to `place`, a byte at a time.
    pub fn write_to(&self, place: &mut [u8]) {
        place
            .iter_mut()
            .zip(&self.0)
            .for_each(|(to, from)| *to = std::hint::black_box(*from) ^ MASK);
    }

    pub fn is(&self, bytes: &[u8]) -> bool {
        Self::of(bytes).0 == self.0
    }

    /// All that is in the page with the keys that encrypt vaults and seal pointers. A forked child
    /// has no other locked memory, and can open it with system calls, which an over-read cannot.
    pub fn of_keyring() -> Self {
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        let mut masked = Vec::new();
        // SAFETY: the child changes only its own mappings, and never returns.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                for Mapping { range, .. } in mappings().into_iter().filter(Mapping::is_locked) {
                    let (start, length) = (range.start as *mut libc::c_void, range.len());
                    libc::mprotect(start, length, libc::PROT_READ);
                    libc::syscall(libc::SYS_pkey_mprotect, start, length, libc::PROT_READ, 0);
                    let _ =
                        writer.write(&Self::of(std::slice::from_raw_parts(start.cast(), 2048)).0);
                }
                libc::_exit(0);
            }
            drop(writer);
            reader.read_to_end(&mut masked).unwrap();
            libc::waitpid(child, std::ptr::null_mut(), 0);
        }
        assert_eq!(masked.len(), 2048, "there is just one keyring");
        let keyring = Self(masked);
        // Fifteen round keys, and a key for the seals.
        assert!(keyring.words().count() >= 150, "it holds no keys");
        keyring
    }

    /// Each run of 8 bytes that looks random, masked. Pointers and padding do not.
    fn words(&self) -> impl Iterator<Item = u64> {
        let is_random = |word: &&[u8]| {
            let repeats = (1..8).filter(|&index| word[..index].contains(&word[index])).count();
            !word.contains(&MASK) && repeats <= 1
        };
        self.0.windows(8).filter(is_random).map(|word| u64::from_ne_bytes(word.try_into().unwrap()))
    }
}

/// Finds almost any 15 bytes in a row of some secrets, and any 8 that are aligned.
pub struct Scanner {
    words: Vec<u64>,
    /// By the low 16 bits of a masked word.
    may_match: Vec<bool>,
}

impl Scanner {
    pub fn new(secrets: &[&Secret]) -> Self {
        let words: Vec<_> = secrets.iter().flat_map(|secret| secret.words()).collect();
        let mut may_match = vec![false; 1 << 16];
        words.iter().for_each(|&word| may_match[word as u16 as usize] = true);
        Self { words, may_match }
    }

    /// The offset of the first match. The loop is written for speed in an unoptimised build.
    pub fn find_in(&self, bytes: &[u8]) -> Option<usize> {
        let (start, mut at) = (bytes.as_ptr() as usize, 0);
        while at + 8 <= bytes.len() {
            // SAFETY: the word is inside the slice.
            let word = unsafe { (*((start + at) as *const Unaligned)).0 } ^ WORD_MASK;
            if self.may_match[word as u16 as usize] && self.words.contains(&word) {
                return Some(at);
            }
            at += 8;
        }
        None
    }

    pub fn find_in_file(&self, path: &Path) -> Option<usize> {
        self.find_in(&std::fs::read(path).unwrap())
    }

    /// The finds in this thread's view of the process, each as an address and its mapping.
    pub fn find_in_process(&self) -> Vec<String> {
        self.find_in_mappings(|_| true)
    }

    /// Quicker, for looking often: it leaves out the code and constants of programs and libraries.
    pub fn find_in_data(&self) -> Vec<String> {
        self.find_in_mappings(|line| {
            !line.contains("p ") || !line.contains(" /") || line.contains(" rw")
        })
    }

    fn find_in_mappings(&self, is_wanted: fn(&str) -> bool) -> Vec<String> {
        let page = rustix::param::page_size();
        let (zeros, mut copy, mut finds) = (vec![0; page], vec![0; page], Vec::new());
        // Not a pipe: under Linux 6.1, writes that fail fill one up.
        let file = rustix::fs::memfd_create("copy", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        for mapping in
            mappings().into_iter().filter(|it| is_wanted(&it.line) && !it.line.contains(" ---"))
        {
            for address in pages_in_use(mapping.range, page) {
                // The kernel copies with the thread's own rights, and fails where it would fault.
                // SAFETY: it only reads.
                if unsafe { libc::pwrite(file.as_raw_fd(), address as _, page, 0) } == page as isize
                {
                    assert_eq!(rustix::io::pread(&file, &mut copy[..], 0), Ok(page));
                    let found = (copy != zeros).then(|| self.find_in(&copy)).flatten();
                    finds
                        .extend(found.map(|at| format!("{:#x} in {}", address + at, mapping.line)));
                    copy.copy_from_slice(&zeros);
                }
            }
        }
        finds
    }
}

#[repr(C, packed)]
struct Unaligned(u64);

pub struct Mapping {
    pub range: Range<usize>,
    pub line: String,
    pub flags: String,
    /// The protection key, or zero on a CPU that has none.
    pub key: u32,
}

impl Mapping {
    pub fn is_hidden(&self) -> bool {
        self.line.contains("/secretmem")
    }

    pub fn is_locked(&self) -> bool {
        self.is_hidden() || self.flags.contains(" lo")
    }
}

pub fn mappings() -> Vec<Mapping> {
    let mut all = Vec::<Mapping>::new();
    for line in std::fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        if line.starts_with("VmFlags:") {
            all.last_mut().unwrap().flags = line.into();
        } else if let Some(key) = line.strip_prefix("ProtectionKey:") {
            all.last_mut().unwrap().key = key.trim().parse().unwrap();
        } else if !line.as_bytes()[0].is_ascii_uppercase() {
            let mut ends =
                line.split(['-', ' ']).map(|end| usize::from_str_radix(end, 16).unwrap());
            let range = ends.next().unwrap()..ends.next().unwrap();
            all.push(Mapping { range, line: line.into(), flags: String::new(), key: 0 });
        }
    }
    all
}

/// Leaves out the pages that are not in memory: gigabytes that nothing has ever touched.
pub fn pages_in_use(range: Range<usize>, page: usize) -> Vec<usize> {
    static NONE: [u8; 512] = [0; 512];
    let mut states = vec![0; range.len() / page];
    // SAFETY: there is a byte for each page. It fails only for pages that have just been unmapped.
    unsafe { libc::mincore(range.start as _, range.len(), states.as_mut_ptr()) };
    let groups = states.chunks(NONE.len()).enumerate().filter(|(_, group)| *group != NONE);
    let indices = groups.flat_map(|(number, group)| (number * NONE.len()..).zip(group));
    indices
        .filter(|(_, state)| *state & 1 != 0)
        .map(|(index, _)| range.start + index * page)
        .collect()
}
