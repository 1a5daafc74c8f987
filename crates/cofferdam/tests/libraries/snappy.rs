//! Snappy, which is C++.

use testkit::input;
use testkit::library::{Library, Result};

use crate::Twins;

const SNAPPY: &str = "libsnappy.so.1";

/// Returns nothing if Snappy objects.
fn code(snappy: &mut Library, how: &'static str, data: &[u8]) -> Result<Option<Vec<u8>>> {
    const ROOM: usize = 1 << 20;
    let (from, to) = (snappy.put(data)?, snappy.alloc(ROOM)?);
    let length = snappy.put(&ROOM.to_le_bytes())?;
    match snappy.status(how, &[from, data.len() as u64, to, length])? {
        0 => snappy.read(to, snappy.read_word(length)?).map(Some),
        _ => Ok(None),
    }
}

#[test]
fn compresses_and_restores() -> Result<()> {
    let mut snappy = Twins::open(SNAPPY)?;
    let corpus = ["html_x_4", "urls.10K", "fireworks.jpeg", "kppkn.gtb"];
    let generated = [Vec::new(), vec![1], b"abc".repeat(50_000), input::mixed()];
    for data in corpus.into_iter().filter_map(input::corpus_file).chain(generated) {
        let packed = snappy.agree(data.len(), |s| code(s, "snappy_compress", &data))?.unwrap();
        let restored = snappy.agree(data.len(), |s| code(s, "snappy_uncompress", &packed))?;
        assert!(restored == Some(data));
    }
    Ok(())
}

#[test]
fn treats_damaged_data_alike() -> Result<()> {
    let mut snappy = Twins::open(SNAPPY)?;
    let packed = code(&mut snappy.native, "snappy_compress", &input::xml().as_bytes()[..9000])?;
    let mut rejected = 0;
    for (case, copy) in input::damaged(&packed.unwrap(), 24).iter().enumerate() {
        rejected +=
            usize::from(snappy.agree(case, |s| code(s, "snappy_uncompress", copy))?.is_none());
    }
    assert!(rejected >= 6, "{rejected}");
    Ok(())
}
