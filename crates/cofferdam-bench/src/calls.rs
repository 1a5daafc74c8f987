//! What it costs to get into a domain, out of it, and back to its checkpoint.

use std::hint::black_box;
use std::time::{Duration, Instant};

use cofferdam::{Domain, Engine, ErrorKind, Image, Policy};
use testkit::library::Result;

use crate::guests::{self, Unary};
use crate::measure::{Pair, number, repeat, rounds};
use crate::start::Disk;
use crate::{Row, Target, cold, keys};

pub const ROWS: &[Row] = &[
    Row { name: "empty-call", baseline: "direct call", prepare: |on| empty_call(on, &on.policy) },
    Row {
        name: "empty-call-deadline",
        baseline: "direct call",
        prepare: |on| empty_call(on, &on.policy.clone().timeout(Duration::from_secs(10))),
    },
    Row {
        name: "crash-to-usable",
        baseline: "SIGSEGV round trip",
        prepare: |on| crash_to_usable(&on.policy),
    },
    Row { name: "reset-8-pages", baseline: "call and memcpy", prepare: |on| reset(&on.policy, 0) },
    Row {
        name: "reset-8-pages-of-1gib",
        baseline: "call and memcpy",
        prepare: |on| reset(&on.policy, 1 << 30),
    },
    Row {
        name: "take-key-over",
        baseline: "bare pkey_mprotect",
        prepare: |on| keys::take_over(on, 0),
    },
    Row {
        name: "take-key-over-4mib",
        baseline: "bare pkey_mprotect",
        prepare: |on| keys::take_over(on, 4 << 20),
    },
    Row { name: "cold-open", baseline: "native process", prepare: |on| cold::open(on, Disk::Off) },
];

fn empty_call(target: &Target, policy: &Policy) -> Result<Pair> {
    let image = Image::open_with(guests::tiny(), policy)?;
    let (identity, native) = (image.function::<Unary>("identity")?, guests::native("identity")?);
    let call = move |domain: &mut Domain| Ok(domain.call(&identity, (black_box(7),))?);
    let ours = repeat(image.spawn()?, call, number);
    if target.is(Engine::Keys) {
        return Ok(
            Pair::new(ours, keys::call_between_writes(native)).against("bare register writes")
        );
    }
    Ok(Pair::new(ours, repeat((), move |()| Ok(native(black_box(7))), number)))
}

/// A call that faults, and the next one, which works.
fn crash_to_usable(policy: &Policy) -> Result<Pair> {
    const UNMAPPED: u64 = 8;
    let image = Image::open_with(guests::tiny(), policy)?;
    let read_word = image.function::<Unary>("read_word")?;
    let identity = image.function::<Unary>("identity")?;
    let crash_and_call = move |domain: &mut Domain| match domain.call(&read_word, (UNMAPPED,)) {
        Err(crash) if crash.kind() == ErrorKind::BadRead => Ok(domain.call(&identity, (7,))?),
        other => Err(format!("a wild read gave {other:?}").into()),
    };

    let (read_word, identity) = (guests::native("read_word")?, guests::native("identity")?);
    let skip_faults = guests::native("skip_faults")?;
    let round_trips = move |(): &mut (), count| {
        guests::skipping_faults(skip_faults, || {
            let start = Instant::now();
            let last = (0..count).fold(0, |_, _| read_word(UNMAPPED) + identity(7));
            Ok((start.elapsed(), last))
        })
    };
    Ok(Pair::new(repeat(image.spawn()?, crash_and_call, number), rounds((), round_trips, number)))
}

/// A call that dirties eight pages, and its rollback to a checkpoint with `held` more bytes.
fn reset(policy: &Policy, held: u64) -> Result<Pair> {
    let image = Image::open_with(guests::tiny(), policy)?;
    let mut domain = image.spawn()?;
    if held > 0 {
        if domain.call(&image.function::<Unary>("hold")?, (held,))? == 0 {
            return Err(format!("the guest cannot allocate {held} bytes").into());
        }
        domain.checkpoint()?;
    }
    let dirty = image.function::<Unary>("dirty_pages")?;
    let dirty_and_reset = move |domain: &mut Domain| {
        let sum = domain.call(&dirty, (7,))?;
        domain.rollback()?;
        Ok(sum)
    };
    let (dirty, restore) = (guests::native("dirty_pages")?, guests::native("restore_pages")?);
    Ok(Pair::new(
        repeat(domain, dirty_and_reset, number),
        repeat((), move |()| Ok(restore(dirty(7))), number),
    ))
}
