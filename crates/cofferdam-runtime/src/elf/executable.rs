//! What the kernel would read from a program in order to start it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use object::read::elf::ProgramHeader as _;
use object::{ReadRef, elf};

use super::check::{Headers, damaged};
use super::{LE, PAGE, ProgramHeader};

/// The largest alignment that is accepted: the size of the largest page.
const MAX_ALIGN: u64 = 1 << 30;

/// A program, static or dynamic, or the dynamic loader. Its addresses are unrelocated.
#[derive(Clone, Debug)]
pub(crate) struct Executable {
    /// True if the program can be loaded at any multiple of `align`.
    pub(crate) relocatable: bool,
    /// The entry point, which lies inside one of the segments.
    pub(crate) entry: u64,
    /// A power of two, from 4 KiB to 1 GiB.
    pub(crate) align: u64,
    pub(crate) interpreter: Option<PathBuf>,
    /// The value of `AT_PHDR`. As under Linux, 0 if no segment holds the program headers.
    pub(crate) headers_address: u64,
    pub(crate) header_count: u16,
    pub(crate) executable_stack: bool,
    /// At least one segment, in ascending order. They share no byte, though neighbours may share a
    /// page.
    pub(crate) segments: Vec<Segment>,
}

/// A loadable segment, which is not empty and ends below 2^47.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Segment {
    pub(crate) address: u64,
    pub(crate) memory_size: u64,
    /// Congruent to `address` modulo 4,096. Unless `file_size` is 0, it is inside the file.
    pub(crate) offset: u64,
    /// At most `memory_size`. The rest is zeros.
    pub(crate) file_size: u64,
    pub(crate) read: bool,
    pub(crate) write: bool,
    pub(crate) execute: bool,
}

impl Executable {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let headers = Headers::read(bytes.len() as u64, |offset, size| {
            let range = bytes.read_bytes_at(offset, size);
            range.map(Vec::from).map_err(|()| damaged("a header lies outside the file"))
        })?;
        let segments: Vec<_> = headers.loadable().map(Segment::new).collect();

        let entry = headers.file.e_entry.get(LE);
        if entry == 0 {
            return Err("it is a library, not a program; open it with `Image::open`".into());
        }
        if !segments.iter().any(|s| (s.address..s.address + s.memory_size).contains(&entry)) {
            return Err(damaged("its entry point lies outside its segments"));
        }

        // Linux, too, ignores an alignment that is not a power of two.
        let alignments = headers.loadable().map(|segment| segment.p_align(LE));
        let align = alignments.filter(|align| align.is_power_of_two()).fold(PAGE, u64::max);
        if align > MAX_ALIGN {
            return Err(damaged("a segment asks to be aligned to more than 1 GiB"));
        }

        let table = headers.file.e_phoff.get(LE);
        let holder = segments.iter().find(|s| (s.offset..s.offset + s.file_size).contains(&table));
        Ok(Self {
            relocatable: headers.file.e_type.get(LE) == elf::ET_DYN,
            entry,
            align,
            interpreter: headers.find(elf::PT_INTERP).map(|h| interpreter(h, bytes)).transpose()?,
            headers_address: holder.map_or(0, |segment| segment.address + (table - segment.offset)),
            header_count: headers.file.e_phnum.get(LE),
            executable_stack: headers
                .find(elf::PT_GNU_STACK)
                .is_some_and(|stack| stack.p_flags(LE) & elf::PF_X != 0),
            segments,
        })
    }
}

impl Segment {
    fn new(header: &ProgramHeader) -> Self {
        let flags = header.p_flags(LE);
        Self {
            address: header.p_vaddr(LE),
            memory_size: header.p_memsz(LE),
            offset: header.p_offset(LE),
            file_size: header.p_filesz(LE),
            read: flags & elf::PF_R != 0,
            write: flags & elf::PF_W != 0,
            execute: flags & elf::PF_X != 0,
        }
    }
}

fn interpreter(header: &ProgramHeader, bytes: &[u8]) -> Result<PathBuf, String> {
    match header.interpreter(LE, bytes) {
        Ok(Some(path)) if (1..libc::PATH_MAX as usize).contains(&path.len()) => {
            Ok(OsStr::from_bytes(path).into())
        }
        _ => Err(damaged("the name of its interpreter is not a path")),
    }
}
