//! The translations of the programs that a domain has run lately.
//!
//! Scripts run the same few programs again and again. A program that is laid out as it was the last
//! time finds its code translated and verified, and its files sealed.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::Result;
use crate::engine::{Machine, Translations};
use crate::loader::Slides;
use crate::memory::{Backing, GuestMemory, SealedFile};

const MAX_PROGRAMS: usize = 32;
const MAX_FILE_BYTES: u64 = 512 << 20;

/// The one that was used last comes last.
#[derive(Default)]
pub struct Programs(VecDeque<Known>);

pub struct Known {
    pub slides: Slides,
    pub translations: Translations,
    /// The sealed copies that are kept alive, the program's among them.
    files: Vec<Arc<SealedFile>>,
    program: Arc<SealedFile>,
}

impl Programs {
    pub fn recall(&self, program: &Arc<SealedFile>) -> Option<&Known> {
        self.0.iter().find(|known| Arc::ptr_eq(&known.program, program))
    }

    /// Keeps what the next run can use of a program that has just been linked in `machine`.
    pub fn remember(
        &mut self,
        program: Arc<SealedFile>,
        slides: Slides,
        machine: &mut Machine,
    ) -> Result<()> {
        let sealed =
            machine.memory.mappings().iter().filter_map(|mapping| match &mapping.backing {
                Backing::Sealed(file) => Some(file.clone()),
                _ => None,
            });
        let mut files = Vec::from_iter(sealed);
        files.dedup_by_key(|file| Arc::as_ptr(file));
        self.0.retain(|known| !Arc::ptr_eq(&known.program, &program));
        self.0.push_back(Known { slides, translations: machine.translations()?, files, program });
        let room = MAX_FILE_BYTES.min(machine.memory.limit() / 2);
        while self.0.len() > MAX_PROGRAMS || self.file_bytes() > room {
            self.0.pop_front();
        }
        Ok(())
    }

    fn file_bytes(&self) -> u64 {
        let mut files = Vec::from_iter(self.0.iter().flat_map(|known| &known.files));
        files.sort_unstable_by_key(|file| Arc::as_ptr(file));
        files.dedup_by_key(|file| Arc::as_ptr(file));
        files.iter().map(|file| file.bytes().len() as u64).sum()
    }
}
