//! Fills an empty address space with a program, as the kernel's `execve` would. Nothing runs here:
//! the monitor starts the system's own dynamic loader, which does the linking inside the domain.
//!
//! ```text
//!  1 MiB                         about 384 MiB                                      4 GiB
//!  | .. | program | brk heap -> .. | guard | stack | ld.so | mappings -> .. <- Regions |
//! ```
//!
//! The program, the heap and the stack each start at a random place.

pub mod script;
mod stack;

use std::ffi::OsString;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cofferdam_os::fork::{Mutex, OnceLock};
use rustc_hash::FxHashMap;

use self::stack::InitialStack;
use crate::elf::{Executable, Segment};
use crate::engine::{LOW_ADDRESSES, Machine, Memory};
use crate::memory::{
    Backing, Denied, GuestMemory, Mapping, PAGE, Rights, SealedFile, page_down, page_up,
};
use crate::{Error, ErrorKind, Policy, Result};

const PROGRAM_START: u64 = 16 << 20;
const HEAP_ROOM: u64 = 128 << 20;
const RANDOM_SPAN: u64 = 64 << 20;
const STACK_GUARD: u64 = 1 << 20;
/// By how much a guest can extend its stack.
pub const STACK_RESERVE: u64 = 120 << 20;
pub const STACK_SIZES: Range<u64> = 64 << 10..(2 << 30) + 1;

/// A timeout that suits calls may be far too short for loading.
const MIN_TIME_TO_LOAD: Duration = Duration::from_secs(30);

/// An executable file that has passed the checks.
pub struct Binary {
    file: Arc<SealedFile>,
    elf: Executable,
}

impl Binary {
    pub fn open(path: &Path) -> Result<Self> {
        let file = open_regular(path)?;
        let copy = SealedFile::copy_of(file.as_fd(), path);
        Self::new(copy.map_err(|cause| Error::system(&format!("copy {}", path.display()), cause))?)
    }

    /// The binary that an earlier load of the image had under `name`, or else the one from `make`.
    pub fn once(
        inputs: Option<&Inputs>,
        name: &[u8],
        make: impl FnOnce() -> Result<Self>,
    ) -> Result<Self> {
        let Some(inputs) = inputs else { return make() };
        let binary = inputs.recall(name).map_or_else(make, Self::new)?;
        inputs.remember(name, binary.file.clone());
        Ok(binary)
    }

    pub fn new(file: Arc<SealedFile>) -> Result<Self> {
        let elf = Executable::parse(file.bytes()).map_err(|why| unusable(&file.path, &why))?;
        Ok(Self { file, elf })
    }

    pub fn file(&self) -> &Arc<SealedFile> {
        &self.file
    }

    /// The pages that the segments need, unrelocated.
    fn span(&self) -> Range<u64> {
        let ends = self.elf.segments.iter().map(|segment| segment.address + segment.memory_size);
        page_down(self.elf.segments[0].address)..page_up(ends.max().unwrap_or(0))
    }

    /// Maps the segments, at `lowest` or a little above if they can move. Returns the load bias.
    fn map(&self, memory: &mut Memory, lowest: u64) -> Result<u64> {
        let span = self.span();
        let bias = match self.elf.relocatable {
            true => lowest.saturating_sub(span.start).next_multiple_of(self.elf.align),
            false => 0,
        };
        if span.start + bias < memory.usable().start
            || span.end + bias > memory.usable().end.min(memory.usable().start + LOW_ADDRESSES)
        {
            let why = format!(
                "it needs addresses {span:#x?}, and a program gets 1 MiB to 4 GiB: link it as PIE"
            );
            return Err(unusable(&self.file.path, &why));
        }
        let map = |segment| self.map_segment(memory, segment, bias);
        self.elf.segments.iter().try_for_each(map).map_err(no_memory)?;
        Ok(bias)
    }

    fn map_segment(&self, memory: &mut Memory, segment: &Segment, bias: u64) -> Result<(), Denied> {
        let flags = [
            (segment.read, Rights::READ),
            (segment.write, Rights::WRITE),
            (segment.execute, Rights::EXEC),
        ];
        let rights = flags.into_iter().filter_map(|(has, right)| has.then_some(right)).collect();
        let start = segment.address + bias;
        let (file_end, end) = (start + segment.file_size, start + segment.memory_size);
        let mut zeros = page_down(start)..page_up(end);
        if segment.file_size > 0 {
            let (pages, backing) =
                (page_down(start)..page_up(file_end), Backing::Sealed(self.file.clone()));
            zeros.start = pages.end;
            memory.map(Mapping::new(pages, rights, backing, page_down(segment.offset)))?;
            if end > file_end && segment.write {
                let tail = vec![0; (zeros.start - file_end) as usize];
                memory.write(file_end, &tail).map_err(|_| Denied::Full)?;
            }
        }
        memory.map(Mapping::zeros(zeros, rights))
    }
}

/// What to start, beyond what the policy says.
pub struct Launch<'a> {
    pub binary: &'a Binary,
    pub args: &'a [OsString],
    /// Variables for the dynamic loader, which the program does not get to see.
    pub loader_env: Vec<OsString>,
    /// The environment's entries, in place of the policy's.
    pub env: Option<&'a [OsString]>,
    /// Those of an earlier run, whose layout is to be repeated.
    pub slides: Option<Slides>,
}

/// The random numbers that place the program, the heap and the stack.
pub type Slides = [u64; 3];

impl<'a> Launch<'a> {
    pub fn new(binary: &'a Binary, args: &'a [OsString], loader_env: Vec<OsString>) -> Self {
        Self { binary, args, loader_env, env: None, slides: None }
    }
}

/// What an image's first load took from outside, so that later loads lay out the same bytes in the
/// same way. Loads on any thread share it.
#[derive(Default)]
pub struct Inputs {
    /// The dynamic loader and the files that it opened, by the names that were asked for.
    files: Mutex<FxHashMap<Vec<u8>, Arc<SealedFile>>>,
    /// The random slides, and the dynamic loader's variables.
    choices: OnceLock<(Slides, Vec<OsString>)>,
}

impl Inputs {
    pub fn recall(&self, name: &[u8]) -> Option<Arc<SealedFile>> {
        self.files.lock().get(name).cloned()
    }

    pub fn remember(&self, name: &[u8], file: Arc<SealedFile>) {
        self.files.lock().insert(name.into(), file);
    }
}

/// Where the loader has put things.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub stack: Range<u64>,
    /// The start of the inaccessible pages below the stack, into which it can be extended.
    pub stack_reserve: u64,
    /// From the start of the `brk` heap to the break.
    pub heap: Range<u64>,
    /// Where the search for free address space starts.
    pub mappings: u64,
    /// Some mapping has been made whose pages count toward the limit only once they are written.
    pub has_unreserved_memory: bool,
    pub arguments: Range<u64>,
    pub environment: Range<u64>,
    pub auxiliary_vector: Range<u64>,
}

/// The state in which a loaded program is entered.
pub struct Loaded {
    pub layout: Layout,
    pub slides: Slides,
    /// By how much the program was moved.
    pub bias: u64,
    pub entry: u64,
    /// Runs first, if the program has one, and then returns to the host.
    pub dynamic_loader: Option<DynamicLoader>,
    stack: InitialStack,
}

pub struct DynamicLoader {
    pub addresses: Range<u64>,
    pub entry: u64,
}

impl Loaded {
    pub fn sp(&self) -> u64 {
        self.stack.sp
    }

    /// Readies the stack for the program, once the dynamic loader has returned.
    pub fn finish_linking(&self, memory: &mut Memory) -> Result<()> {
        self.stack.tidy(memory, self.entry)
    }
}

/// Maps the program, its dynamic loader and its stack into an empty machine.
pub fn load(
    machine: &mut Machine,
    launch: &Launch<'_>,
    policy: &Policy,
    inputs: Option<&Inputs>,
) -> Result<Loaded> {
    if !launch.binary.elf.relocatable {
        machine.offer_low_addresses().map_err(|why| {
            let message = format!("cannot run {}: {why}", launch.binary.file.path.display());
            Error::new(ErrorKind::Unsupported, message)
        })?;
    }
    let (binary, memory) = (launch.binary, &mut machine.memory);
    if !STACK_SIZES.contains(&policy.stack) {
        let message =
            format!("a stack of {} bytes will not do: choose 64 KiB to 2 GiB", policy.stack);
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    let fresh = (launch.slides.map_or_else(random, Ok)?, launch.loader_env.clone());
    let (slides, loader_env) = match inputs {
        Some(inputs) => inputs.choices.get_or_init(|| fresh).clone(),
        None => fresh,
    };
    let launch = &Launch { loader_env, ..*launch };
    let slide = |index: usize| page_down(slides[index] % RANDOM_SPAN);
    let bias = binary.map(memory, memory.usable().start + PROGRAM_START + slide(0))?;
    let heap = binary.span().end + bias + PAGE + slide(1);
    let stack_reserve = heap + HEAP_ROOM + slide(2);
    let stack_start = stack_reserve + STACK_GUARD + STACK_RESERVE;
    let stack = stack_start..stack_start + page_up(policy.stack);
    let stack_rights =
        if binary.elf.executable_stack { Rights::WRITE | Rights::EXEC } else { Rights::WRITE };
    memory.map(Mapping::zeros(stack_reserve..stack.start, Rights::empty())).map_err(no_memory)?;
    memory.map(Mapping::zeros(stack.clone(), stack_rights)).map_err(no_memory)?;
    let mappings = stack.end + STACK_GUARD;

    let open = |path| Binary::once(inputs, b"ld.so", || Binary::open(path));
    let interpreter = binary.elf.interpreter.as_deref().map(open).transpose();
    let interpreter =
        interpreter.map_err(|error| error.context("while loading the dynamic loader"))?;
    let loader_bias =
        interpreter.as_ref().map(|loader| loader.map(memory, mappings)).transpose()?;
    let entry = binary.elf.entry + bias;
    let initial =
        InitialStack::write(machine, &stack, launch, policy, (bias, loader_bias), random()?)?;
    let [arguments, environment, auxiliary_vector] = initial.parts.clone();
    let heap = heap..heap;
    let layout = Layout {
        stack,
        stack_reserve,
        heap,
        mappings,
        has_unreserved_memory: false,
        arguments,
        environment,
        auxiliary_vector,
    };
    let dynamic_loader = interpreter.zip(loader_bias).map(|(loader, bias)| DynamicLoader {
        addresses: loader.span().start + bias..loader.span().end + bias,
        entry: loader.elf.entry + bias,
    });
    Ok(Loaded { layout, slides, bias, entry, dynamic_loader, stack: initial })
}

/// The timeout for loading a library, and for finding a symbol in it.
pub fn time_to_load(policy: &Policy) -> Option<Duration> {
    policy.timeout.map(|timeout| timeout.max(MIN_TIME_TO_LOAD))
}

/// The host's search path for libraries, as a variable for the guest's loader, unless the policy
/// gives it one.
pub fn library_path(policy: &Policy) -> OsString {
    const NAME: &str = "LD_LIBRARY_PATH";
    let own =
        policy.env.get(std::ffi::OsStr::new(NAME)).cloned().or_else(|| std::env::var_os(NAME));
    let mut variable = OsString::from(format!("{NAME}="));
    variable.extend(own);
    variable
}

/// Opens a file to run, without waiting for a FIFO's other end.
fn open_regular(path: &Path) -> Result<File> {
    use std::os::unix::fs::OpenOptionsExt;
    let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let file = opened.map_err(|cause| match cause.kind() {
        std::io::ErrorKind::NotFound => Error::new(
            ErrorKind::NotFound,
            format!("cannot run {}: there is no such file", path.display()),
        ),
        _ if matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
            Error::system(&format!("open {}", path.display()), cause)
        }
        _ => unusable(path, &cause.to_string()),
    })?;
    match file.metadata() {
        Ok(status) if status.is_file() => Ok(file),
        Ok(status) if status.is_dir() => Err(unusable(path, "it is a directory")),
        _ => Err(unusable(path, "it is not a regular file")),
    }
}

fn unusable(path: &Path, why: &str) -> Error {
    Error::new(ErrorKind::BadFile, format!("cannot run {}: {why}", path.display()))
}

fn no_memory(denied: Denied) -> Error {
    let (kind, message) = match denied {
        Denied::MemoryLimit => (
            ErrorKind::OutOfMemory,
            "the memory limit is too low for the program and its stack: raise it",
        ),
        Denied::MappingLimit => {
            (ErrorKind::InvalidInput, "max_mappings is too low to start a program: raise it")
        }
        Denied::HostsReserve => (
            ErrorKind::System,
            "few mappings are left: raise vm.max_map_count, or drop some domains",
        ),
        Denied::Full => {
            (ErrorKind::InvalidInput, "the program and its stack do not fit in a domain's 4 GiB")
        }
        Denied::System(errno) => return Error::system("map the program", errno),
    };
    Error::new(kind, message)
}

fn random<T: bytemuck::Pod>() -> Result<T> {
    let mut value = T::zeroed();
    let fill = || {
        rustix::rand::getrandom(
            bytemuck::bytes_of_mut(&mut value),
            rustix::rand::GetRandomFlags::empty(),
        )
    };
    rustix::io::retry_on_intr(fill).map_err(|cause| Error::system("get random bytes", cause))?;
    Ok(value)
}
