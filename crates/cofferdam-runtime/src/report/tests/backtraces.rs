//! Reports of real crashes, captured from a native program.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use cofferdam_os::error::{Error, ErrorKind, Frame};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection};
use tempfile::TempDir;

use super::bare;
use crate::elf::testing::{Mutator, compile};
use crate::report::{Crash, Module};

/// The general registers, the instruction pointer, the address and the signal.
const WORDS: usize = crate::arch::reg::COUNT + 3;

struct Crasher {
    program: PathBuf,
    _directory: TempDir,
}

impl Crasher {
    fn build(flags: &[&str]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let always = ["-fno-optimize-sibling-calls", "-U_FORTIFY_SOURCE", "-D_FORTIFY_SOURCE=2"];
        let flags = [&always, flags].concat();
        let program = compile(directory.path(), "crasher.cc", include_str!("crasher.cc"), &flags);
        Self { program, _directory: directory }
    }

    /// `kind` applies to a fault. An abort's kind comes from its message.
    fn capture(&self, how: &str, kind: ErrorKind) -> Crash {
        let output = Command::new(&self.program).arg(how).output().unwrap();
        assert!(output.status.success(), "{how}: {}", output.status);
        let (words, rest) = output.stdout.split_at(WORDS * 8);
        let (stack, maps) = rest.split_at(16 << 10);
        let [registers @ .., ip, address, signal]: [u64; WORDS] =
            bytemuck::pod_read_unaligned(words);
        let aborted = signal == libc::SIGABRT as u64;
        Crash {
            address: (!aborted).then_some(address),
            registers,
            ip,
            stack: stack.to_vec(),
            modules: str::from_utf8(maps).unwrap().lines().filter_map(module).collect(),
            stderr: output.stderr.clone(),
            ..bare(if aborted { crate::report::kind_of_abort(&output.stderr) } else { kind })
        }
    }

    fn error(&self, how: &str, kind: ErrorKind) -> Error {
        Error::from(self.capture(how, kind))
    }
}

fn module(line: &str) -> Option<Module> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let [range, "r-xp", offset, ..] = fields[..] else { return None };
    let path = Path::new(&line[line.find('/')?..]);
    let hex = |text| u64::from_str_radix(text, 16).unwrap();
    let (start, end) = range.split_once('-')?;
    Some(Module {
        range: hex(start)..hex(end),
        file_offset: hex(offset),
        path: path.into(),
        changed: (0, 0),
        bytes: Arc::new(std::fs::read(path).unwrap()),
    })
}

/// The names in the backtrace, without the compiler's notes on split functions.
fn functions(error: &Error) -> Vec<&str> {
    let names = error.backtrace().iter().filter_map(Frame::function);
    names.filter_map(|name| name.split(['.', ' ']).next()).collect()
}

/// Checks the first line against `pattern`, in which `*` stands for anything.
#[track_caller]
fn assert_reads(error: &Error, pattern: &str) {
    let line = error.to_string();
    let mut pieces = pattern.split('*');
    let rest = line.strip_prefix(pieces.next().unwrap());
    let rest = pieces.fold(rest, |rest, piece| Some(rest?.split_once(piece)?.1));
    assert!(rest == Some("") && !line.contains('\n'), "expected {pattern:?}, got {error:#}");
}

#[test]
fn faults_unwind_to_main_however_the_program_is_linked() {
    for flags in [&["-pie", "-fPIE"][..], &["-no-pie", "-O0", "-U_FORTIFY_SOURCE"], &["-static"]] {
        let crasher = Crasher::build(flags);

        let error = crasher.error("bad_read", ErrorKind::BadRead);
        assert_reads(&error, "bad read of 0x8 in parser::peek+0x* (crasher)");
        assert_eq!(functions(&error)[..4], ["parser::peek", "bad_read", "outer", "main"]);
        assert_eq!(functions(&error).last(), Some(&"_start"));
        assert_eq!(error.backtrace()[0].library(), Some(&*crasher.program.canonicalize().unwrap()));

        let error = crasher.error("bad_jump", ErrorKind::BadJump);
        assert_reads(&error, "bad jump to 0x8, called from bad_jump+0x* (crasher)");
        assert_eq!(functions(&error)[..3], ["bad_jump", "outer", "main"]);

        let error = crasher.error("bad_string", ErrorKind::BadRead);
        assert_reads(&error, "bad read of 0x* in *, called from bad_string+0x* (crasher)");

        let error = crasher.error("in_handler", ErrorKind::BadRead);
        assert!(functions(&error).join(" ").contains("raise in_handler outer main"), "{error:#}");

        let error = crasher.error("frees_twice", ErrorKind::Abort);
        assert_reads(&error, "heap corruption in frees_twice (crasher): free(): *tcache 2");
    }
}

#[test]
fn aborts_name_the_caller_and_quote_the_runtime() {
    let crasher = Crasher::build(&[]);
    for (how, pattern) in [
        ("aborts", "abort in aborts*(crasher)"),
        ("asserts", "failed assertion in asserts*(crasher): *Assertion `forty == 42' failed."),
        ("overruns", "smashed stack or buffer in overruns (crasher): *overflow*terminated"),
        ("throws", "uncaught exception in throws*'std::runtime_error' what(): *invalid pointer"),
    ] {
        assert_reads(&crasher.error(how, ErrorKind::Abort), pattern);
    }
}

#[test]
fn recursion_is_cut_short_and_folded() {
    let error = Crasher::build(&[]).error("ping", ErrorKind::StackOverflow);
    assert_eq!(error.backtrace().len(), 64);
    let report = format!("{error:#}");
    assert!(report.contains("... these 2 frames 30 more times"), "{report}");
    assert!(report.ends_with("stopped at 64 frames") && report.lines().count() < 10, "{report}");
}

#[test]
fn a_stripped_file_names_only_what_it_exports() {
    let crasher = Crasher::build(&["-s", "-Wl,--export-dynamic-symbol=bad_read"]);
    let error = crasher.error("bad_read", ErrorKind::BadRead);
    let [hidden, exported, outer, ..] = error.backtrace() else { panic!("{error:#}") };
    assert_eq!(hidden.to_string(), format!("crasher+{:#x}", hidden.offset()));
    assert_eq!(hidden.offset() % 4096, hidden.address() % 4096);
    assert_eq!((exported.function(), outer.function()), (Some("bad_read"), None));
}

#[test]
fn the_procedure_linkage_table_unwinds() {
    let mut crash = Crasher::build(&[]).capture("bad_jump", ErrorKind::Timeout);
    let program = &crash.modules[0];
    let file = ElfFile64::<LittleEndian>::parse((*program.bytes).as_ref()).unwrap();
    let (table, _) = file.section_by_name(".plt").unwrap().file_range().unwrap();
    crash.ip = program.range.start + (table - program.file_offset) + 16;
    assert_eq!(functions(&Error::from(crash))[..3], ["bad_jump", "outer", "main"]);
}

#[test]
fn damaged_debug_information_still_gives_a_clean_report() {
    let mut original = Crasher::build(&["-g1"]).capture("bad_read", ErrorKind::BadRead);
    let bytes = (*original.modules[0].bytes).as_ref().to_vec();
    let file = ElfFile64::<LittleEndian>::parse(&*bytes).unwrap();
    let targets = [".debug_info", ".debug_abbrev", ".debug_line", ".debug_aranges"].map(|name| {
        let (start, size) = file.section_by_name(name).unwrap().file_range().unwrap();
        start as usize..(start + size) as usize
    });
    original.modules = original.modules[..1].into();

    let (mut mutator, mut lines) = (Mutator(3), std::collections::BTreeSet::new());
    for round in 0..400 {
        let mut bytes = bytes.clone();
        mutator.damage(&mut bytes, targets[round % targets.len()].clone());
        let modules = [Module { bytes: Arc::new(bytes), ..original.modules[0].clone() }].into();
        let (registers, ip, stack) = (original.registers, original.ip, original.stack.clone());
        let error = Error::from(Crash { registers, ip, stack, modules, ..bare(original.kind) });
        assert!(format!("{error:#}").chars().all(|c| c == '\n' || !c.is_control()));
        lines.insert(error.backtrace()[0].line());
    }
    assert!(lines.contains(&None) && lines.len() > 1, "{lines:?}");
}

#[test]
fn damaged_files_stacks_and_registers_still_give_a_clean_report() {
    let original = Crasher::build(&[]).capture("in_handler", ErrorKind::BadRead);
    let bytes = (*original.modules[0].bytes).as_ref();
    let file = ElfFile64::<LittleEndian>::parse(bytes).unwrap();
    let mut targets = vec![0..1024, bytes.len() - 2048..bytes.len()];
    targets.extend([".eh_frame", ".eh_frame_hdr", ".symtab", ".strtab"].map(|name| {
        let (start, size) = file.section_by_name(name).unwrap().file_range().unwrap();
        start as usize..(start + size) as usize
    }));

    let mut mutator = Mutator(2);
    let mut depths = std::collections::BTreeSet::new();
    for round in 0..3000 {
        let (mut bytes, mut modules) = (bytes.to_vec(), original.modules.to_vec());
        mutator.damage(&mut bytes, targets[round % targets.len()].clone());
        modules[0].bytes = Arc::new(bytes);
        let (mut registers, mut stack) = (original.registers, original.stack.clone());
        mutator.damage(&mut stack, 0..4096);
        if round % 7 == 0 {
            mutator.damage(bytemuck::bytes_of_mut(&mut registers), 0..128);
        }

        let modules = modules.into();
        let crash = Crash { registers, ip: original.ip, stack, modules, ..bare(original.kind) };
        let error = Error::from(crash);
        assert!(format!("{error:#}").chars().all(|c| c == '\n' || !c.is_control()));
        depths.insert(error.backtrace().len());
    }
    assert!(depths.len() > 5, "the damage should stop the walk at many depths: {depths:?}");
}
