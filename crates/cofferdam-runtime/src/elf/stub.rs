//! The program that hosts a library. It has no code: it exists so that the dynamic loader starts
//! the C library and looks up a few functions. The monitor stops the guest at its entry point.
//!
//! The stub can also define symbols that are *absent*, each in a page that faults when it is used.
//! One writable segment holds the rest, and addresses equal file offsets:
//!
//! ```text
//! ELF header | program headers | slots | relocations | symbols | hash | strings | dynamic section
//!                              ^ entry point
//! ```

use object::{I64, U16, U32, U64, elf, pod};

use super::{Dynamic, Header, LE, PAGE, ProgramHeader};
use crate::arch::{ELF_MACHINE, GLOB_DAT, INTERPRETER};

type Relocation = elf::Rela64<LE>;
type Symbol = elf::Sym64<LE>;

const HEADER_COUNT: usize = 6;
const PROGRAM_HEADERS: usize = size_of::<Header>();
const SLOTS: usize = PROGRAM_HEADERS + HEADER_COUNT * size_of::<ProgramHeader>();
const RELOCATIONS: usize = SLOTS + Import::ALL.len() * size_of::<u64>();
const SYMBOLS: usize = RELOCATIONS + Import::ALL.len() * size_of::<Relocation>();

/// The unrelocated address of the first absent symbol, and the distance to the next.
pub const ABSENT_START: u64 = 16 << 20;
pub const ABSENT_STRIDE: u64 = PAGE;

/// A symbol of the guest's C library that the host uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Import {
    Dlopen,
    Dlsym,
    Dlvsym,
    Dladdr,
    Dlerror,
    Malloc,
    Calloc,
    Free,
    ErrnoLocation,
    Setenv,
    Unsetenv,
    Tzset,
    Setlocale,
    Fflush,
    Exit,
    RegisterAtfork,
    /// The head of the list of open streams.
    Streams,
}

impl Import {
    pub const ALL: [Self; 17] = [
        Self::Dlopen,
        Self::Dlsym,
        Self::Dlvsym,
        Self::Dladdr,
        Self::Dlerror,
        Self::Malloc,
        Self::Calloc,
        Self::Free,
        Self::ErrnoLocation,
        Self::Setenv,
        Self::Unsetenv,
        Self::Tzset,
        Self::Setlocale,
        Self::Fflush,
        Self::Exit,
        Self::RegisterAtfork,
        Self::Streams,
    ];

    /// The unrelocated address of the 8 bytes where the loader puts this function's address.
    pub fn slot(self) -> u64 {
        (SLOTS + self as usize * size_of::<u64>()) as u64
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Dlopen => "dlopen",
            Self::Dlsym => "dlsym",
            Self::Dlvsym => "dlvsym",
            Self::Dladdr => "dladdr",
            Self::Dlerror => "dlerror",
            Self::Malloc => "malloc",
            Self::Calloc => "calloc",
            Self::Free => "free",
            Self::ErrnoLocation => "__errno_location",
            Self::Setenv => "setenv",
            Self::Unsetenv => "unsetenv",
            Self::Tzset => "tzset",
            Self::Setlocale => "setlocale",
            Self::Fflush => "fflush",
            Self::Exit => "exit",
            Self::RegisterAtfork => "__register_atfork",
            Self::Streams => "_IO_list_all",
        }
    }
}

/// Builds a stub that links the C library and `libraries`, and defines the `absent` symbols.
/// `run_path` is the tag and the text of an entry that tells the loader where to search.
pub fn stub(libraries: &[&[u8]], run_path: Option<(u32, Vec<u8>)>, absent: &[Vec<u8>]) -> Vec<u8> {
    let mut strings = vec![0];
    let mut add_string = |text: &[u8]| {
        let offset = strings.len();
        strings.extend(text.iter().chain(&[0]));
        offset
    };
    let mut symbols = vec![Symbol::default()];
    symbols.extend(Import::ALL.map(|it| undefined_function(add_string(it.name().as_bytes()))));
    let hash = hash_table(symbols.len(), absent);
    symbols.extend((0..).zip(absent).map(|(index, name)| absent_symbol(add_string(name), index)));
    let hash_start = SYMBOLS + size_of_val(&*symbols);
    let strings_start = hash_start + size_of_val(&*hash);
    let interpreter = strings_start + add_string(INTERPRETER.as_bytes());
    let needed = std::iter::once(&b"libc.so.6"[..]).chain(libraries.iter().copied());
    let mut dynamic: Vec<_> = needed.map(|name| (elf::DT_NEEDED, add_string(name))).collect();
    dynamic.extend(run_path.map(|(tag, text)| (tag, add_string(&text))));
    strings.resize(strings.len().next_multiple_of(8), 0);

    dynamic.extend([
        (elf::DT_HASH, hash_start),
        (elf::DT_STRTAB, strings_start),
        (elf::DT_STRSZ, strings.len()),
        (elf::DT_SYMTAB, SYMBOLS),
        (elf::DT_SYMENT, size_of::<Symbol>()),
        (elf::DT_RELA, RELOCATIONS),
        (elf::DT_RELASZ, SYMBOLS - RELOCATIONS),
        (elf::DT_RELAENT, size_of::<Relocation>()),
        // The loader puts its list of libraries here, for a debugger that reads a core file.
        (elf::DT_DEBUG, 0),
        (elf::DT_NULL, 0),
    ]);
    let dynamic: Vec<_> = dynamic.into_iter().map(dynamic_entry).collect();
    let dynamic = pod::bytes_of_slice(&dynamic);
    let dynamic_start = strings_start + strings.len();

    let program_headers: [_; HEADER_COUNT] = [
        program_header(elf::PT_PHDR, PROGRAM_HEADERS, SLOTS - PROGRAM_HEADERS, 8),
        program_header(elf::PT_INTERP, interpreter, INTERPRETER.len() + 1, 1),
        program_header(elf::PT_LOAD, 0, dynamic_start + dynamic.len(), PAGE),
        ProgramHeader {
            p_flags: U32::default(),
            p_offset: word(0),
            p_filesz: word(0),
            p_memsz: U64::new(LE, absent.len().max(1) as u64 * ABSENT_STRIDE),
            ..program_header(elf::PT_LOAD, ABSENT_START as usize, 0, PAGE)
        },
        program_header(elf::PT_DYNAMIC, dynamic_start, dynamic.len(), 8),
        program_header(elf::PT_GNU_STACK, 0, 0, 16),
    ];
    [
        pod::bytes_of(&file_header()),
        pod::bytes_of_slice(&program_headers),
        &[0; RELOCATIONS - SLOTS],
        pod::bytes_of_slice(&Import::ALL.map(fill_slot)),
        pod::bytes_of_slice(&symbols),
        pod::bytes_of_slice(&hash),
        &strings,
        dynamic,
    ]
    .concat()
}

fn file_header() -> Header {
    Header {
        e_ident: elf::Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            os_abi: elf::ELFOSABI_SYSV,
            abi_version: 0,
            padding: [0; 7],
        },
        e_type: U16::new(LE, elf::ET_DYN),
        e_machine: U16::new(LE, ELF_MACHINE),
        e_version: U32::new(LE, elf::EV_CURRENT.into()),
        e_entry: word(SLOTS),
        e_phoff: word(PROGRAM_HEADERS),
        e_shoff: word(0),
        e_flags: U32::default(),
        e_ehsize: U16::new(LE, size_of::<Header>() as u16),
        e_phentsize: U16::new(LE, size_of::<ProgramHeader>() as u16),
        e_phnum: U16::new(LE, HEADER_COUNT as u16),
        e_shentsize: U16::default(),
        e_shnum: U16::default(),
        e_shstrndx: U16::default(),
    }
}

fn program_header(kind: u32, start: usize, size: usize, align: u64) -> ProgramHeader {
    ProgramHeader {
        p_type: U32::new(LE, kind),
        p_flags: U32::new(LE, elf::PF_R | elf::PF_W),
        p_offset: word(start),
        p_vaddr: word(start),
        p_paddr: word(start),
        p_filesz: word(size),
        p_memsz: word(size),
        p_align: U64::new(LE, align),
    }
}

fn fill_slot(import: Import) -> Relocation {
    // Symbol 0 is reserved.
    let symbol = import as u32 + 1;
    Relocation {
        r_offset: U64::new(LE, import.slot()),
        r_info: Relocation::r_info(LE, false, symbol, GLOB_DAT),
        r_addend: I64::default(),
    }
}

fn undefined_function(name: usize) -> Symbol {
    let mut symbol = Symbol { st_name: U32::new(LE, name as u32), ..Symbol::default() };
    symbol.set_st_info(elf::STB_GLOBAL, elf::STT_FUNC);
    symbol
}

fn absent_symbol(name: usize, index: u64) -> Symbol {
    let st_value = U64::new(LE, ABSENT_START + index * ABSENT_STRIDE);
    // Any section but 0 marks the symbol as defined.
    let mut symbol = Symbol { st_value, st_shndx: U16::new(LE, 1), ..undefined_function(name) };
    symbol.set_st_info(elf::STB_GLOBAL, elf::STT_NOTYPE);
    symbol
}

/// The System V hash table for `names`, whose symbols are numbered from `first`.
fn hash_table(first: usize, names: &[Vec<u8>]) -> Vec<u32> {
    let (mut buckets, mut chain) = (vec![0; names.len() + 1], vec![0; first]);
    for name in names {
        let bucket = elf::hash(name) as usize % buckets.len();
        let symbol = chain.len() as u32;
        chain.push(std::mem::replace(&mut buckets[bucket], symbol));
    }
    let mut table = [vec![buckets.len() as u32, chain.len() as u32], buckets, chain].concat();
    table.resize(table.len().next_multiple_of(2), 0);
    table
}

fn dynamic_entry((tag, value): (u32, usize)) -> Dynamic {
    Dynamic { d_tag: U64::new(LE, tag.into()), d_val: word(value) }
}

fn word(value: usize) -> U64<LE> {
    U64::new(LE, value as u64)
}
