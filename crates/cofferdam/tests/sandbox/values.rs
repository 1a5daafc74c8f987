//! Arguments and results.
#![forbid(unsafe_code)]

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::{CStr, OsStr};
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cofferdam::{ErrorKind, Result, guest, sandbox};
use serde::{Deserialize, Deserializer, Serialize};
use testkit::fails;

use crate::{crash, start};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Shape {
    Point,
    Circle(f32),
    Line(i8, i128),
    Group { name: char, members: Vec<Shape> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Loose {
    Number(u16),
    Text(String),
    Samples(Vec<f64>),
    Shape(Shape),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
enum Tagged {
    Empty,
    Full { peer: IpAddr, bytes: Vec<u8> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Metres(u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Everything {
    shapes: Vec<Shape>,
    loose: Vec<Loose>,
    tagged: [Tagged; 2],
    #[serde(default, skip_serializing_if = "Option::is_none")]
    sometimes: Option<Option<()>>,
    by_pair: BTreeMap<(bool, u128), Metres>,
    runs: (Vec<u8>, Vec<i16>, Box<[u32]>, Vec<usize>, VecDeque<u8>, String),
    #[serde(flatten)]
    rest: BTreeMap<String, Duration>,
}

fn everything(random: &mut fastrand::Rng) -> Everything {
    let mut length = || [0, 1, 254, 255, 256, 2047, 2048, 9000][random.usize(..8)];
    let lengths = [(); 8].map(|()| length());
    let group =
        Shape::Group { name: '水', members: vec![Shape::Point, Shape::Circle(random.f32())] };
    Everything {
        shapes: vec![group.clone(), Shape::Line(random.i8(..), random.i128(..))],
        loose: vec![
            Loose::Number(random.u16(..)),
            Loose::Text("é".repeat(lengths[0])),
            Loose::Samples((0..lengths[1]).map(|_| random.f64()).collect()),
            Loose::Shape(group),
        ],
        tagged: [
            Tagged::Empty,
            Tagged::Full { peer: [127, 0, 0, 1].into(), bytes: vec![7; lengths[2]] },
        ],
        sometimes: [None, Some(None), Some(Some(()))][random.usize(..3)],
        by_pair: [((random.bool(), random.u128(..)), Metres(random.u64(..)))].into(),
        runs: (
            (0..lengths[3]).map(|_| random.u8(..)).collect(),
            (0..lengths[4]).map(|_| random.i16(..)).collect(),
            (0..lengths[5]).map(|_| random.u32(..)).collect(),
            (0..lengths[6]).map(|_| random.usize(..)).collect(),
            (0..9).collect(),
            "x".repeat(lengths[7]),
        ),
        rest: [("patience".into(), Duration::from_nanos(random.u64(..)))].into(),
    }
}

#[test]
fn all_that_serde_can_do_crosses_both_ways() {
    #[sandbox]
    fn rotate(owned: Everything, shared: &Everything, mutable: &mut Everything) -> [Everything; 2] {
        assert!(guest::is_guest());
        [std::mem::replace(mutable, owned), shared.clone()]
    }
    start();
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..10 {
        let [a, b, c] = [(); 3].map(|()| everything(&mut random));
        let mut changed = c.clone();
        assert_eq!(rotate(a.clone(), &b, &mut changed), [c, b]);
        assert_eq!(changed, a);
    }
}

#[test]
fn borrowed_arguments_of_every_shape() {
    type Bytes<'a> = &'a [u8];
    #[sandbox]
    fn join<'a>(
        (text, maybe): (&'a str, Option<&'a [u8]>),
        words: &[&str],
        aliased: Bytes<'a>,
        cow: Cow<'_, str>,
        path: &Path,
        c: &CStr,
        _: &u8,
    ) -> String {
        format!("{text} {maybe:?} {words:?} {aliased:?} {cow} {path:?} {c:?}")
    }
    start();
    let joined = join(("a", Some(&[1])), &["b"], &[2], "c".into(), Path::new("/d"), c"e", &0);
    assert_eq!(joined, r#"a Some([1]) ["b"] [2] c "/d" "e""#);
}

#[test]
fn plain_slices_of_any_length_are_aligned_and_written_back() {
    #[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C, align(64))]
    struct Row([u32; 16]);

    #[sandbox]
    fn add(text: &str, rows: &mut [Row], bytes: &[u8], mut numbers: Vec<u64>) -> Vec<u64> {
        rows.iter_mut().for_each(|row| row.0[15] += text.len() as u32);
        numbers.push(bytes.iter().map(|&byte| u64::from(byte)).sum());
        numbers
    }
    start();
    for length in [0, 1, 7, 511, 512, 1024, 70_001] {
        let mut rows = vec![Row([1; 16]); length];
        let numbers = add(&"x".repeat(length), &mut rows, &vec![3; length], vec![9; length]);
        assert_eq!(numbers, [vec![9; length], vec![3 * length as u64]].concat());
        assert!(rows.iter().all(|row| row.0[14..] == [1, 1 + length as u32]));
    }
}

#[test]
fn mutable_arguments_are_untouched_unless_the_body_returns() {
    #[sandbox]
    fn change(
        bytes: &mut [u8],
        names: &mut [String],
        list: &mut Vec<u8>,
        dies: bool,
    ) -> Result<()> {
        bytes.fill(1);
        names.reverse();
        list.push(2);
        if dies { crash() } else { Ok(()) }
    }
    start();
    let (mut bytes, mut names, mut list) = ([0; 5000], ["a", "b"].map(String::from), vec![1]);
    fails(change(&mut bytes, &mut names, &mut list, true), ErrorKind::BadWrite, "change: ");
    assert_eq!((bytes, &*names[0], &list[..]), ([0; 5000], "a", &[1][..]));
    change(&mut bytes, &mut names, &mut list, false).unwrap();
    assert_eq!((bytes, &*names[0], &list[..]), ([1; 5000], "b", &[1, 2][..]));
}

#[test]
fn copying_a_run_whole_bypasses_no_check_of_the_users() {
    #[derive(Debug, Serialize, Deserialize)]
    struct Sorted(#[serde(deserialize_with = "sorted")] Vec<u8>);

    fn sorted<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u8>, D::Error> {
        struct Check;
        impl<'de> serde::de::Visitor<'de> for Check {
            type Value = Vec<u8>;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("bytes")
            }

            fn visit_seq<A: serde::de::SeqAccess<'de>>(
                self,
                mut all: A,
            ) -> Result<Vec<u8>, A::Error> {
                let bytes: Vec<_> = std::iter::from_fn(|| all.next_element().ok()?).collect();
                bytes.is_sorted().then_some(bytes).ok_or(serde::de::Error::custom("out of order"))
            }
        }
        from.deserialize_seq(Check)
    }

    #[sandbox]
    fn wrap(bytes: Vec<u8>) -> Result<Sorted> {
        Ok(Sorted(bytes))
    }
    start();
    assert_eq!(wrap(vec![1, 2]).unwrap().0, [1, 2]);
    fails(wrap(vec![2, 1]), ErrorKind::BadReply, "out of order");
}

#[test]
fn a_value_that_serde_refuses_is_an_error_either_way() {
    #[sandbox]
    fn spoil(path: &Path) -> Result<PathBuf> {
        Ok(path.join(OsStr::from_bytes(b"\xff")))
    }
    start();
    fails(
        spoil(OsStr::from_bytes(b"\xff").as_ref()),
        ErrorKind::InvalidInput,
        "an argument cannot be",
    );
    fails(spoil("a".as_ref()), ErrorKind::Failed, "a result cannot be serialised");
}

#[test]
fn it_goes_on_associated_recursive_and_generated_functions() {
    struct Maths;
    impl Maths {
        /// The body's recursion stays in its domain.
        #[sandbox]
        #[must_use]
        pub fn depth(request: u32, reply: u32, output: u32) -> u32 {
            if request == 0 { reply + output } else { 1 + Maths::depth(request - 1, reply, output) }
        }
    }
    macro_rules! length_of {
        ($name:ident, $type:ty, $limit:literal, $body:block) => {
            #[sandbox(timeout = $limit)]
            fn $name(r#type: $type) -> usize {
                r#type.len() + $body
            }
        };
    }
    length_of!(length, &[u8], "1m", { 1 });
    start();
    assert_eq!((Maths::depth(500, 1, 2), length(b"abc")), (503, 4));
}

#[test]
fn an_argument_is_refused_if_writing_it_back_would_reset_a_field() {
    #[derive(Default, Serialize, Deserialize)]
    struct Session {
        count: u32,
        #[serde(skip)]
        token: String,
    }
    #[derive(Default, Serialize, Deserialize)]
    struct Pair(u8, u8, #[serde(skip)] u8);
    #[sandbox]
    fn count(session: &mut Session) -> Result<()> {
        session.count += 1;
        Ok(())
    }
    #[sandbox]
    fn deep(_: &mut BTreeMap<u8, Vec<Option<Box<Session>>>>, _: &mut [Pair]) -> Result<()> {
        Ok(())
    }
    #[sandbox]
    fn look(session: &Session) -> Result<(u32, usize)> {
        Ok((session.count, session.token.len()))
    }
    start();
    let mut session = Session { count: 1, token: "kept".into() };
    fails(count(&mut session), ErrorKind::Failed, "`Session` has a field that serde skips");
    assert_eq!((session.count, &*session.token, look(&session).unwrap()), (1, "kept", (1, 0)));
    let (mut sessions, mut pairs) = ([(0, vec![Some(session.into())])].into(), [Pair(1, 2, 3)]);
    fails(deep(&mut sessions, &mut []), ErrorKind::Failed, "`Session`");
    fails(deep(&mut [].into(), &mut pairs), ErrorKind::Failed, "`Pair`");
    assert_eq!(pairs[0].2, 3);
}

#[test]
fn padding_is_not_taken_for_a_skipped_field() {
    #[derive(Serialize, Deserialize)]
    #[repr(C, align(64))]
    struct Padded(u8, u64, u8, Duration);
    #[derive(Serialize, Deserialize)]
    struct Sparse {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        note: Option<String>,
        padded: Padded,
    }
    #[derive(Serialize, Deserialize)]
    enum Either {
        Small { only: u8 },
        Narrow(u8, u8),
        Large(Box<Sparse>, [u64; 9]),
    }
    #[sandbox]
    fn rotate(all: &mut [Either]) -> Result<()> {
        all.rotate_left(1);
        Ok(())
    }
    start();
    let sparse = Sparse { note: None, padded: Padded(1, 2, 3, Duration::ZERO) };
    let mut all =
        [Either::Small { only: 1 }, Either::Narrow(2, 3), Either::Large(sparse.into(), [0; 9])];
    rotate(&mut all).unwrap();
    assert!(matches!(
        all[..],
        [Either::Narrow(2, 3), Either::Large(..), Either::Small { only: 1 }]
    ));
}
