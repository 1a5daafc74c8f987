//! `#[cofferdam::sandbox]`, beside the plain function and beside `procspawn`.
//!
//! Its libraries are linked into this program, which would slow the start of other groups' child
//! processes. So `scripts/bench` builds it only when it is wanted.

mod codecs;
#[path = "../../../../examples/rust/ffi/png.rs"]
mod png;
mod processes;
#[path = "../../../../examples/rust/ffi/snappy.rs"]
mod snappy;

use std::hint::black_box;
use std::process::Command;
use std::time::{Duration, Instant};

use cofferdam::Engine;
use serde::{Deserialize, Serialize};
use testkit::library::Result;

use self::codecs::Direction::{Compress, Uncompress};
use self::codecs::Input::{Random, Real};
use self::codecs::Way::{InPlace, Persistent, Transient};
pub use self::processes::init;
use crate::Row;
use crate::measure::{Pair, Subject, repeat, rounds};

/// Makes this program the child that times its first call. The name of an engine follows.
pub const FLAG: &str = "--first-call-child";

const PLAIN: &str = "plain function";
const POOL: &str = "procspawn's pool";

macro_rules! row {
    ($name:expr, $baseline:expr, $engine:pat => $pair:expr) => {
        Row {
            name: $name,
            baseline: $baseline,
            prepare: |target| {
                use_engine(target.engine)?;
                let $engine = target.engine;
                $pair
            },
        }
    };
}

/// Some single rows, then families of rows that differ in the size of their input.
macro_rules! rows {
    ([$($single:expr,)*] [$($png:literal $png_way:ident,)*] [$($snappy:literal $how:expr,)*]) => {
        &[
            $($single,)*
            $(
                row!(concat!($png, "-5k"), PLAIN, _ => codecs::libpng($png_way, 5 << 10)),
                row!(concat!($png, "-64k"), PLAIN, _ => codecs::libpng($png_way, 64 << 10)),
                row!(concat!($png, "-380k"), PLAIN, _ => codecs::libpng($png_way, 380 << 10)),
                row!(concat!($png, "-1m"), PLAIN, _ => codecs::libpng($png_way, 1 << 20)),
            )*
            $(
                row!(concat!($snappy, "-256"), PLAIN, _ => codecs::snappy($how, 256)),
                row!(concat!($snappy, "-4k"), PLAIN, _ => codecs::snappy($how, 4 << 10)),
                row!(concat!($snappy, "-64k"), PLAIN, _ => codecs::snappy($how, 64 << 10)),
                row!(concat!($snappy, "-1m"), PLAIN, _ => codecs::snappy($how, 1 << 20)),
                row!(concat!($snappy, "-16m"), PLAIN, _ => codecs::snappy($how, 16 << 20)),
            )*
        ]
    };
}

pub const ROWS: &[Row] = rows! {
    [
        row!("empty-persistent", PLAIN, _ => Ok(Pair::new(calls(empty_persistent), calls(empty)))),
        row!("empty-transient", PLAIN, _ => Ok(Pair::new(calls(empty_transient), calls(empty)))),
        row!("number-persistent", PLAIN, _ => Ok(Pair::new(calls(add_persistent), calls(add)))),
        row!("first-call", "procspawn's spawn", engine => first_call(engine)),
        row!("nested-struct", PLAIN, _ => Ok(Pair::new(books(reprice_persistent), books(reprice)))),
        row!("procspawn-empty-persistent", POOL, _ => {
            Ok(Pair::new(calls(empty_persistent), calls(processes::in_pool(|()| empty())?.with(()))))
        }),
        row!("procspawn-empty-transient", "procspawn's spawn", _ => {
            Ok(Pair::new(calls(empty_transient), calls(processes::spawn_empty)))
        }),
        row!("procspawn-nested-struct", POOL, _ => {
            let pool = processes::in_pool(|all: Vec<Book>| reprice(&all))?;
            Ok(Pair::new(books(reprice_persistent), books(move |all| pool.call(all.into()))))
        }),
        row!("procspawn-libpng", POOL, _ => codecs::libpng_beside_procspawn()),
        row!("procspawn-snappy", POOL, _ => codecs::snappy_beside_procspawn()),
    ]
    [
        "libpng" Persistent,
        "libpng-transient" Transient,
    ]
    [
        "compress-real" (Persistent, Compress, Real),
        "uncompress-real" (Persistent, Uncompress, Real),
        "compress-random" (Persistent, Compress, Random),
        "uncompress-random" (Persistent, Uncompress, Random),
        "compress-regions" (InPlace, Compress, Random),
        "uncompress-regions" (InPlace, Uncompress, Random),
        "compress-transient" (Transient, Compress, Real),
        "uncompress-transient" (Transient, Uncompress, Real),
    ]
};

fn use_engine(name: &str) -> Result<()> {
    let engine: Engine = name.parse()?;
    cofferdam::sandbox::configure_all(move |policy| policy.engine(engine));
    Ok(())
}

/// The subject that calls `function`, whose results are compared as they print.
fn calls<T: std::fmt::Debug + 'static>(function: impl Fn() -> T + 'static) -> Box<dyn Subject> {
    repeat((), move |()| Ok(black_box(function())), |(), result| Ok(format!("{result:?}").into()))
}

#[inline(never)]
fn empty() {
    black_box(());
}

#[cofferdam::sandbox(persistent)]
fn empty_persistent() {}

#[cofferdam::sandbox]
fn empty_transient() {}

#[inline(never)]
fn add() -> u64 {
    black_box(40) + black_box(2)
}

fn add_persistent() -> u64 {
    #[cofferdam::sandbox(persistent)]
    fn add(a: u64, b: u64) -> u64 {
        a + b
    }
    add(black_box(40), black_box(2))
}

fn first_call(engine: &str) -> Result<Pair> {
    let mut child = Command::new(std::env::current_exe()?);
    child.args([FLAG, engine]);
    let round = move |(): &mut (), _| {
        let output = child.output()?;
        let nanoseconds = String::from_utf8(output.stdout)?.trim().parse();
        let failure = |_| format!("the child failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok((Duration::from_nanos(nanoseconds.map_err(failure)?), ()))
    };
    let ours = rounds((), round, |(), ()| Ok(b"()".into()));
    Ok(Pair::new(ours, calls(processes::spawn_empty)).in_rounds(20, 1))
}

/// Prints how many nanoseconds this process's first call takes.
pub fn child(engine: &str) -> Result<()> {
    let start = Instant::now();
    use_engine(engine)?;
    empty_transient();
    println!("{}", start.elapsed().as_nanos());
    Ok(())
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Book {
    title: String,
    year: Option<u16>,
    authors: Vec<Author>,
    cents: u64,
    cover: Vec<u8>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Author {
    name: String,
    is_editor: bool,
}

/// Passes 1,000 books, which hold about half a megabyte, and gets as many back.
fn books(function: impl Fn(&[Book]) -> Vec<Book> + 'static) -> Box<dyn Subject> {
    let author = |n| Author { name: format!("author {n}"), is_editor: n == 0 };
    let book = |n: u16| Book {
        title: format!("volume {n} of the collected works"),
        year: Some(n),
        authors: (0..=n % 4).map(author).collect(),
        cents: n.into(),
        cover: vec![n as u8; 256],
    };
    let all: Vec<_> = (0..1000).map(book).collect();
    calls(move || function(&all))
}

fn reprice(books: &[Book]) -> Vec<Book> {
    books.iter().map(|book| Book { cents: book.cents * 2, ..book.clone() }).collect()
}

#[cofferdam::sandbox(persistent)]
fn reprice_persistent(books: &[Book]) -> Vec<Book> {
    reprice(books)
}
