//! Parsers and interpreters: many short functions, indirect jumps and small allocations.

use std::fmt::Write;

use testkit::input;
use testkit::library::{Library, Place};

use super::{Workload, open};
use crate::guests;
use crate::measure::{number, repeat};

/// Frees the last tree and builds another.
pub fn libxml2(place: Place) -> Workload {
    let (mut xml, document) = (open("libxml2.so.2", place)?, input::xml());
    let (text, length) = (xml.put(document.as_bytes())?, document.len() as u64);
    let mut tree = 0;
    let parse = move |xml: &mut Library| {
        xml.call("xmlFreeDoc", &[tree])?;
        tree = xml.create("xmlReadMemory", &[text, length, 0, 0, 0])?;
        Ok(tree)
    };
    Ok(repeat(xml, parse, |xml, tree| {
        let (dump, length) = (xml.alloc(8)?, xml.alloc(4)?);
        xml.call("xmlDocDumpMemory", &[tree, dump, length])?;
        xml.read(xml.read_word(dump)?, xml.read_u32(length)?.into())
    }))
}

pub fn expat(place: Place) -> Workload {
    let (mut expat, document) = (open(guests::build("expat", &["-lexpat"]), place)?, input::xml());
    let args = [expat.put(document.as_bytes())?, document.len() as u64];
    Ok(repeat(expat, move |expat| expat.create("digest_events", &args), number))
}

/// Fills, indexes, changes, joins and sorts a new database in memory.
pub fn sqlite(place: Place) -> Workload {
    const SQLITE_ROW: i32 = 100;
    let mut sqlite = open("libsqlite3.so.0", place)?;
    let (name, script) = (sqlite.put_text(":memory:")?, sqlite.put_text(&sql_script())?);
    let query = sqlite.put_text("SELECT group_concat(line, char(10)) FROM result")?;
    let out = sqlite.alloc(8)?;
    let run = move |sqlite: &mut Library| {
        sqlite.expect(0, "sqlite3_open", &[name, out])?;
        let database = sqlite.read_word(out)?;
        sqlite.expect(0, "sqlite3_exec", &[database, script, 0, 0, 0])?;
        sqlite.expect(0, "sqlite3_prepare_v2", &[database, query, u64::MAX, out, 0])?;
        let statement = sqlite.read_word(out)?;
        sqlite.expect(SQLITE_ROW, "sqlite3_step", &[statement])?;
        let result = sqlite.text("sqlite3_column_text", &[statement, 0])?;
        sqlite.expect(0, "sqlite3_finalize", &[statement])?;
        sqlite.expect(0, "sqlite3_close", &[database]).and(Ok(result))
    };
    Ok(repeat(sqlite, run, |_, result| Ok(result.into())))
}

pub fn sql_script() -> String {
    let prose = input::prose();
    let words: Vec<_> =
        prose.split(|c: char| !c.is_ascii_alphabetic()).filter(|word| word.len() > 2).collect();
    let mut script =
        String::from("BEGIN; CREATE TABLE customer(id INTEGER PRIMARY KEY, name, note);");
    for (id, words) in words.chunks_exact(8).take(500).enumerate() {
        let (name, note) = (words[..2].join(" "), words[2..].join(" "));
        let _ = writeln!(script, "INSERT INTO customer VALUES({id}, '{name}', '{note}');");
    }
    script + include_str!("../../guests/queries.sql")
}

/// Compiles and runs a script in a new interpreter.
pub fn lua(place: Place) -> Workload {
    let mut lua = open("liblua5.4.so.0", place)?;
    let script = lua.put_text(include_str!("../../guests/mix.lua"))?;
    let run = move |lua: &mut Library| {
        let state = lua.create("luaL_newstate", &[])?;
        lua.call("luaL_openlibs", &[state])?;
        lua.expect(0, "luaL_loadstring", &[state, script])?;
        lua.expect(0, "lua_pcallk", &[state, 0, 1, 0, 0, 0])?;
        let result = lua.text("lua_tolstring", &[state, 1, 0])?;
        lua.call("lua_close", &[state]).and(Ok(result))
    };
    Ok(repeat(lua, run, |_, result| Ok(result.into())))
}
