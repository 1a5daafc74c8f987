use std::os::fd::AsFd;
use std::sync::Arc;

use crate::arch::reg;
use crate::elf::{Executable, View, check_library, function_extent};
use crate::memory::SealedFile;
use crate::report::{Crash, Module};
use crate::{Error, ErrorKind};

/// Checks a file, reads all that loading reads of it, and reports a crash in it.
pub fn elf(input: &[u8]) {
    let length = input.len() as u64;
    let file = SealedFile::holding(input, "input").unwrap();
    assert!(check_library(file.as_fd()).err().is_none_or(|why| why.starts_with("it")));
    for segment in Executable::parse(input).into_iter().flat_map(|program| program.segments) {
        assert!(segment.file_size <= segment.memory_size);
        assert!(segment.file_size == 0 || segment.offset + segment.file_size <= length);
    }
    let Some(view) = View::new(input) else { return };
    let _ = (view.export("f"), view.imports().count(), view.slots_of("puts"));
    let _ = (view.sanitizer(), view.has_build_id());
    assert!(view.without_debug_information().iter().all(|part| part.end <= input.len()));

    // The entry point, which nothing else here depends on, says where the crash is.
    let offset = u64::from(u16::from_le_bytes([input[24], input[25]]));
    if let Some(extent) = function_extent(input, offset) {
        assert!(extent.contains(&offset) && extent.end <= length);
    }
    let module = Module {
        range: 0..length,
        file_offset: 0,
        path: file.path.clone(),
        changed: (0, 0),
        bytes: file,
    };
    let crash = Crash {
        kind: ErrorKind::BadRead,
        address: None,
        signal: None,
        exit_status: None,
        detail: None,
        registers: [0x1000; reg::COUNT],
        ip: offset,
        stack: input[input.len().saturating_sub(256)..].to_vec(),
        modules: Arc::new([module]),
        stderr: input[..16].to_vec(),
        refusals: Vec::new(),
        missing_grants: 0,
        children: Vec::new(),
    };
    let report = format!("{:#}", Error::from(crash));
    assert!(!report.contains(|c: char| c.is_control() && !matches!(c, '\n' | '\t')));
}
