//! Vaults, with each technique as the engine, and private domains.

mod bare;
mod strings;

use std::hint::black_box;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::ptr::NonNull;
use std::time::Instant;

use cofferdam::{Access, Engine, Region, Seal, ShadowStack, Technique, Vault, VaultBuilder};
use testkit::library::{Library, Place, Result};

use crate::external::{built_by, in_repository, subject};
use crate::measure::{Pair, Subject, number, repeat, rounds};
use crate::{Elsewhere, Row, Target, keys};

pub const TARGETS: &[&str] = &["keys", "pages", "cipher", "process"];

pub const ROWS: &[Row] = &[
    Row { name: "open-close", baseline: "", prepare: |on| open_close(on, 32) },
    Row { name: "open-close-4kib", baseline: "", prepare: |on| open_close(on, 4 << 10) },
    Row { name: "open-close-64kib", baseline: "", prepare: |on| open_close(on, 64 << 10) },
    Row { name: "open-close-1mib", baseline: "", prepare: |on| open_close(on, 1 << 20) },
    Row { name: "sealed-pointer", baseline: "opening its key", prepare: sealed_pointer },
    Row { name: "shadow-stack", baseline: "an unprotected one", prepare: shadow_stack },
    Row { name: "seldom-changed-table", baseline: "an unprotected one", prepare: table },
    Row { name: "10-vaults", baseline: "one vault", prepare: |on| in_turn(on, 10) },
    Row { name: "1000-vaults", baseline: "one vault", prepare: |on| in_turn(on, 1000) },
    Row { name: "1000-vaults-taking-keys", baseline: "bare pkey_mprotect", prepare: taking_keys },
    Row { name: "100000-vaults", baseline: "one vault", prepare: |on| in_turn(on, 100_000) },
    Row { name: "64-mapped-files", baseline: "bare mprotect", prepare: mapped_files },
    Row { name: "libsodium", baseline: "its own", prepare: |on| sodium(on, "open-close") },
    Row { name: "libsodium-threaded", baseline: "its own", prepare: |on| sodium(on, "threaded") },
    Row { name: "libsodium-allocate", baseline: "its own", prepare: |on| sodium(on, "allocate") },
    Row { name: "string-replace", baseline: "unprotected", prepare: strings::string_replace },
    Row { name: "private-aes-gcm-32kib", baseline: "native", prepare: private_aes_gcm },
];

fn technique(target: &Target) -> Result<Technique> {
    Ok(target.engine.parse().map_err(|_| Elsewhere)?)
}

fn builder(target: &Target) -> Result<VaultBuilder> {
    Ok(Vault::builder("measured").technique(technique(target)?))
}

fn filled(target: &Target, length: usize) -> Result<Vault> {
    let mut vault = builder(target)?.bytes(length)?;
    vault.write(|bytes| bytes.fill(bare::BYTE))?;
    Ok(vault)
}

fn first_byte(vault: &Vault) -> Result<u64> {
    Ok(vault.read(|bytes| black_box(bytes[0]))?.into())
}

fn open_close(target: &Target, length: usize) -> Result<Pair> {
    let ours = repeat(filled(target, length)?, |vault| first_byte(vault), number);
    Ok(match technique(target)? {
        Technique::Keys => Pair::new(ours, bare::opening_a_key()?).against("bare register writes"),
        Technique::Pages => Pair::new(ours, bare::libsodium(length)?).against("sodium_mprotect"),
        _ => Pair::new(ours, bare::opening_a_key()?).against("opening its key"),
    })
}

fn sealed_pointer(target: &Target) -> Result<Pair> {
    // The cipher's key is protected by the best technique that the machine has.
    if technique(target)? != if keys::are_present() { Technique::Keys } else { Technique::Pages } {
        return Err(Elsewhere.into());
    }
    let seal = Seal::new(Box::new(bare::BYTE))?;
    let pointer = seal.pointer(1);
    let open = move |_: &mut _| {
        // SAFETY: the seal, which owns the byte, is the subject's state.
        Ok(unsafe { black_box(&pointer).open(1)?.read() }.into())
    };
    Ok(Pair::new(repeat(seal, open, number), bare::opening_a_key()?))
}

/// The two hooks of one call.
fn shadow_stack(target: &Target) -> Result<Pair> {
    let ours =
        |shadow: &mut ShadowStack| Ok(shadow.enter(1, 2, 3).and(shadow.leave(1, 2)).and(Ok(2))?);
    let plain = |shadow: &mut Vec<[u64; 3]>| {
        black_box(&mut *shadow).push([1, 2, 3]);
        Ok(black_box(shadow).pop().map_or(0, |entry| entry[1]))
    };
    let shadow = ShadowStack::new(technique(target)?)?;
    Ok(Pair::new(repeat(shadow, ours, number), repeat(Vec::new(), plain, number)))
}

/// A table of function pointers that is changed once, and then read 1,000 times.
fn table(target: &Target) -> Result<Pair> {
    const READS: usize = 1000;
    let is_checked_on_opening = technique(target)? == Technique::Cipher;
    let ours = move |table: &mut Vault<[u64; 16]>| {
        table.write(|entries| entries[3] = 7)?;
        (0..READS).try_fold(0, |sum, index| {
            Ok(sum
                + match is_checked_on_opening {
                    true => table.read(|entries| entries[index % 16])?,
                    // SAFETY: such a vault can always be read, and no scope is writing it.
                    false => unsafe { (*black_box(table.as_ptr()))[index % 16] },
                })
        })
    };
    let plain = |table: &mut [u64; 16]| {
        table[3] = 7;
        Ok((0..READS).map(|index| black_box(&*table)[index % 16]).sum())
    };
    let table = builder(target)?.integrity_only().value([0; 16])?;
    Ok(Pair::new(repeat(table, ours, number), repeat([0; 16], plain, number)))
}

fn opening_in_turn(target: &Target, count: usize) -> Result<Box<dyn Subject>> {
    let vaults = (0..count).map(|_| filled(target, 32)).collect::<Result<Vec<_>>>()?;
    let next = move |(vaults, turn): &mut (Vec<Vault>, usize)| {
        *turn = (*turn + 1) % count;
        first_byte(&vaults[*turn])
    };
    Ok(repeat((vaults, 0), next, number))
}

fn in_turn(target: &Target, count: usize) -> Result<Pair> {
    let (ours, one) = (opening_in_turn(target, count)?, filled(target, 32)?);
    one.set_pinned(true)?;
    Ok(Pair::new(ours, repeat(one, |one| first_byte(one), number)))
}

/// There are far more vaults than keys, so each scope takes one over.
fn taking_keys(target: &Target) -> Result<Pair> {
    if technique(target)? != Technique::Keys {
        return Err(Elsewhere.into());
    }
    let baseline = bare::moving_a_key(1000)?;
    Ok(Pair::new(opening_in_turn(target, 1000)?, baseline))
}

const FILES: usize = 64;
const FILE_BYTES: usize = 2 << 20;
const THREADS: usize = 2;

/// Two threads each open a file at random, and read a byte of it.
fn mapped_files(target: &Target) -> Result<Pair> {
    let builder = builder(target)?.allow_swap();
    if technique(target)? == Technique::Cipher {
        return Err(Elsewhere.into());
    }
    // SAFETY: each mapping is new, and is never unmapped.
    let adopt = |_| Ok(unsafe { builder.adopt(mapped_file()?, Access::Read) }?);
    let vaults = (0..FILES).map(adopt).collect::<Result<Vec<_>>>()?;
    let ours = at_random(move |_, file, at| vaults[file].read(|bytes| bytes[at]).unwrap_or(0));

    // The baseline does not count who has a file open, so each thread keeps to its own files.
    let address = |_| Ok(mapped_file()?.cast::<u8>().as_ptr().expose_provenance());
    let starts = (0..FILES).map(address).collect::<Result<Vec<_>>>()?;
    let plain = at_random(move |thread, file, at| {
        let start = starts[file - file % THREADS + thread];
        // SAFETY: no other thread uses the mapping.
        unsafe {
            bare::between_mprotects(std::ptr::with_exposed_provenance_mut(start), FILE_BYTES, at)
        }
    });
    Ok(Pair::new(ours, plain))
}

fn mapped_file() -> Result<NonNull<[u8]>> {
    mapped(&vec![bare::BYTE; FILE_BYTES], libc::PROT_READ)
}

fn mapped(contents: &[u8], rights: i32) -> Result<NonNull<[u8]>> {
    let mut file = tempfile::tempfile()?;
    file.write_all(contents)?;
    let flags = libc::MAP_SHARED | libc::MAP_POPULATE;
    // SAFETY: the kernel picks unused addresses.
    match unsafe {
        libc::mmap(std::ptr::null_mut(), FILE_BYTES, rights, flags, file.as_raw_fd(), 0)
    } {
        libc::MAP_FAILED => Err(std::io::Error::last_os_error().into()),
        start => {
            Ok(NonNull::slice_from_raw_parts(NonNull::new(start.cast()).ok_or("null")?, FILE_BYTES))
        }
    }
}

/// `read` takes the thread's number, a file and an offset.
fn at_random(read: impl Fn(usize, usize, usize) -> u8 + Sync + 'static) -> Box<dyn Subject> {
    at_random_with(read, number)
}

fn at_random_with(
    read: impl Fn(usize, usize, usize) -> u8 + Sync + 'static,
    output: impl Fn(&mut (), u64) -> Result<Vec<u8>> + 'static,
) -> Box<dyn Subject> {
    let round = move |(): &mut (), count: u64| {
        let work = |thread| {
            let pick = || read(thread, fastrand::usize(..FILES), fastrand::usize(..FILE_BYTES));
            (0..count.div_ceil(THREADS as u64)).fold(0, |_, _| pick())
        };
        let start = Instant::now();
        let last = std::thread::scope(|scope| {
            (1..THREADS).for_each(|thread| _ = scope.spawn(move || work(thread)));
            work(0)
        });
        Ok((start.elapsed(), last.into()))
    };
    rounds((), round, output)
}

/// A C program's guarded memory, with and without `cofferdam-sodium`.
fn sodium(target: &Target, operation: &str) -> Result<Pair> {
    if technique(target)? == Technique::Cipher {
        return Err(Elsewhere.into());
    }
    let script = in_repository("integrations/libsodium/run");
    let built = built_by(Command::new(script).arg("--build").env("PROFILE", "release"))?;
    let mut ours = Command::new(built.join("cofferdam-sodium"));
    ours.arg(built.join("subject")).arg(operation).env("COFFERDAM_TECHNIQUE", target.engine);
    let theirs = subject(Command::new(built.join("subject")).arg(operation))?;
    Ok(Pair::new(subject(&mut ours)?, theirs))
}

/// Encrypts 32 KiB in a Region, with a key that is in a private domain.
fn private_aes_gcm(target: &Target) -> Result<Pair> {
    const BYTES: u64 = 32 << 10;
    const NAME: &str = "libcrypto.so.3";
    target.only(&[Engine::Keys, Engine::Process])?;
    let region = Region::new(2 * BYTES as usize + 64)?;
    let mut private = Library::open(NAME, Place::Domain(&target.policy.clone().private()))?;
    private.domain().grant(&region, Access::ReadWrite)?;
    let mut native = Library::open(NAME, Place::Native)?;
    let room = native.alloc(region.len())?;

    let encrypting = |mut crypto: Library, from: u64| -> Result<_> {
        let (to, length) = (from + BYTES, from + 2 * BYTES);
        let context = crypto.create("EVP_CIPHER_CTX_new", &[])?;
        let cipher = crypto.create("EVP_aes_256_gcm", &[])?;
        let restart = move |crypto: &mut Library| {
            crypto.expect(1, "EVP_EncryptInit_ex", &[context, cipher, 0, from, from])
        };
        let update = move |crypto: &mut Library| {
            crypto.expect(1, "EVP_EncryptUpdate", &[context, to, length, from, BYTES])
        };
        restart(&mut crypto)?;
        Ok(repeat(crypto, update, move |crypto, ()| {
            restart(crypto).and_then(|()| update(crypto))?;
            crypto.read(to, BYTES)
        }))
    };
    Ok(Pair::new(encrypting(private, region.ptr().address())?, encrypting(native, room)?))
}
