//! The layout of a core file, as Linux writes one and as debuggers read it.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use object::elf::{self, FileHeader64, NoteHeader64, ProgramHeader64};
use object::{LittleEndian as LE, U16, U32, U64, bytes_of};

use crate::arch::{Cpu, ELF_MACHINE, unwind};

const PAGE: u64 = 4096;

/// The sizes of `elf_prstatus` up to its registers and of `elf_prpsinfo`, and offsets in them.
const STATUS_BYTES: usize = 112;
const STATUS_SIGNAL: usize = 12;
const STATUS_THREAD: usize = 32;
const INFO_BYTES: usize = 136;
const INFO_NAME: usize = 40;
const INFO_COMMAND: usize = 56;

/// A mapping of the guest's.
pub(crate) struct Segment<'a> {
    pub range: Range<u64>,
    /// `PF_R`, `PF_W` and `PF_X`.
    pub flags: u32,
    /// How many of its bytes, from the start, are in the core file.
    pub dumped: u64,
    /// The file that it was mapped from, and the offset there.
    pub file: Option<(&'a Path, u64)>,
}

pub(crate) struct Core<'a> {
    pub program: &'a Path,
    pub signal: i32,
    /// The thread at fault is the first.
    pub threads: Vec<&'a Cpu>,
    pub auxiliary_vector: Vec<u8>,
    pub segments: Vec<Segment<'a>>,
}

impl Core<'_> {
    /// The start of the file, in whole pages. The dumped bytes of each segment follow it, in order.
    pub fn headers(&self) -> Vec<u8> {
        let (notes, count) = (self.notes(), self.segments.len() + 1);
        let notes_at = size_of::<FileHeader64<LE>>() + count * size_of::<ProgramHeader64<LE>>();
        let size = (notes_at + notes.len()).next_multiple_of(PAGE as usize);
        let mut bytes = bytes_of(&file_header(count)).to_vec();
        let notes_header = program_header(elf::PT_NOTE, notes_at as u64, notes.len() as u64);
        bytes.extend(bytes_of(&notes_header));
        let mut offset = size as u64;
        for Segment { range, flags, dumped, .. } in &self.segments {
            bytes.extend(bytes_of(&ProgramHeader64 {
                p_flags: U32::new(LE, *flags),
                p_vaddr: U64::new(LE, range.start),
                p_memsz: U64::new(LE, range.end - range.start),
                p_align: U64::new(LE, PAGE),
                ..program_header(elf::PT_LOAD, offset, *dumped)
            }));
            offset += dumped;
        }
        bytes.extend(notes);
        bytes.resize(size, 0);
        bytes
    }

    fn notes(&self) -> Vec<u8> {
        let threads = self.threads.iter().zip(1u32..).map(|(cpu, id)| {
            let mut status = vec![0; STATUS_BYTES];
            put(&mut status, 0, &self.signal.to_le_bytes());
            put(&mut status, STATUS_SIGNAL, &(self.signal as u16).to_le_bytes());
            put(&mut status, STATUS_THREAD, &id.to_le_bytes());
            status.extend(unwind::core_registers(cpu).iter().flat_map(|it| it.to_le_bytes()));
            // `pr_fpvalid`, and padding.
            status.extend([0; 8]);
            note(elf::NT_PRSTATUS, &status)
        });
        let mut info = [0; INFO_BYTES];
        let name = self.program.file_name().unwrap_or_default().as_bytes();
        put(&mut info[..INFO_COMMAND - 1], INFO_NAME, name);
        put(&mut info[..INFO_BYTES - 1], INFO_COMMAND, self.program.as_os_str().as_bytes());
        let process = [
            note(elf::NT_PRPSINFO, &info),
            note(elf::NT_AUXV, &self.auxiliary_vector),
            note(elf::NT_FILE, &self.files()),
        ];
        threads.chain(process).flatten().collect()
    }

    fn files(&self) -> Vec<u8> {
        let files = || self.segments.iter().filter_map(|it| Some((&it.range, it.file?)));
        let places =
            files().flat_map(|(range, (_, offset))| [range.start, range.end, offset / PAGE]);
        let words = [files().count() as u64, PAGE].into_iter().chain(places);
        let names =
            files().flat_map(|(_, (path, _))| [path.as_os_str().as_bytes(), b"\0"].concat());
        words.flat_map(u64::to_le_bytes).chain(names).collect()
    }
}

/// Copies as much of `bytes` as fits.
fn put(record: &mut [u8], offset: usize, bytes: &[u8]) {
    record[offset..].iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
}

fn note(kind: u32, contents: &[u8]) -> Vec<u8> {
    let [n_namesz, n_descsz, n_type] = [5, contents.len() as u32, kind].map(|it| U32::new(LE, it));
    let header = NoteHeader64 { n_namesz, n_descsz, n_type };
    let mut bytes = [bytes_of(&header), b"CORE\0\0\0\0", contents].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn program_header(kind: u32, offset: u64, size: u64) -> ProgramHeader64<LE> {
    let [p_offset, p_filesz, p_align, zero] = [offset, size, 4, 0].map(|it| U64::new(LE, it));
    let [p_type, p_flags] = [kind, 0].map(|it| U32::new(LE, it));
    let [p_vaddr, p_paddr, p_memsz] = [zero; 3];
    ProgramHeader64 { p_type, p_flags, p_offset, p_vaddr, p_paddr, p_filesz, p_memsz, p_align }
}

fn file_header(program_headers: usize) -> FileHeader64<LE> {
    let half = |value: usize| U16::new(LE, value as u16);
    FileHeader64 {
        e_ident: elf::Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            os_abi: elf::ELFOSABI_NONE,
            abi_version: 0,
            padding: [0; 7],
        },
        e_type: U16::new(LE, elf::ET_CORE),
        e_machine: U16::new(LE, ELF_MACHINE),
        e_version: U32::new(LE, elf::EV_CURRENT.into()),
        e_entry: U64::new(LE, 0),
        e_phoff: U64::new(LE, size_of::<FileHeader64<LE>>() as u64),
        e_shoff: U64::new(LE, 0),
        e_flags: U32::new(LE, 0),
        e_ehsize: half(size_of::<FileHeader64<LE>>()),
        e_phentsize: half(size_of::<ProgramHeader64<LE>>()),
        e_phnum: half(program_headers),
        e_shentsize: half(0),
        e_shnum: half(0),
        e_shstrndx: half(0),
    }
}
