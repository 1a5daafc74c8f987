//! Saying what a file is, when it is not ELF for this CPU.

use object::elf;

use super::{Header, LE, check::damaged};
use crate::arch::{ELF_MACHINE, NAME};

/// Describes the file that starts with `prefix`.
pub(super) fn describe_non_elf(prefix: &[u8]) -> String {
    if prefix.is_empty() {
        return "it is empty; build or install it again".into();
    }
    if prefix.starts_with(b"!<arch>\n") || prefix.starts_with(b"!<thin>\n") {
        return "it is a static archive; use the shared library (.so), or link one with \
                `cc -shared -Wl,--whole-archive`"
            .into();
    }
    if let Some(inputs) = linker_script_inputs(&String::from_utf8_lossy(prefix)) {
        return match inputs.iter().find(|name| name.contains(".so")) {
            Some(library) => format!("it is a GNU ld linker script; open {library} instead"),
            None => "it is a GNU ld linker script; open the library that it stands for".into(),
        };
    }
    "it is not an ELF file; name a library or program that was built for Linux".into()
}

/// The words of the first `GROUP` or `INPUT` command, if `text` has one.
fn linker_script_inputs(text: &str) -> Option<Vec<String>> {
    let mut pieces = text.split("/*");
    let mut code = pieces.next()?.to_owned();
    code.extend(pieces.filter_map(|piece| Some(piece.split_once("*/")?.1)));

    let arguments = ["GROUP", "INPUT"]
        .iter()
        .find_map(|command| code.split_once(command)?.1.trim_start().strip_prefix('('))?;
    let words = arguments.split(|c: char| c.is_whitespace() || "(),\"".contains(c));
    let expand = |word: &str| match word.strip_prefix("-l") {
        Some(name) => format!("lib{name}.so"),
        None => word.to_owned(),
    };
    Some(words.map(expand).collect())
}

/// The fields read here lie at the same offsets in 32-bit and 64-bit files.
pub(super) fn check_architecture(header: &Header) -> Result<(), String> {
    let bits = match header.e_ident.class {
        elf::ELFCLASS32 => 32,
        elf::ELFCLASS64 => 64,
        _ => return Err(damaged("it is neither 32-bit nor 64-bit")),
    };
    let (machine, order) = match header.e_ident.data {
        elf::ELFDATA2LSB => (header.e_machine.get(LE), ""),
        elf::ELFDATA2MSB => (header.e_machine.get(LE).swap_bytes(), "big-endian "),
        _ => return Err(damaged("its byte order is unknown")),
    };
    let name = match machine {
        _ if machine == ELF_MACHINE && bits == 64 && order.is_empty() => return Ok(()),
        elf::EM_X86_64 if bits == 32 => "x86-64 (the x32 ABI)",
        elf::EM_X86_64 => "x86-64",
        elf::EM_386 => "x86 (i386)",
        elf::EM_AARCH64 => "Arm (aarch64)",
        elf::EM_ARM => "Arm",
        elf::EM_RISCV => "RISC-V",
        elf::EM_PPC | elf::EM_PPC64 => "PowerPC",
        elf::EM_S390 => "IBM Z (s390)",
        elf::EM_MIPS => "MIPS",
        elf::EM_LOONGARCH => "LoongArch",
        elf::EM_SPARC | elf::EM_SPARCV9 => "SPARC",
        other => &format!("ELF machine {other}"),
    };
    Err(format!(
        "it is built for another architecture, {bits}-bit {order}{name}; use its {NAME} build"
    ))
}
