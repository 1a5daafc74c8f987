//! More code that mostly branches, of kinds that the translator was not tuned on.

use testkit::input;
use testkit::library::{Library, Place};

use super::{Workload, open};
use crate::measure::{number, repeat};

/// Duktape compiles and runs a script in a new heap.
pub fn javascript(place: Place) -> Workload {
    /// `DUK_COMPILE_EVAL`, `_SAFE`, `_NOSOURCE` and `_NOFILENAME`.
    const FLAGS: u64 = 1 << 3 | 1 << 7 | 1 << 9 | 1 << 11;
    const SCRIPT: &str = include_str!("../../guests/mix.js");
    let mut duktape = open("libduktape.so.207", place)?;
    let script = duktape.put_text(SCRIPT)?;
    let run = move |duktape: &mut Library| {
        let heap = duktape.create("duk_create_heap", &[0; 5])?;
        duktape.expect(0, "duk_eval_raw", &[heap, script, SCRIPT.len() as u64, FLAGS])?;
        let result = duktape.text("duk_safe_to_lstring", &[heap, 0, 0])?;
        duktape.call("duk_destroy_heap", &[heap]).and(Ok(result))
    };
    Ok(repeat(duktape, run, |_, result| Ok(result.into())))
}

/// PCRE2's interpreter backtracks through prose, to a match at its end.
pub fn regular_expression(place: Place) -> Workload {
    const PATTERN: &str = r"\b(\w+)\W+(?:\w+\W+){0,3}?\1@(\d+)";
    let (mut pcre, prose) = (open("libpcre2-8.so.0", place)?, input::prose());
    let prose = [&prose.as_bytes()[..prose.len().min(64 << 10)], b" dam dam@7"].concat();
    let (pattern, text, out) = (pcre.put_text(PATTERN)?, pcre.put(&prose)?, pcre.alloc(16)?);
    let code =
        pcre.create("pcre2_compile_8", &[pattern, PATTERN.len() as u64, 0, out, out + 8, 0])?;
    let found = pcre.create("pcre2_match_data_create_from_pattern_8", &[code, 0])?;
    let run = move |pcre: &mut Library| {
        pcre.expect(3, "pcre2_match_8", &[code, text, prose.len() as u64, 0, 0, found, 0])?;
        pcre.call("pcre2_get_startchar_8", &[found])
    };
    Ok(repeat(pcre, run, number))
}

/// Clang's front end parses and checks 400 functions, and warns of something in each.
pub fn compiler(place: Place) -> Workload {
    let function = |n| {
        format!(
            "struct s{n} {{ int a[8]; long b; }}; long f{n}(struct s{n} *p, int k) {{ long t = 0; \
             for (int i = 0; i < k; i++) switch (p->a[i & 7]) {{ case {n}: t += p->b; break; \
             default: if (t = i * 3) t--; }} return t; }}\n"
        )
    };
    let source: String = (0..400).map(function).collect();
    let mut clang = open("libclang-14.so.13", place)?;
    let (name, text) = (clang.put_text("made-up.c")?, clang.put_text(&source)?);
    let file = clang.put(&[name, text, source.len() as u64].map(u64::to_ne_bytes).concat())?;
    let index = clang.create("clang_createIndex", &[0, 0])?;
    let run = move |clang: &mut Library| {
        let arguments = [index, name, 0, 0, 1, file];
        let unit = clang.create("clang_createTranslationUnitFromSourceFile", &arguments)?;
        let warnings = clang.status("clang_getNumDiagnostics", &[unit])?;
        clang.call("clang_disposeTranslationUnit", &[unit]).and(Ok(warnings as u64))
    };
    Ok(repeat(clang, run, number))
}
