//! Anonymous shared memory. It is ordinary memory, which a rollback puts back, until a `fork`
//! gives it somebody to be shared with.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use cofferdam_os::descriptor::Descriptor;
use cofferdam_os::sealed::{check_file_size, memory_file};
use rustix::io::Errno;

use crate::engine::Memory;
use crate::memory::{Backing, Bounce, Denied, GuestMemory, Mapping, Rights, pieces};
use crate::monitor::files::Files;
use crate::monitor::record::Record;

/// Moves each such mapping into a file in memory.
pub fn share_anonymous_memory(
    memory: &mut Memory,
    files: &mut Files,
    record: &mut Record,
) -> Result<(), Denied> {
    let is_due = |it: &&Mapping| matches!(it.backing, Backing::Zeros) && it.looks_shared();
    for mapping in Vec::from_iter(memory.mappings().iter().filter(is_due).cloned()) {
        if mapping.rights.contains(Rights::EXEC) {
            return record.unsupported("running code from a shared mapping", Errno::NOMEM);
        }
        // The whole file counts, and the guest can make all of it writable at no further charge.
        let uncharged = mapping.len() - mapping.charge();
        if uncharged > 0 && uncharged + files.measure() > memory.room() {
            return Err(Denied::MemoryLimit);
        }
        let file = copy_to_file(memory, &mapping);
        let file = file.map_err(|cause| Errno::from_io_error(&cause).unwrap_or(Errno::IO))?;
        let file = Descriptor::shared(OwnedFd::from(file));
        files.count_memory_file(&file, mapping.len());
        let backing = Backing::SharedFile { file, may_write: true };
        memory.map(Mapping { backing, offset: 0, ..mapping })?;
    }
    Ok(())
}

fn copy_to_file(memory: &mut Memory, mapping: &Mapping) -> io::Result<File> {
    check_file_size(mapping.len())?;
    let file = memory_file("shared")?;
    file.set_len(mapping.len())?;
    for piece in memory.written_pages(mapping)?.iter().flat_map(pieces) {
        let mut bytes = Bounce::new((piece.end - piece.start) as usize);
        memory.read_pages(piece.start, &mut bytes)?;
        file.write_all_at(&bytes, piece.start - mapping.range.start)?;
    }
    Ok(file)
}
