//! Where the translator and the verifier disagree, only the one instruction is lost.

use cofferdam::{Engine, ErrorKind, Image, Policy};

#[test]
fn an_instruction_that_the_verifier_does_not_know_is_a_trap_by_name() {
    let library = testkit::guest_library("unverifiable.c", &[]);
    let image = Image::open_with(library, &Policy::new().engine(Engine::Translate)).unwrap();
    let avoid = image.function::<fn(i32) -> i32>("avoid").unwrap();
    let mut domain = image.spawn().unwrap();

    for (way, name) in [(1, "addss (f2 f3 0f 58 c0)"), (2, "subss (f2 f3 0f 5c c0)")] {
        assert_eq!(domain.call(&avoid, (3,)).unwrap(), 43);
        let error = domain.call(&avoid, (way,)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::IllegalInstruction);
        assert!(error.to_string().contains(name), "{error}");
    }
}
