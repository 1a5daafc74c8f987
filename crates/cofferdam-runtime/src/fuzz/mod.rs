//! The targets of `fuzz/` that reach inside this crate. Each panics if a promise is broken.

mod elf;
mod translation;

pub use self::elf::elf;
pub use self::translation::translation;

/// Each target gets what it has found, which is in `fuzz/findings`, and some noise.
#[test]
fn findings_stay_fixed() {
    let findings = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fuzz/findings");
    type Target = fn(&[u8]);
    let targets: [(_, Target); 2] = [("elf", elf), ("translation", translation)];
    let mut random = fastrand::Rng::with_seed(1);
    for (name, target) in targets {
        for finding in std::fs::read_dir(findings.join(name)).into_iter().flatten() {
            target(&std::fs::read(finding.unwrap().path()).unwrap());
        }
        (0..200).for_each(|length| target(&Vec::from_iter((0..length).map(|_| random.u8(..)))));
    }
}
