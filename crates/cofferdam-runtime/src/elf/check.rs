//! The checks that libraries and programs share, and those for libraries alone.

use std::os::fd::BorrowedFd;

use object::read::elf::ProgramHeader as _;
use object::{elf, pod};
use rustix::fs::FileType;

use super::{Dynamic, Header, LE, PAGE, ProgramHeader, dynamic, foreign};

const MAX_FILE_SIZE: u64 = 2 << 30;
const MAX_PROGRAM_HEADERS: u16 = 256;
/// The end of user space, so that rounding a checked address up to a page cannot overflow.
const MAX_ADDRESS: u64 = 1 << 47;
/// How much is read to tell what a file is. Linker scripts open with long comments.
const PREFIX_SIZE: u64 = 4096;
/// How much of a dynamic section is searched for its flags: 4,096 entries.
const MAX_DYNAMIC_SIZE: u64 = 64 << 10;

/// Checks that `file` is a shared library for this CPU. Reads only its headers, and leaves its
/// position alone.
pub(crate) fn check_library(file: BorrowedFd<'_>) -> Result<(), String> {
    let status = rustix::fs::fstat(file).map_err(unreadable)?;
    let (kind, length) = (FileType::from_raw_mode(status.st_mode), status.st_size as u64);
    if kind.is_dir() {
        return Err("it is a directory; name the library inside it".into());
    }
    if !kind.is_file() {
        return Err("it is a device, pipe or socket; copy the library to a regular file".into());
    }

    let read = |offset, size| {
        let (mut bytes, mut done) = (vec![0; size as usize], 0);
        while done < bytes.len() {
            let read = || rustix::io::pread(file, &mut bytes[done..], offset + done as u64);
            match rustix::io::retry_on_intr(read).map_err(unreadable)? {
                0 => return Err("it became shorter while it was being read".into()),
                count => done += count,
            }
        }
        Ok(bytes)
    };
    let headers = Headers::read(length, read)?;
    let executable = || {
        "it is an executable, not a shared library; build it with `-shared -fPIC`, or run it with \
         `cofferdam run`"
            .into()
    };
    if headers.file.e_type.get(LE) == elf::ET_EXEC {
        return Err(executable());
    }

    // Only a flag tells a position-independent executable from a library: libc.so.6, too, has an
    // interpreter and an entry point.
    let segment = headers.find(elf::PT_DYNAMIC).filter(|segment| segment.p_filesz(LE) != 0);
    let (offset, size) = segment
        .ok_or("it has no dynamic section; if it holds debug information, name the library itself")?
        .file_range(LE);
    check_inside("its dynamic section", offset, size, length)?;
    let entries = read(offset, size.min(MAX_DYNAMIC_SIZE))?;
    let entries: &[Dynamic] = dynamic::entries(&entries);
    match dynamic::value(entries, elf::DT_FLAGS_1) {
        Some(flags) if flags & u64::from(elf::DF_1_PIE) != 0 => Err(executable()),
        _ => Ok(()),
    }
}

/// The headers of a native library or program whose loadable segments make sense.
pub(super) struct Headers {
    pub(super) file: Header,
    program: Vec<ProgramHeader>,
}

impl Headers {
    /// Reads and checks the headers. `read(offset, size)` is only asked for small ranges that lie
    /// within `file_size`.
    pub(super) fn read(
        file_size: u64,
        read: impl Fn(u64, u64) -> Result<Vec<u8>, String>,
    ) -> Result<Self, String> {
        let prefix = read(0, file_size.min(PREFIX_SIZE))?;
        if !prefix.starts_with(&elf::ELFMAG) {
            return Err(foreign::describe_non_elf(&prefix));
        }
        let (&file, _) = pod::from_bytes::<Header>(&prefix)
            .map_err(|()| truncated("its ELF header", size_of::<Header>() as u64, file_size))?;
        foreign::check_architecture(&file)?;
        check_type(file.e_type.get(LE))?;
        if file_size > MAX_FILE_SIZE {
            return Err(format!(
                "it has {file_size} bytes, and the limit is {} GiB; `strip` may shrink it",
                MAX_FILE_SIZE >> 30
            ));
        }

        let (offset, count) = (file.e_phoff.get(LE), file.e_phnum.get(LE));
        if count > MAX_PROGRAM_HEADERS {
            return Err(damaged(&format!(
                "it has {count} program headers, and the limit is {MAX_PROGRAM_HEADERS}"
            )));
        }
        let wrong_size = || damaged("its program headers have the wrong size");
        let size = u64::from(count) * u64::from(file.e_phentsize.get(LE));
        if size != u64::from(count) * size_of::<ProgramHeader>() as u64 {
            return Err(wrong_size());
        }
        check_inside("its program header table", offset, size, file_size)?;
        let table = read(offset, size)?;
        let program = pod::slice_from_all_bytes(&table).map_err(|()| wrong_size())?.to_vec();

        let headers = Self { file, program };
        headers.check_segments(file_size)?;
        Ok(headers)
    }

    pub(super) fn find(&self, kind: u32) -> Option<&ProgramHeader> {
        self.program.iter().find(|header| header.p_type(LE) == kind)
    }

    /// The loadable segments that are not empty.
    pub(super) fn loadable(&self) -> impl Iterator<Item = &ProgramHeader> {
        self.program.iter().filter(|header| {
            header.p_type(LE) == elf::PT_LOAD && (header.p_memsz(LE) | header.p_filesz(LE)) != 0
        })
    }

    fn check_segments(&self, file_size: u64) -> Result<(), String> {
        let mut previous_end = None;
        for segment in self.loadable() {
            let (offset, size) = segment.file_range(LE);
            let address = segment.p_vaddr(LE);
            let end = address.saturating_add(segment.p_memsz(LE));
            // A segment that is all zeros takes nothing from the file, so it may point past it.
            let limit = if size == 0 { MAX_FILE_SIZE } else { file_size };
            check_inside("a segment", offset, size, limit)?;
            if size > segment.p_memsz(LE) {
                return Err(damaged("a segment is larger in the file than in memory"));
            }
            if end > MAX_ADDRESS {
                return Err(damaged("a segment lies outside the address space"));
            }
            if offset % PAGE != address % PAGE {
                return Err(damaged("a segment's offset and address differ within a page"));
            }
            if previous_end.replace(end).is_some_and(|previous| address < previous) {
                return Err(damaged("its segments overlap or are out of order"));
            }
        }
        previous_end.map(drop).ok_or_else(|| damaged("it has no loadable segment"))
    }
}

fn check_type(kind: u16) -> Result<(), String> {
    match kind {
        elf::ET_DYN | elf::ET_EXEC => Ok(()),
        elf::ET_REL => {
            Err("it is an object file; link it first (`cc -shared` makes a library)".into())
        }
        elf::ET_CORE => Err("it is a core dump; name the library or program itself".into()),
        other => Err(damaged(&format!("its ELF type, {other:#x}, is unknown"))),
    }
}

fn check_inside(what: &str, offset: u64, size: u64, file_size: u64) -> Result<(), String> {
    match offset.checked_add(size) {
        Some(end) if end <= file_size => Ok(()),
        Some(end) if end <= MAX_FILE_SIZE => Err(truncated(what, end, file_size)),
        _ => Err(damaged(&format!("{what} lies far outside the file"))),
    }
}

fn truncated(what: &str, end: u64, file_size: u64) -> String {
    format!(
        "it is truncated: it has {file_size} bytes, but {what} ends at byte {end}; copy or \
         install it again"
    )
}

pub(super) fn damaged(how: &str) -> String {
    format!("it is damaged: {how}; build or install it again")
}

fn unreadable(cause: rustix::io::Errno) -> String {
    format!("it cannot be read: {cause}")
}
