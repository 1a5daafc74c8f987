//! SQLite: queries, host functions, checkpointed databases and files.

use std::ffi::c_void;
use std::path::Path;

use cofferdam::{ErrorKind, Function, Policy, Ptr};
use testkit::library::{Library, Place, Result};

use crate::{Twins, confined, ending, native};

const SQLITE: &str = "libsqlite3.so.0";
const SQLITE_ROW: i32 = 100;

const FILL: &str = "
    CREATE TABLE item(id INTEGER PRIMARY KEY, name TEXT, weight REAL);
    CREATE INDEX by_name ON item(name);
    WITH RECURSIVE step(n, seed) AS (
        SELECT 1, 7 UNION ALL SELECT n + 1, seed * 16807 % 2147483647 FROM step WHERE n < 5000
    )
    INSERT INTO item SELECT n, printf('item %x', seed % 1000), seed / 977.0 FROM step;";
const COUNT: &str = "SELECT count(*) FROM item";
const SUMMARY: &str = "SELECT name, count(*), sum(weight) FROM item GROUP BY name ORDER BY 3";

#[derive(Clone, Copy)]
struct Database(u64);

impl Database {
    fn open(sqlite: &mut Library, name: impl AsRef<Path>) -> Result<Self> {
        let (name, out) = (sqlite.put_text(name.as_ref().to_str().unwrap())?, sqlite.alloc(8)?);
        sqlite.expect(0, "sqlite3_open", &[name, out])?;
        sqlite.read_word(out).map(Self)
    }

    /// Runs statements. Returns a line for each row, and one for an error.
    fn run(self, sqlite: &mut Library, sql: &str) -> Result<Vec<String>> {
        let (mut rest, out, mut lines) = (sqlite.put_text(sql)?, sqlite.alloc(16)?, Vec::new());
        while sqlite.status("sqlite3_prepare_v2", &[self.0, rest, u64::MAX, out, out + 8])? == 0 {
            let statement = sqlite.read_word(out)?;
            if statement == 0 {
                return Ok(lines);
            }
            while sqlite.status("sqlite3_step", &[statement])? == SQLITE_ROW {
                let columns = 0..sqlite.status("sqlite3_column_count", &[statement])? as u64;
                let row = columns.map(|at| sqlite.text("sqlite3_column_text", &[statement, at]));
                lines.push(row.collect::<Result<Vec<_>>>()?.join("|"));
            }
            if sqlite.status("sqlite3_finalize", &[statement])? != 0 {
                break;
            }
            rest = sqlite.read_word(out + 8)?;
        }
        lines.push(format!("error: {}", sqlite.text("sqlite3_errmsg", &[self.0])?));
        Ok(lines)
    }

    fn filled(sqlite: &mut Library, name: impl AsRef<Path>) -> Result<Self> {
        let database = Self::open(sqlite, name)?;
        assert_eq!(database.run(sqlite, FILL)?, [""; 0]);
        Ok(database)
    }

    fn close(self, sqlite: &mut Library) -> Result<()> {
        sqlite.expect(0, "sqlite3_close", &[self.0])
    }
}

fn under(policy: Policy) -> Result<Library> {
    Library::open(SQLITE, Place::Domain(&policy))
}

#[test]
fn answers_queries() -> Result<()> {
    let queries = [
        SUMMARY,
        "SELECT id, avg(weight) OVER (ORDER BY name, id ROWS 9 PRECEDING) FROM item LIMIT 200",
        "SELECT a.id, b.id FROM item a JOIN item b USING (name) WHERE a.id < 30 ORDER BY 2, 1",
        // Formatting these takes x87 arithmetic.
        "SELECT printf('%!.20g %e', weight, 1 / weight), sqrt(weight), ln(weight) FROM item LIMIT 99",
        "SELECT json_group_object(name, id), date('2024-02-28', '+2 days') FROM item WHERE id < 9",
        "CREATE VIRTUAL TABLE words USING fts5(name); INSERT INTO words SELECT name FROM item;
         SELECT rowid, rank FROM words WHERE words MATCH '3e*' ORDER BY 2, 1",
        "BEGIN; DELETE FROM item WHERE id % 3; ROLLBACK; PRAGMA integrity_check",
    ];
    let mistakes = ["SELEC 1", "INSERT INTO item(id) VALUES (1)", "SELECT abs(-1 << 63)"];
    let answers = Twins::open(SQLITE)?.agree("queries", |sqlite| {
        let database = Database::filled(sqlite, ":memory:")?;
        queries
            .iter()
            .chain(&mistakes)
            .map(|sql| database.run(sqlite, sql))
            .collect::<Result<Vec<_>>>()
    })?;
    for (number, lines) in answers.iter().enumerate() {
        let last = lines.last().unwrap();
        assert_eq!(last.starts_with("error"), number >= queries.len(), "{last}");
    }
    Ok(())
}

#[test]
fn calls_a_host_function_that_returns_transient_text() -> Result<()> {
    type Handle = Ptr<c_void>;
    type Destructor = Function<fn(Handle)>;
    type ResultText = fn(Handle, Ptr<u8>, i32, Destructor);
    const SQLITE_TRANSIENT: Destructor = Function::from_ptr(Ptr::at(u64::MAX));
    const SQLITE_UTF8: u64 = 1;

    let mut sqlite = confined(SQLITE)?;
    let database = Database::filled(&mut sqlite, ":memory:")?;
    let value_text: Function<fn(Handle) -> Ptr<u8>> =
        Function::from_ptr(Ptr::at(sqlite.function("sqlite3_value_text")?));
    let result_text: Function<ResultText> =
        Function::from_ptr(Ptr::at(sqlite.function("sqlite3_result_text")?));
    let shout = sqlite.domain().callback::<fn(Handle, i32, Ptr<Handle>)>(
        move |guest, (context, _, values)| {
            let text = guest.call(&value_text, (guest.read(values)?,))?;
            let text = guest.read_c_string(text)?.into_string()?.to_uppercase();
            let copy = guest.copy_in_c_string(&text)?;
            guest.call(&result_text, (context, copy, -1, SQLITE_TRANSIENT))?;
            // SQLite must have made its own copy.
            guest.write_slice(copy, &vec![b'?'; text.len()])?;
            Ok(guest.free(copy)?)
        },
    )?;
    let args = [database.0, sqlite.put_text("shout")?, 1, SQLITE_UTF8, 0, shout.address(), 0, 0];
    sqlite.expect(0, "sqlite3_create_function", &args)?;
    sqlite.domain().checkpoint()?;

    let mut reference = native(SQLITE)?;
    let wanted = Database::filled(&mut reference, ":memory:")?
        .run(&mut reference, "SELECT DISTINCT upper(name) FROM item ORDER BY 1")?;
    let query = "SELECT DISTINCT shout(name) FROM item ORDER BY 1";
    assert_eq!(database.run(&mut sqlite, query)?, wanted);

    // The host cannot read a null string. That ends the call, and loses the deletion with it.
    let failing = "DELETE FROM item; SELECT shout(NULL)";
    assert_eq!(ending(database.run(&mut sqlite, failing)), ErrorKind::Callback);
    assert_eq!(database.run(&mut sqlite, query)?, wanted);
    Ok(())
}

#[test]
fn clones_and_rolls_back_a_database_in_memory() -> Result<()> {
    let Twins { native: mut reference, confined: mut original } = Twins::open(SQLITE)?;
    let wanted = Database::filled(&mut reference, ":memory:")?.run(&mut reference, SUMMARY)?;
    let database = Database::filled(&mut original, ":memory:")?;
    let checkpoint = original.domain().checkpoint()?;
    database.run(&mut original, "DELETE FROM item")?;
    original.domain().rollback()?;
    assert_eq!(database.run(&mut original, SUMMARY)?, wanted);
    let clones = <[_; 2]>::try_from(original.clones(&checkpoint, 2));
    let Ok([mut shrunk, mut grown]) = clones else { return Ok(()) };

    database.run(&mut shrunk, "DELETE FROM item WHERE id > 10; PRAGMA shrink_memory")?;
    database.run(&mut grown, &"INSERT INTO item SELECT NULL, name, 0 FROM item;".repeat(3))?;
    assert_eq!(database.run(&mut original, COUNT)?, ["5000"]);
    assert_eq!(database.run(&mut shrunk, COUNT)?, ["10"]);
    assert_eq!(database.run(&mut grown, COUNT)?, ["40000"]);

    shrunk.domain().rollback()?;
    assert_eq!(ending(grown.call("sqlite3_step", &[8])), ErrorKind::BadRead);
    for mut sqlite in [original, shrunk, grown] {
        assert_eq!(database.run(&mut sqlite, SUMMARY)?, wanted);
        assert_eq!(database.run(&mut sqlite, "PRAGMA integrity_check")?, ["ok"]);
    }
    Ok(())
}

fn writes_the_same_file(journal: &str) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let write = |mut sqlite: Library, name| -> Result<_> {
        let path = folder.path().join(name);
        let database = Database::filled(&mut sqlite, &path)?;
        let change = format!(
            "PRAGMA journal_mode = {journal}; PRAGMA mmap_size = 1000000;
             DELETE FROM item WHERE id % 4 = 0; {COUNT}; PRAGMA integrity_check"
        );
        assert_eq!(database.run(&mut sqlite, &change)?, [journal, "1000000", "3750", "ok"]);
        database.close(&mut sqlite)?;
        Ok(std::fs::read(path)?)
    };
    let granted = under(testkit::policy().write(folder.path()))?;
    assert!(write(granted, "ours.db")? == write(native(SQLITE)?, "native.db")?);
    Ok(())
}

#[test]
fn writes_a_file_with_a_rollback_journal() -> Result<()> {
    writes_the_same_file("delete")
}

#[test]
fn writes_a_file_with_a_write_ahead_log() -> Result<()> {
    writes_the_same_file("wal")
}

#[test]
fn a_file_needs_the_right_grant() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (path, mut reference) = (folder.path().join("items.db"), native(SQLITE)?);
    Database::filled(&mut reference, &path)?.close(&mut reference)?;

    let mut stranger = confined(SQLITE)?;
    let refusal = Database::open(&mut stranger, &path).err().unwrap().to_string();
    assert!(refusal.contains("Policy::read("), "{refusal}");

    let mut reader = under(testkit::policy().read(folder.path()))?;
    let database = Database::open(&mut reader, &path)?;
    assert_eq!(database.run(&mut reader, COUNT)?, ["5000"]);
    let refusal = database.run(&mut reader, "DELETE FROM item").unwrap_err().to_string();
    assert!(refusal.contains("Policy::write("), "{refusal}");
    Ok(())
}

#[test]
fn a_crash_in_a_transaction_releases_the_file_unharmed() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (path, mut reference) = (folder.path().join("items.db"), native(SQLITE)?);
    let observer = Database::filled(&mut reference, &path)?;

    let mut sqlite = under(testkit::policy().write(folder.path()))?;
    // With so small a cache, the changes reach the file before any commit.
    let change = "PRAGMA cache_size = 2; BEGIN; UPDATE item SET name = 'spoilt'";
    assert_eq!(Database::open(&mut sqlite, &path)?.run(&mut sqlite, change)?, [""; 0]);
    assert_eq!(observer.run(&mut reference, COUNT)?, ["error: database is locked"]);

    assert_eq!(ending(sqlite.call("sqlite3_step", &[8])), ErrorKind::BadRead);
    let check = format!("{COUNT} WHERE name != 'spoilt'; PRAGMA integrity_check");
    assert_eq!(observer.run(&mut reference, &check)?, ["5000", "ok"]);
    Ok(())
}
