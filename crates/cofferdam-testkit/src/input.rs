//! Input for real libraries: public test data if it is there, or else a seeded likeness of it.

use std::fmt::Write as _;
use std::io::Write as _;
use std::path::{Path, PathBuf};
use std::sync::Once;

/// A folder of `$COFFERDAM_DATA`, or of `../shared/data` beside the checkout.
pub fn shared(folder: &str) -> Option<PathBuf> {
    static WARNING: Once = Once::new();
    let beside = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data");
    let path = std::env::var_os("COFFERDAM_DATA").map_or_else(beside, PathBuf::from).join(folder);
    if path.is_dir() {
        return Some(path);
    }
    // The test harness would swallow `eprintln!`.
    WARNING.call_once(|| {
        let note = "is absent, so only generated input is used (set COFFERDAM_DATA to find it)";
        let _ = writeln!(std::io::stderr(), "note: the data folder `{folder}` {note}");
    });
    None
}

/// A file of Snappy's test corpus.
pub fn corpus_file(name: &str) -> Option<Vec<u8>> {
    let path = shared("snappy")?.join(name);
    Some(std::fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display())))
}

/// Half a MiB of prose, markup, tables and data that is compressed already.
pub fn mixed() -> Vec<u8> {
    const PART: usize = 64 << 10;
    let names = "alice29.txt html urls.10K geo.protodata kppkn.gtb paper-100k.pdf lcet10.txt \
                 plrabn12.txt";
    let files: Option<Vec<_>> = names.split(' ').map(corpus_file).collect();
    let parts = files.unwrap_or_else(|| {
        let mut random = Random::new(1);
        let records = (0..PART as u32).flat_map(|n| [n / 3, random.skewed(900) as u32]);
        let records = records.flat_map(u32::to_le_bytes).collect();
        let (prose, xml) = (prose().into_bytes(), xml().into_bytes());
        let mut parts = vec![records, random.bytes(PART), picture(256, 128)];
        parts.extend(prose.chunks(PART).take(3).chain(xml.chunks(PART).take(2)).map(Vec::from));
        parts
    });
    parts.iter().flat_map(|part| part.iter().take(PART)).copied().collect()
}

/// At least 400 KB of lines of ASCII words.
pub fn prose() -> String {
    if let Some(book) = corpus_file("lcet10.txt") {
        let is_plain = |byte: &u8| matches!(byte, b' '..=b'~' | b'\n');
        return book.into_iter().filter(is_plain).map(char::from).collect();
    }
    let mut random = Random::new(2);
    let mut word = |_| -> String {
        let letters = b"etaoinshrdlcumwfgypbvkjxqz";
        (0..2 + random.below(8)).map(|_| char::from(letters[random.skewed(26)])).collect()
    };
    let words: Vec<_> = (0..4000).map(&mut word).collect();
    let mut text = String::new();
    while text.len() < 400_000 {
        text += &words[random.skewed(words.len())];
        text += [", ", ".\n"].get(random.below(16)).unwrap_or(&" ");
    }
    text
}

/// A catalogue of about 300 KB, with namespaces, attributes, entities and mixed content.
pub fn xml() -> String {
    let (prose, mut random) = (prose(), Random::new(3));
    let mut words = prose.split(|c: char| !c.is_ascii_alphabetic()).filter(|w| !w.is_empty());
    let mut phrase = |length| words.by_ref().take(length).collect::<Vec<_>>().join(" ");
    let mut xml = String::from("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n");
    xml += "<catalogue xmlns=\"urn:example:books\" xmlns:shop=\"urn:example:shop\">\n";
    for id in 0..600 {
        let (year, cents) = (1900 + random.below(120), random.below(9000));
        let _ = writeln!(xml, "  <book id=\"b{id}\" year=\"{year}\" shelf=\"{}\">", phrase(1));
        let _ = writeln!(xml, "    <title>{}</title>", phrase(2 + random.below(5)));
        for _ in 0..=random.skewed(4) {
            let _ = writeln!(xml, "    <author given=\"{}\">{}é</author>", phrase(1), phrase(1));
        }
        let _ = writeln!(xml, "    <shop:price currency=\"&#8364;\">{cents}</shop:price>");
        let [start, stress, end] = [25, 3, 25].map(|most| phrase(1 + random.below(most)));
        let _ = writeln!(xml, "    <summary>{start} <em>{stress}</em> &amp; {end}</summary>");
        if id % 7 == 0 {
            let _ = writeln!(xml, "    <!-- {} --><note><![CDATA[a < b]]></note>", phrase(4));
        }
        xml += "  </book>\n";
    }
    xml + "</catalogue>\n"
}

/// RGB pixels with what a photograph has: gradients, edges and grain.
pub fn picture(width: usize, height: usize) -> Vec<u8> {
    let mut random = Random::new(4);
    let mut pixels = Vec::with_capacity(width * height * 3);
    for (x, y) in (0..height).flat_map(|y| (0..width).map(move |x| (x, y))) {
        let ring = (x * x + y * y).isqrt() / 24 % 3 * 40;
        let colour = [x * 160 / width + ring, y * 160 / height + ring, (x ^ y) / 8 % 128 + ring];
        pixels.extend(colour.map(|level| (level + random.below(6)) as u8));
    }
    pixels
}

/// Copies of a file, every fourth cut short and the others with one bit changed.
pub fn damaged(file: &[u8], count: usize) -> Vec<Vec<u8>> {
    let mut random = Random::new(file.len() as u64);
    let copy = |number| {
        let (mut copy, at) = (file.to_vec(), random.skewed(file.len()));
        match number % 4 {
            0 => copy.truncate(at),
            _ => copy[at] ^= 1 << random.below(8),
        }
        copy
    };
    (0..count).map(copy).collect()
}

pub struct Random(fastrand::Rng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.usize(..limit)
    }

    /// Favours small numbers, as a language favours its common words.
    pub fn skewed(&mut self, limit: usize) -> usize {
        (limit as f64 * self.0.f64().powi(3)) as usize
    }

    pub fn bytes(&mut self, length: usize) -> Vec<u8> {
        (0..length).map(|_| self.0.u8(..)).collect()
    }
}
