//! Very many domains. Only the translate engine parks them.

use cofferdam::{Access, Domain, Engine, ErrorKind, Image, Policy, Ptr, Region};
use testkit::child;

/// Several times the number that can have slots at once, at the kernel's default limit.
pub const MANY: i64 = 1500;

pub fn image() -> Image {
    let library = testkit::guest_library("parked.c", &["-lm"]);
    Image::open_with(library, &Policy::new().engine(Engine::Translate)).unwrap()
}

pub fn crowd(
    image: &Image,
    count: i64,
    mut prepare: impl FnMut(&mut Domain, i64),
) -> Vec<(i64, Domain)> {
    let spawn = |number| {
        let mut domain = image.spawn().unwrap();
        prepare(&mut domain, number);
        (number, domain)
    };
    (1..=count).map(spawn).collect()
}

#[test]
fn twenty_thousand_domains_each_keep_their_own_state() {
    let image = image();
    let remember = image.function::<fn(i64)>("remember").unwrap();
    let recall = image.function::<fn() -> i64>("recall").unwrap();
    let mut domains = crowd(&image, 20_000, |domain, number| {
        assert_eq!(domain.call(&recall, ()).unwrap(), 0, "a slot kept its last user's data");
        domain.call(&remember, (number,)).unwrap();
    });
    assert_eq!(image.counters().domains, 20_000);
    std::thread::scope(|scope| {
        for part in domains.chunks_mut(5000) {
            scope.spawn(|| {
                for (number, domain) in part {
                    assert_eq!(domain.call(&recall, ()).unwrap(), *number);
                }
            });
        }
    });
}

#[test]
fn a_parked_domain_keeps_its_mappings_code_and_modes() {
    let image = image();
    let remember = image.function::<fn(i64)>("remember_everywhere").unwrap();
    let recall = image.function::<fn() -> i64>("recall_everywhere").unwrap();
    let mut domains =
        crowd(&image, MANY, |domain, number| domain.call(&remember, (number,)).unwrap());
    for _ in 0..2 {
        for (number, domain) in &mut domains {
            assert_eq!(domain.call(&recall, ()).unwrap(), *number);
        }
    }
}

#[test]
fn a_parked_domain_can_be_read_written_crashed_and_checkpointed() {
    let image = image();
    let load = image.function::<fn(Ptr<i64>) -> i64>("load").unwrap();
    let region = Region::new(8).unwrap();
    region.bytes_mut().unwrap()[0] = 7;
    let mut cells = Vec::new();
    let mut domains = crowd(&image, MANY, |domain, number| {
        cells.push(domain.alloc_value(&number).unwrap());
        if number % 3 == 0 {
            domain.grant(&region, Access::Read).unwrap();
        }
        if number % 10 == 0 {
            domain.checkpoint().unwrap();
        }
    });
    for ((number, domain), &cell) in domains.iter_mut().zip(&cells) {
        assert_eq!(domain.read(cell).unwrap(), *number);
        domain.write(cell, &-*number).unwrap();
    }
    for ((number, domain), &cell) in domains.iter_mut().zip(&cells) {
        assert_eq!(domain.call(&load, (cell,)).unwrap(), -*number);
        let shared = domain.call(&load, (region.ptr().cast(),)).map_err(|error| error.kind());
        assert_eq!(shared, if *number % 3 == 0 { Ok(7) } else { Err(ErrorKind::BadRead) });
    }
    for ((number, domain), &cell) in domains.iter_mut().zip(&cells) {
        let expected = match (*number % 3, *number % 10) {
            (0, _) => Ok(-*number),
            (_, 0) => Ok(*number),
            _ => Err(ErrorKind::BadPointer),
        };
        assert_eq!(domain.read(cell).map_err(|error| error.kind()), expected);
    }
}

#[test]
fn under_auto_a_parked_domain_that_can_get_no_slot_moves_to_a_process() {
    child::passes(|| {
        let auto = Image::open(testkit::guest_library("parked.c", &["-lm"])).unwrap();
        let load = auto.function::<fn(Ptr<i64>) -> i64>("load").unwrap();
        let other = image();
        let use_slot = |domain: &mut Domain, number| _ = domain.alloc_value(&number).unwrap();
        // The first crowd takes the slots that are kept, and the second parks the two domains.
        let _first = crowd(&other, MANY, use_slot);
        let [(mut called, a), (mut written, b)] = [1i64, 2].map(|value| {
            let mut domain = auto.spawn().unwrap();
            let cell = domain.alloc_value(&value).unwrap();
            (domain, cell)
        });
        let _second = crowd(&other, MANY, use_slot);

        // Each try to wake one frees 4 GiB, so leave too little for a slot every time.
        let leave_no_room = || {
            let size = testkit::observe::Process::this().status("VmSize").unwrap();
            let kib: u64 = size.trim_end_matches(" kB").parse().unwrap();
            child::set_limit(libc::RLIMIT_AS, (kib << 10) + (1 << 30));
        };
        leave_no_room();
        assert_eq!((called.read(a).unwrap(), called.engine()), (1, Engine::Translate));
        leave_no_room();
        assert_eq!((called.call(&load, (a,)).unwrap(), called.engine()), (1, Engine::Process));
        leave_no_room();
        written.write(b, &3).unwrap();
        assert_eq!((written.engine(), written.call(&load, (b,)).unwrap()), (Engine::Process, 3));
    });
}
