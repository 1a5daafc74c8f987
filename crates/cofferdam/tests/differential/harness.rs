//! Runs a batch of cases through `guests/differential.c`, natively and in a domain.
//!
//! ```text
//!   arena
//!   | exit page | guard | data: 4 pages, fs in the first | guard | code ...
//! ```

use std::fmt::Write;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use cofferdam::Program;
use iced_x86::{Code, Decoder, Encoder, FastFormatter, Instruction, MemoryOperand, Register};

use crate::random::Random;

pub const PAGE: u64 = 4096;
pub const DATA_PAGES: u64 = 4;

const CODE_IN_FILE: usize = 64 << 10;

/// The status flags and the direction flag.
pub const FLAGS: u64 = 0xcd5;

/// Where the code comes from, which decides the cache that its translation goes into.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    File,
    Written,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct State {
    pub general: [u64; 16],
    pub flags: u64,
}

impl State {
    pub fn random(random: &mut Random) -> Self {
        Self { general: std::array::from_fn(|_| random.value()), flags: random.word() & FLAGS }
    }
}

pub struct Case {
    pub state: State,
    /// How many of the data pages fault at first. The handler opens them and tries again.
    pub closed_pages: u64,
    /// The flags that are defined at the end, and at a fault.
    pub flags_at_end: u64,
    pub flags_at_fault: u64,
    pub memory_is_defined: bool,
    /// The translator turns this instruction down on purpose, so a `SIGILL` there is right too.
    pub refusable: Option<u64>,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Outcome {
    end: State,
    at_fault: State,
    signal: u64,
    fault_ip: u64,
    fault_address: u64,
    /// The signal that ended the case, if any did.
    last_signal: u64,
    /// Hashes.
    vectors: u64,
    x87: u64,
    memory: u64,
}

pub struct Batch {
    arena: u64,
    code: Vec<u8>,
    /// Each case, with the addresses where its code starts, is entered, and ends.
    cases: Vec<(Case, [u64; 3])>,
    start: u64,
    entry: u64,
}

impl Batch {
    pub fn new(arena: u64) -> Self {
        let start = arena + 8 * PAGE;
        Self { arena, code: Vec::new(), cases: Vec::new(), start, entry: start }
    }

    pub fn data(&self) -> u64 {
        self.arena + 2 * PAGE
    }

    pub fn thread_pointer(&self) -> u64 {
        self.data() + PAGE / 2
    }

    pub fn here(&self) -> u64 {
        self.arena + 8 * PAGE + self.code.len() as u64
    }

    pub fn raw(&mut self, bytes: &[u8]) {
        self.code.extend_from_slice(bytes);
    }

    pub fn emit(&mut self, instruction: Result<Instruction, iced_x86::IcedError>) {
        let instruction = instruction.unwrap();
        let bytes = encode(&instruction, self.here());
        self.raw(&bytes.unwrap_or_else(|| panic!("cannot encode {:?}", instruction.code())));
    }

    /// Points the 32-bit displacement that ends at `end` here.
    pub fn bind(&mut self, end: u64) {
        let distance = (self.here() - end) as usize;
        let at = self.code.len() - distance - 4;
        self.code[at..at + 4].copy_from_slice(&(distance as u32).to_le_bytes());
    }

    /// The case starts here. Anything since the last case is its subroutines.
    pub fn begin(&mut self) {
        self.entry = self.here();
        self.switch_to_exit_page(0);
        self.emit(Ok(Instruction::with(Code::Popfq)));
        self.emit(Instruction::with2(Code::Mov_r64_rm64, Register::RSP, at(self.arena + 8)));
    }

    pub fn end(&mut self, case: Case) {
        let end = self.here();
        self.switch_to_exit_page(8);
        self.emit(Ok(Instruction::with(Code::Pushfq)));
        self.emit(Instruction::with1(Code::Jmp_rm64, at(self.arena + 16)));
        self.cases.push((case, [self.start, self.entry, end]));
        self.start = self.here();
    }

    fn switch_to_exit_page(&mut self, offset: u64) {
        self.emit(Instruction::with2(Code::Mov_rm64_r64, at(self.arena + 8), Register::RSP));
        self.emit(Instruction::with2(Code::Lea_r64_m, Register::RSP, at(self.arena + offset)));
    }

    /// Panics unless every case ends the same way natively and in a domain. With `ticks`, the
    /// domain repeats each case until a timer has struck that often.
    pub fn compare(&self, origin: Origin, ticks: u64) {
        let (native, confined) = self.run(origin, ticks);
        assert_eq!((native.len(), confined.len()), (self.cases.len(), self.cases.len()));
        let finished = native.iter().filter(|outcome| outcome.last_signal == 0).count();
        assert!(finished * 4 > native.len() * 3, "only {finished} cases ran to their end");

        let (mut report, mut failures) = (String::new(), 0);
        for (((case, code), native), confined) in self.cases.iter().zip(&native).zip(&confined) {
            let differences = differences(case, native, confined);
            failures += usize::from(!differences.is_empty());
            if !differences.is_empty() && report.len() < 20_000 {
                write!(report, "\n{}{differences}", self.listing(code[0], code[2])).unwrap();
            }
        }
        assert!(failures == 0, "{failures} of {} cases differ:\n{report}", native.len());
    }

    fn run(&self, origin: Origin, ticks: u64) -> (Vec<Outcome>, Vec<Outcome>) {
        let text = format!("-Wl,-Ttext-segment={:#x}", self.arena - (1 << 20));
        let arena = format!("-Wl,--section-start=.arena={:#x}", self.arena);
        let bare = ["-nostdlib", "-static", "-fPIE", "-fno-stack-protector", "-mgeneral-regs-only"];
        let more = ["-fvisibility=hidden", "-fno-strict-aliasing", "-Wl,--no-relax", &text, &arena];
        let program = testkit::compile("differential.c", &[bare, more].concat());

        let directory = tempfile::tempdir().unwrap();
        let [code, input, output] = ["code", "in", "out"].map(|name| directory.path().join(name));
        // Only a library's code goes into the shared cache, so the cases are appended to one.
        let mut library = fs::read(testkit::guest_library("unverifiable.c", &[])).unwrap();
        library.resize(CODE_IN_FILE, 0);
        fs::write(&code, [&library[..], &self.code].concat()).unwrap();
        let streams = |ticks| {
            fs::write(&input, self.input(origin, ticks)).unwrap();
            (File::open(&input).unwrap(), File::create(&output).unwrap())
        };

        let (stdin, stdout) = streams(0);
        let status = Command::new(&program).arg(&code).stdin(stdin).stdout(stdout).status();
        assert_eq!(status.unwrap().code(), Some(0), "the harness failed natively");
        let native = outcomes(&output);

        let (stdin, stdout) = streams(ticks);
        let policy = testkit::policy().read(&code).descriptor(0, stdin).descriptor(1, stdout);
        let policy = policy.timeout(Duration::from_secs(300));
        let status = Program::new(&program).args([&code]).run(&policy).map(|ended| ended.status);
        let confined = outcomes(&output);
        if !matches!(status, Ok(0)) {
            let next = self.cases.get(confined.len());
            let listing = next.map(|(_, code)| self.listing(code[0], code[2])).unwrap_or_default();
            panic!("the harness ended with {status:?} in\n{listing}");
        }
        (native, confined)
    }

    fn input(&self, origin: Origin, ticks: u64) -> Vec<u8> {
        let mut words = vec![self.code.len() as u64, u64::from(origin == Origin::Written), ticks];
        for (case, [_, entry, _]) in &self.cases {
            let seed = case.state.general.iter().fold(*entry, |seed, value| seed ^ value);
            words.extend(case.state.general);
            words.extend([case.state.flags, *entry, seed, case.closed_pages]);
        }
        bytemuck::cast_slice(&words).to_vec()
    }

    fn listing(&self, start: u64, end: u64) -> String {
        let offset = |address| self.code.len() - (self.here() - address) as usize;
        let mut text = String::new();
        for instruction in Decoder::with_ip(64, &self.code[offset(start)..offset(end)], start, 0) {
            let bytes = &self.code[offset(instruction.ip())..][..instruction.len()];
            write!(text, "{:x}  ", instruction.ip()).unwrap();
            FastFormatter::new().format(&instruction, &mut text);
            writeln!(text, "  {bytes:02x?}").unwrap();
        }
        text
    }
}

fn outcomes(path: &Path) -> Vec<Outcome> {
    let bytes = fs::read(path).unwrap();
    bytes.chunks_exact(size_of::<Outcome>()).map(bytemuck::pod_read_unaligned).collect()
}

fn differences(case: &Case, native: &Outcome, confined: &Outcome) -> String {
    let mut text = String::new();
    if confined.signal == libc::SIGILL as u64 && case.refusable == Some(confined.fault_ip) {
        return text;
    }
    let mut compare = |name: &dyn std::fmt::Debug, value: &dyn Fn(&Outcome) -> u64| {
        let (native, confined) = (value(native), value(confined));
        if native != confined {
            writeln!(text, "    {name:?}: {native:#x} natively, but {confined:#x}").unwrap();
        }
    };
    compare(&"first signal", &|outcome| outcome.signal);
    compare(&"last signal", &|outcome| outcome.last_signal);
    compare(&"faulting instruction", &|outcome| outcome.fault_ip);
    compare(&"faulting address", &|outcome| outcome.fault_address);
    compare(&"flags at the fault", &|outcome| outcome.at_fault.flags & case.flags_at_fault);
    let unfinished = if native.last_signal == 0 { FLAGS } else { case.flags_at_fault };
    compare(&"flags", &|outcome| outcome.end.flags & case.flags_at_end & unfinished);
    compare(&"vector registers", &|outcome| outcome.vectors);
    compare(&"x87 state", &|outcome| outcome.x87);
    compare(&"memory", &|outcome| if case.memory_is_defined { outcome.memory } else { 0 });
    for number in 0..16 {
        let register = Register::RAX + number as u32;
        compare(&(register, "at the fault"), &|outcome| outcome.at_fault.general[number]);
        compare(&register, &|outcome| outcome.end.general[number]);
    }
    text
}

pub fn encode(instruction: &Instruction, address: u64) -> Option<Vec<u8>> {
    let mut encoder = Encoder::new(64);
    encoder.encode(instruction, address).ok()?;
    Some(encoder.take_buffer())
}

/// `[rip + x]`, for an address.
pub fn at(address: u64) -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RIP, address as i64)
}
