//! Threads that replace text in random strings of mapped files, with each file in a vault.

use std::sync::{Arc, Mutex};

use cofferdam::{Access, Technique};
use testkit::library::Result;

use super::{FILE_BYTES, FILES, at_random_with, builder, mapped, technique};
use crate::measure::{Pair, Subject};
use crate::{Elsewhere, Target};

const STRING_BYTES: usize = 512;

type Edit<'a> = &'a mut dyn FnMut(&mut [u8]);

/// Each is replaced by the other, so that there is always something to find.
const WORDS: [&[u8; 4]; 2] = [b"lock", b"weir"];

pub fn string_replace(target: &Target) -> Result<Pair> {
    let builder = builder(target)?.allow_swap();
    if technique(target)? == Technique::Cipher {
        return Err(Elsewhere.into());
    }
    let (text, rights) = (text(), libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: each mapping is new, and is never unmapped.
    let adopt = |_| Ok(unsafe { builder.adopt(mapped(&text, rights)?, Access::ReadWrite) }?);
    let ours = replacing((0..FILES).map(adopt).collect::<Result<_>>()?, |vault, edit| {
        vault.write(edit).expect("a vault opens, since no thread holds two");
    });
    // SAFETY: as above.
    let map = |_| Ok(unsafe { mapped(&text, rights)?.as_mut() });
    let plain = replacing((0..FILES).map(map).collect::<Result<_>>()?, |file, edit| edit(file));
    Ok(Pair::new(ours, plain))
}

/// Random letters, with a word to replace in each string.
fn text() -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut text = Vec::from_iter((0..FILE_BYTES).map(|_| random.u8(b'A'..=b'Z')));
    for string in text.chunks_mut(STRING_BYTES) {
        string[random.usize(..=STRING_BYTES - 4)..][..4].copy_from_slice(WORDS[0]);
    }
    text
}

/// Replaces each `old` in the string around `offset`, and says how many there were.
fn replace(file: &mut [u8], offset: usize, old: &[u8; 4], new: &[u8; 4]) -> u8 {
    let (string, mut count) = (&mut file[offset - offset % STRING_BYTES..][..STRING_BYTES], 0);
    for at in 0..=STRING_BYTES - old.len() {
        if string[at..].starts_with(old) {
            string[at..][..new.len()].copy_from_slice(new);
            count += 1;
        }
    }
    count
}

/// `open` lends a file's bytes. On both sides, a lock keeps a file to one thread at a time.
fn replacing<F: Send + 'static>(files: Vec<F>, open: fn(&mut F, Edit)) -> Box<dyn Subject> {
    let files: Arc<[_]> = files.into_iter().map(Mutex::new).collect();
    let with = move |file: usize, edit: Edit| {
        open(&mut files[file].lock().expect("no thread panics"), edit);
    };
    let for_output = with.clone();
    let step = move |_, file, offset| {
        let (old, mut count) = (offset % 2, 0);
        with(file, &mut |bytes| count = replace(bytes, offset, WORDS[old], WORDS[1 - old]));
        count
    };
    // The two sides have made different changes, which this evens out in each file's first string.
    at_random_with(step, move |(), _| {
        let mut strings = Vec::new();
        for file in 0..FILES {
            for_output(file, &mut |bytes| {
                replace(bytes, 0, WORDS[0], WORDS[1]);
                strings.extend_from_slice(&bytes[..STRING_BYTES]);
            });
        }
        Ok(strings)
    })
}
