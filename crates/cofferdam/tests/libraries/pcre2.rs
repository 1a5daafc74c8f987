//! PCRE2 with its JIT, which writes machine code and then runs it.

use testkit::input;
use testkit::library::{Library, Result};

use crate::{Twins, native};

const PCRE2: &str = "libpcre2-8.so.0";

const PATTERNS: [&str; 6] = [
    r"year=.(19[0-4]\d)",
    r"<(\w+)>[^<]*</\1>",
    r"(?i)\b[A-M]\w+?(?=\s+[n-z])",
    r"(*UTF)\p{L}+é",
    r"<(\w+)[^>]*>(?:[^<]++|(?R))*</\1>",
    r"CDATA|<!--|&amp;",
];

/// Compiles a pattern to machine code.
fn compile(pcre: &mut Library, pattern: &str) -> Result<u64> {
    const JIT_COMPLETE: u64 = 1;
    const INFO_JITSIZE: u64 = 10;
    let (text, out) = (pcre.put_text(pattern)?, pcre.alloc(16)?);
    let code = pcre.create("pcre2_compile_8", &[text, pattern.len() as u64, 0, out, out + 8, 0])?;
    pcre.expect(0, "pcre2_jit_compile_8", &[code, JIT_COMPLETE])?;
    pcre.expect(0, "pcre2_pattern_info_8", &[code, INFO_JITSIZE, out])?;
    assert_ne!(pcre.read_word(out)?, 0, "there is no machine code");
    Ok(code)
}

/// Where each match starts and ends. `pcre2_jit_match` never falls back on the interpreter.
fn matches(pcre: &mut Library, code: u64, text: &str) -> Result<Vec<(u64, u64)>> {
    const NO_MATCH: i32 = -1;
    let (subject, length) = (pcre.put_text(text)?, text.len() as u64);
    let data = pcre.create("pcre2_match_data_create_from_pattern_8", &[code, 0])?;
    let span = pcre.create("pcre2_get_ovector_pointer_8", &[data])?;
    let mut found = Vec::new();
    loop {
        let from = found.last().map_or(0, |&(_, end)| end);
        match pcre.status("pcre2_jit_match_8", &[code, subject, length, from, 0, data, 0])? {
            1.. => found.push((pcre.read_word(span)?, pcre.read_word(span + 8)?)),
            NO_MATCH => return Ok(found),
            error => return Err(format!("PCRE2 error {error}").into()),
        }
    }
}

/// Compiles, matches and frees, so that the next pattern's code takes this one's place.
fn search(pcre: &mut Library, pattern: &str, text: &str) -> Result<Vec<(u64, u64)>> {
    let code = compile(pcre, pattern)?;
    let found = matches(pcre, code, text)?;
    pcre.call("pcre2_code_free_8", &[code]).and(Ok(found))
}

fn subject() -> String {
    input::xml().split_inclusive("</book>").take(60).collect()
}

#[test]
fn matches_with_code_that_replaces_earlier_code() -> Result<()> {
    let (mut pcre, text) = (Twins::open(PCRE2)?, subject());
    for pattern in PATTERNS.iter().chain(&PATTERNS) {
        assert!(pcre.agree(pattern, |pcre| search(pcre, pattern, &text))?.len() > 5, "{pattern}");
    }
    Ok(())
}

#[test]
fn runs_code_from_before_and_after_a_checkpoint() -> Result<()> {
    let (mut original, text) = (crate::confined(PCRE2)?, subject());
    let wanted = |pattern| search(&mut native(PCRE2)?, pattern, &text);
    let (used, unused) =
        (compile(&mut original, PATTERNS[0])?, compile(&mut original, PATTERNS[1])?);
    assert_eq!(matches(&mut original, used, &text)?, wanted(PATTERNS[0])?);
    let checkpoint = original.domain().checkpoint()?;

    // Each domain puts other code at the same addresses, and other code again after a rollback.
    let mut domains = original.clones(&checkpoint, 2);
    domains.push(original);
    let mut later = PATTERNS[2..].iter().cycle();
    for _ in 0..3 {
        for pcre in &mut domains {
            let pattern = later.next().unwrap();
            assert_eq!(matches(pcre, used, &text)?, wanted(PATTERNS[0])?);
            assert_eq!(search(pcre, pattern, &text)?, wanted(pattern)?);
            assert_eq!(matches(pcre, unused, &text)?, wanted(PATTERNS[1])?);

            // The rollback must bring back code that has been written over.
            pcre.call("pcre2_code_free_8", &[used])?;
            pcre.call("pcre2_code_free_8", &[unused])?;
            assert_eq!(search(pcre, pattern, &text)?, wanted(pattern)?);
            pcre.domain().rollback()?;
        }
    }
    Ok(())
}
