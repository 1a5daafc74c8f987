//! Each domain has a load of its own, at real addresses.

use std::io::Read;

use cofferdam::{ErrorKind, Image, Program, Ptr};
use testkit::{compile, guest_library};

use crate::support::*;

#[test]
fn the_images_handles_serve_every_domain() {
    with_keys(|| {
        let image = image();
        let peek = image.function::<fn(Ptr<u64>) -> u64>("peek").unwrap();
        let global = image.variable::<u64>("global").unwrap();
        let mut guests = [(); 3].map(|()| Guest::of(&image));
        for (number, guest) in (0..).zip(&mut guests) {
            guest.write(global, &number).unwrap();
            assert_eq!(guest.call(&peek, (global,)).unwrap(), number);
            let stored = guest.alloc_value(&global).unwrap();
            assert_eq!(guest.read(stored).unwrap().address(), guest.global);
        }
        assert!(guests[0].global != guests[1].global && guests[1].global != guests[2].global);
    });
}

#[test]
fn a_new_load_needs_none_of_the_images_files() {
    let dependency = guest_library("domains/tiny.c", &["-DANSWER=3", "-Wl,-soname,tiny.so"]);
    let flags = ["-Wl,--no-as-needed,-lm,-rpath,$ORIGIN", dependency.to_str().unwrap()];
    let library = guest_library("keyed.c", &flags);
    with_keys(|| {
        let directory = tempfile::tempdir().unwrap();
        let [path, replaced] = [&library, &dependency].map(|file| {
            let copy = directory.path().join(file.file_name().unwrap());
            std::fs::copy(file, &copy).and(Ok(copy)).unwrap()
        });
        let image = Image::open_with(path, &policy()).unwrap();
        let _first = Guest::of(&image);
        std::fs::write(replaced, "an upgrade that is half done").unwrap();
        let second = Guest::of(&image);
        drop(directory);
        for mut guest in [second, Guest::of(&image)] {
            assert_eq!(guest.run::<fn() -> i32>("answer", ()), 3);
        }
    });
}

#[test]
fn a_program_that_cannot_move_runs_only_while_its_addresses_are_free() {
    let program = compile("fixed.c", &["-no-pie"]);
    with_keys(|| {
        let run = |policy| Program::new(&program).run(&policy).map(|outcome| outcome.status);
        let ((input, feeder), (mut started, output)) =
            (std::io::pipe().unwrap(), std::io::pipe().unwrap());
        std::thread::scope(|scope| {
            let first = scope.spawn(|| run(policy().descriptor(0, input).descriptor(1, output)));
            started.read_exact(&mut [0]).unwrap();
            let second = run(policy());
            drop(feeder);
            let refusal = second.unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::Unsupported);
            assert!(refusal.to_string().contains("link it as PIE"), "{refusal}");
            assert_eq!(first.join().unwrap().unwrap(), 7);
        });
        assert_eq!(run(policy()).unwrap(), 7);
    });
}
