//! What a pointer becomes on the other side.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cofferdam::{Engine, Ptr};
use pyo3::prelude::*;

use crate::block::{Block, Role};
use crate::cookies::POISON;
use crate::error::{Result, bad_pointer, unsupported};
use crate::layout::{Kind, PointerField, set_word, word_at};
use crate::session::Session;
use crate::sys::memory::Memory;
use crate::text::{self, Text};
use crate::transfer::InUse;
use crate::{handle, registry, sys};

/// The most bytes in one string, and in all that one call leaves in fields.
const MAX_TEXT: usize = 256 << 20;

const BARE_ADDRESS: &str = "it was given an address in the host whose object is unknown, so nothing \
    could be copied: pass the ctypes object, array or bytes itself, or a cofferdam.Region";
const STALE_FIELD: &str = "it was given a field that holds a pointer from before a rollback, or from \
    another CDLL: set that object up again";

/// The host's form of a pointer, and the object that must live for as long as that is held.
pub type Local = (u64, Option<Py<PyAny>>);

impl Session<'_, '_> {
    /// Translates an argument. The guest will surely use it, so a bad pointer is an error.
    #[inline]
    pub fn argument_to_guest(&mut self, word: u64, kind: Kind, if_in_use: InUse) -> Result<u64> {
        match self.known_to_guest(word, kind, if_in_use)? {
            Some(address) => Ok(address),
            None if handle::is(word) || text::original(word).is_some() => {
                Err(handle::unusable(text::original(word).unwrap_or(word)))
            }
            None if kind == Kind::Function => Err(unsupported(
                "a function in the host cannot be called from a domain: wrap a Python function with \
                 CFUNCTYPE, or pass a function of the same CDLL",
            )),
            None if kind != Kind::Void && sys::is_mapped(word) => Err(unsupported(format!(
                "the pointer {word:#x} leads to memory in the host whose object is unknown, so it \
                 cannot be copied: pass the ctypes object, array or bytes itself, or a \
                 cofferdam.Region"
            ))),
            None => Ok(self.cookie(word)),
        }
    }

    /// Translates a field. It may be left over from an earlier use, so a bad pointer is only
    /// poisoned.
    pub fn field_to_guest(&mut self, word: u64, kind: Kind) -> Result<u64> {
        Ok(match self.known_to_guest(word, kind, InUse::Leave)? {
            Some(address) => address,
            None if kind == Kind::Ambiguous => word,
            None if handle::is(word) || text::original(word).is_some() => {
                self.hint = Some(STALE_FIELD);
                POISON
            }
            None => self.cookie(word),
        })
    }

    pub fn fields_to_guest(&mut self, bytes: &mut [u8], fields: &[PointerField]) -> Result<()> {
        for &PointerField { offset, kind } in fields {
            set_word(bytes, offset, self.field_to_guest(word_at(bytes, offset), kind)?);
        }
        Ok(())
    }

    #[inline]
    fn known_to_guest(&mut self, word: u64, kind: Kind, if_in_use: InUse) -> Result<Option<u64>> {
        if handle::is_sentinel(word) {
            return Ok(Some(word));
        } else if let Some(handle) =
            handle::is(word).then_some(word).or_else(|| text::original(word))
        {
            return self.state().address_of(handle).map(|address| self.reach(address)).transpose();
        }
        let live = match kind {
            Kind::Object => registry::with_identity(self.py, word),
            _ => registry::containing(self.py, word),
        };
        let is_reached = |block: &Block| self.reached.iter().any(|live| live.block.id == block.id);
        let block = live.map(|live| live.block);
        let Some(block) = block.filter(|block| block.claims(word) || is_reached(block)) else {
            return Ok(None);
        };
        Ok(Some(self.place(&block, if_in_use)?.wrapping_add(word - block.start)))
    }

    fn cookie(&mut self, word: u64) -> u64 {
        let cookie = self.state().cookies.in_guest(word).unwrap_or_else(|| {
            let domain = self.domain();
            let is_in_guest = domain.read(Ptr::<u8>::at(word)).is_ok();
            let is_in_host =
                !(is_in_guest && domain.engine() == Engine::Keys) && sys::is_mapped(word);
            // The guest's own address, held as an integer, must not come back as the host's.
            if is_in_guest && !is_in_host {
                word
            } else {
                self.state().cookies.add(word, is_in_host)
            }
        });
        if cookie != word {
            self.hint = Some(BARE_ADDRESS);
        }
        cookie
    }

    /// The block that a guest's address lies in, and how far in.
    #[inline]
    fn block_at(&mut self, address: u64) -> Option<(Arc<Block>, usize)> {
        let state = self.state();
        let in_region = || {
            state.grants.iter().find_map(|grant| {
                let offset = usize::try_from(address.checked_sub(grant.address)?).ok()?;
                (offset <= grant.block.len).then_some((&grant.block, offset))
            })
        };
        state.copies.at(address).or_else(in_region).map(|(block, offset)| (block.clone(), offset))
    }

    /// The host's address for what lies at `address`, if that is in the copy of a living block.
    pub fn in_copy(&mut self, address: u64) -> Option<u64> {
        let py = self.py;
        let (block, offset) = self.state().copies.at(address)?;
        (!block.is_dead(py)).then(|| block.start + offset as u64)
    }

    /// If `address` is in the copy of a block, has that block kept in step for this call.
    #[inline]
    pub fn reach(&mut self, address: u64) -> Result<u64> {
        if let Some((block, _)) = self.block_at(address)
            && matches!(block.role, Role::Data | Role::Constant)
            && block.upgrade(self.py).is_some()
        {
            self.place(&block, InUse::Leave)?;
        }
        Ok(address)
    }

    #[inline]
    pub fn pointer_to_host(&mut self, address: u64, kind: Kind) -> Result<Local> {
        match kind {
            _ if address == 0 => return Ok((0, None)),
            Kind::Text(width) => return self.text_to_host(address, width),
            Kind::Ambiguous => {
                return Err(unsupported(
                    "the library wrote to a union in which a pointer overlaps something else, and \
                     only it knows which is meant: leave the union in the library's memory with \
                     cofferdam.new(lib, type), or declare just the member that you use",
                ));
            }
            Kind::Void | Kind::Data | Kind::Function if handle::is_sentinel(address) => {
                return Ok((address, None));
            }
            Kind::Void => {
                if let Some(cookie) = self.state().cookies.in_host(address) {
                    return Ok((cookie, None));
                }
            }
            _ => {}
        }
        let suits = |(block, _): &(Arc<Block>, usize)| match block.role {
            Role::Object => matches!(kind, Kind::Void | Kind::Object),
            _ => matches!(kind, Kind::Void | Kind::Data),
        };
        if let Some((block, offset)) = self.block_at(address).filter(suits)
            && let Some(live) = block.upgrade(self.py)
        {
            self.place(&block, InUse::Leave)?;
            if offset == block.len {
                block.end_is_known.store(true, Relaxed);
            }
            return Ok((block.start + offset as u64, Some(live.memory.owner().clone_ref(self.py))));
        } else if kind == Kind::Object {
            return Err(bad_pointer(
                "the library gave back a py_object that it was not given, or that has died since",
            ));
        }
        Ok((self.handle_of(address), None))
    }

    /// Copies a string to the host. A field that leads to no string reads as empty, since a library
    /// may leave anything in a field that it does not use. The pointer still goes back as it came.
    fn text_to_host(&mut self, address: u64, width: usize) -> Result<Local> {
        if let Some((block, offset)) = self.block_at(address)
            && matches!(block.role, Role::Constant)
            && offset < block.len
            && width == 1
            && let Some(owner) = block.owner(self.py)
        {
            return Ok((block.start + offset as u64, Some(owner.unbind())));
        }
        self.reach(address)?;
        let text = self.read_text(address, width).unwrap_or_default();
        self.text_copied += text.len();
        if self.text_copied > MAX_TEXT {
            return Err(unsupported(
                "the library left over 256 MiB of strings in fields: declare them as c_void_p",
            ));
        }
        let copy = Text::new(&text, self.handle_of(address));
        Ok((copy.address, Some(Py::new(self.py, copy)?.into_any())))
    }

    pub fn field_to_host(
        &mut self,
        address: u64,
        field: PointerField,
        holder: &Py<PyAny>,
    ) -> Result<u64> {
        let (word, target) = self.pointer_to_host(address, field.kind)?;
        if let Some(target) = target.filter(|target| !target.is(holder)) {
            let holder = holder.clone_ref(self.py);
            self.afterwards().keeps.push((holder, field.offset, target));
        }
        Ok(word)
    }

    /// Puts a guest's bytes, which have these pointer fields, `start` bytes into a ctypes object.
    pub fn fill(
        &mut self,
        object: &mut Memory,
        start: usize,
        fields: &[PointerField],
        bytes: &[u8],
    ) -> Result<()> {
        let mut local = smallvec::SmallVec::<[u8; 32]>::from_slice(bytes);
        for &field in fields {
            let in_object = PointerField { offset: start + field.offset, ..field };
            let word =
                self.field_to_host(word_at(bytes, field.offset), in_object, object.owner())?;
            set_word(&mut local, field.offset, word);
        }
        object.bytes_mut().iter_mut().skip(start).zip(local).for_each(|(byte, new)| *byte = new);
        Ok(())
    }

    /// The guest's string at `address`, without its NUL.
    pub fn read_text(&mut self, address: u64, width: usize) -> Result<Vec<u8>> {
        const SMALLEST_PAGE: u64 = 4096;
        let domain = self.domain();
        if width == 1 {
            return Ok(domain.read_c_string(Ptr::at(address))?.into_bytes());
        }
        let mut text = Vec::new();
        while text.len() < MAX_TEXT {
            let (at, done) = (address.wrapping_add(text.len() as u64), text.len() / width * width);
            text.extend(
                domain
                    .copy_out(Ptr::<u8>::at(at), (SMALLEST_PAGE - at % SMALLEST_PAGE) as usize)?,
            );
            if let Some(len) = text_length(&text[done..], width) {
                text.truncate(done + len);
                return Ok(text);
            }
        }
        Err(bad_pointer("the string has no NUL in its first 256 MiB"))
    }
}

/// The bytes before the first NUL.
pub fn text_length(bytes: &[u8], width: usize) -> Option<usize> {
    let is_nul = |character: &[u8]| character.iter().all(|&byte| byte == 0);
    bytes.chunks_exact(width).position(is_nul).map(|count| count * width)
}
