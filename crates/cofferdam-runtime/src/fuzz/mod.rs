//! The targets of `fuzz/` that reach inside this crate. Each panics if a promise is broken.

mod elf;
mod translation;

pub use self::elf::elf;
pub use self::translation::translation;

#[test]
fn the_targets_survive_noise() {
    let mut random = fastrand::Rng::with_seed(1);
    for target in [elf, translation] {
        (0..200).for_each(|length| target(&Vec::from_iter((0..length).map(|_| random.u8(..)))));
    }
}
