//! Writing a crashed guest's memory and registers to a core file.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use cofferdam_os::error::{CoreFile, with_core_file};
use cofferdam_os::fork::Mutex;
use cofferdam_os::sealed::check_file_size;
use object::elf::{PF_R, PF_W, PF_X};

use super::Monitor;
use crate::memory::{Backing, GuestMemory, Mapping, PAGE, Rights, SealedFile};
use crate::report::core_file::{Core, Segment};
use crate::{Error, ErrorKind};

/// Hostile input can crash a guest in many ways, and must not fill the disk.
const MAX_FILES: usize = 32;

/// The format counts its segments in 16 bits.
const MAX_SEGMENTS: usize = 65_000;

/// The core files that this process has written, or is writing.
static WRITTEN: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

impl Monitor {
    /// Writes a core file if the policy asks for that and `error` is a crash or a hang, and notes
    /// it in the error. The guest must be as it ended. `has_secret` forbids the file.
    #[cold]
    pub fn dump_core(&self, error: Error, has_secret: bool) -> Error {
        use ErrorKind::{Deadlock, StackSmashed, Timeout};
        let is_due =
            error.signal().is_some() || matches!(error.kind(), Timeout | Deadlock | StackSmashed);
        let directory = self.policy.core_directory.as_ref().filter(|_| is_due);
        let Some((directory, Some(fingerprint))) = directory.map(|it| (it, error.fingerprint()))
        else {
            return error;
        };
        let path = directory.join(format!("core.{}.{fingerprint}", std::process::id()));
        let written = match has_secret || self.policy.is_private {
            true => Err(io::Error::other("the domain holds secrets")),
            false => self.dump_once(path, error.signal().unwrap_or(libc::SIGQUIT)),
        };
        let explain = |why| format!("none was written to {}: {why}", directory.display());
        with_core_file(error, written.map_err(explain))
    }

    fn dump_once(&self, path: PathBuf, signal: i32) -> io::Result<CoreFile> {
        let range = &self.process.group().layout.auxiliary_vector;
        let mut auxiliary_vector = vec![0; (range.end - range.start) as usize];
        let lost = || io::Error::other("the guest has damaged its start-up data");
        self.memory().read(range.start, &mut auxiliary_vector).map_err(|_| lost())?;
        let program = self.program(&auxiliary_vector).ok_or_else(lost)?;
        // A library's program exists only in memory, and a debugger finds the libraries through it.
        let is_stub = !program.path.is_absolute();
        let copy = is_stub.then(|| path.with_added_extension("program"));
        let file = CoreFile { program: copy.unwrap_or_else(|| program.path.to_path_buf()), path };

        let mut written = WRITTEN.lock();
        if written.contains(&file.path) && file.path.exists() {
            return Ok(file);
        }
        written.retain(|path| path.exists());
        if written.len() == MAX_FILES {
            return Err(io::Error::other(format!("this process has {MAX_FILES}: remove some")));
        }
        let output = create(&file.path)?;
        written.push(file.path.clone());
        drop(written);

        let core = Core {
            program: &file.program,
            signal,
            threads: [self.cpu()].into_iter().chain(self.stopped_threads()).collect(),
            auxiliary_vector,
            segments: self.memory().mappings().iter().take(MAX_SEGMENTS).map(segment).collect(),
        };
        let outcome = self.write(&core, &output).and_then(|()| match is_stub {
            true => create(&file.program)?.write_all(program.bytes()),
            false => Ok(()),
        });
        outcome.inspect_err(|_| drop(std::fs::remove_file(&file.path))).and(Ok(file))
    }

    /// The file whose headers the auxiliary vector points to.
    fn program(&self, auxiliary_vector: &[u8]) -> Option<&SealedFile> {
        let mut entries = auxiliary_vector.chunks_exact(16).map(bytemuck::pod_read_unaligned);
        let [_, headers]: [u64; 2] = entries.find(|&[kind, _]: &[u64; 2]| kind == libc::AT_PHDR)?;
        match &self.memory().table().at(headers)?.backing {
            Backing::Sealed(file) => Some(file),
            _ => None,
        }
    }

    /// Pages that are zeros, or cannot be read, are left as holes.
    fn write(&self, core: &Core<'_>, output: &File) -> io::Result<()> {
        const ZEROS: [u8; PAGE as usize] = [0; PAGE as usize];
        let (headers, mut page) = (core.headers(), ZEROS);
        let size = headers.len() as u64 + core.segments.iter().map(|it| it.dumped).sum::<u64>();
        check_file_size(size)?;
        output.write_all_at(&headers, 0)?;
        let (memory, mut offset) = (self.memory(), headers.len() as u64);
        for (segment, mapping) in core.segments.iter().zip(memory.mappings()) {
            let dumped = segment.range.start..segment.range.start + segment.dumped;
            // Reading all of a huge mapping would take hours, and make its pages real.
            let runs = match mapping.traits.is_unreserved {
                true => memory.used_pages(&dumped),
                false => Vec::from([dumped.clone()]),
            };
            for address in runs.into_iter().flat_map(|run| run.step_by(PAGE as usize)) {
                if memory.read(address, &mut page).is_ok() && page != ZEROS {
                    output.write_all_at(&page, offset + (address - dumped.start))?;
                }
            }
            offset += segment.dumped;
        }
        output.set_len(size)
    }
}

fn segment(mapping: &Mapping) -> Segment<'_> {
    let file = match &mapping.backing {
        Backing::Sealed(file) if file.path.is_absolute() => Some((&*file.path, mapping.offset)),
        _ => None,
    };
    let dumped = match &mapping.backing {
        _ if mapping.traits.is_undumped || mapping.rights.is_empty() => 0,
        Backing::SharedFile { .. } => 0,
        Backing::Zeros | Backing::File(_) if mapping.pristine => 0,
        // A file's first page has its build id. The debugger reads the rest from the file.
        _ if mapping.pristine && file.is_some() => PAGE * u64::from(mapping.offset == 0),
        _ => mapping.len(),
    };
    let flags = [(Rights::READ, PF_R), (Rights::WRITE, PF_W), (Rights::EXEC, PF_X)];
    let flags = flags.iter().filter(|(right, _)| mapping.rights.contains(*right)).map(|it| it.1);
    Segment { range: mapping.range.clone(), flags: flags.sum(), dumped, file }
}

/// Makes a file that only this user can read. One from an earlier process with this id is replaced.
fn create(path: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    let _ = std::fs::remove_file(path);
    File::options().write(true).create_new(true).mode(0o600).open(path)
}
