//! The names in a preprocessed header. What they mean is for the compiler to say.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use crate::compiler::TOP;

const QUALIFIERS: [&str; 7] =
    ["const", "volatile", "restrict", "__restrict", "__restrict__", "register", "_Atomic"];
const TAGS: [&str; 3] = ["struct", "union", "enum"];
const BASIC_TYPES: [&str; 12] = [
    "void", "char", "short", "int", "long", "float", "double", "signed", "unsigned", "_Bool",
    "_Complex", "__int128",
];

/// Each is followed by something in parentheses that declares nothing.
const ASIDES: [&str; 9] = [
    "__attribute__",
    "__attribute",
    "__asm__",
    "__asm",
    "asm",
    "_Alignas",
    "_Static_assert",
    "__typeof__",
    "typeof",
];

#[derive(Default)]
pub struct Outline {
    pub files: Vec<PathBuf>,
    /// The header, and those of its includes that are parts of the same library.
    pub own_files: HashSet<PathBuf>,
    /// The other headers that those include, as they spell them.
    pub foreign_includes: Vec<String>,
    /// The rest are from the library's own files, in order.
    pub macros: Vec<Macro>,
    pub declarations: Vec<Declaration>,
}

pub struct Macro {
    pub name: String,
    pub has_parameters: bool,
    /// True if the macro closes each bracket that it opens, and so cannot upset the lines after it.
    pub is_balanced: bool,
}

/// What looks like the name of a function or a variable.
pub struct Declaration {
    pub name: String,
    pub parameters: Vec<Option<String>>,
}

impl Outline {
    pub fn of(preprocessed: &str) -> Self {
        let (mut outline, mut code) = (Self::default(), Vec::new());
        let (mut file, mut include) = (PathBuf::new(), "");
        let (mut bodies, mut own_macros) = (HashMap::new(), Vec::new());
        for line in preprocessed.lines() {
            let is_own = outline.own_files.contains(&file);
            if let Some((next, flags)) = line_marker(line) {
                if flags.contains('1') {
                    outline.enter(&next, &file, include, flags.contains('3'));
                }
                file = next;
            } else if let Some(name) = line.strip_prefix("#include ") {
                include = name;
            } else if let Some(name) = line.strip_prefix("#undef ") {
                bodies.remove(name.trim());
            } else if let Some(definition) = line.strip_prefix("#define ") {
                let (name, body) = definition.split_at(word_length(definition));
                bodies.insert(name, body);
                own_macros.extend(is_own.then_some(name));
            } else if is_own && !line.starts_with('#') {
                code.extend(tokens(line));
            }
        }
        let mut seen = HashSet::new();
        for name in own_macros.into_iter().filter(|name| seen.insert(*name)) {
            if let Some(body) = bodies.get(name).filter(|body| !body.trim().is_empty()) {
                let is_balanced = is_balanced(name, &bodies, &mut HashSet::new());
                let has_parameters = body.starts_with('(');
                outline.macros.push(Macro { name: name.into(), has_parameters, is_balanced });
            }
        }
        outline.declarations = declarations(&without_asides(&code));
        outline
    }

    fn enter(&mut self, file: &Path, from: &Path, include: &str, is_systems: bool) {
        // As in `<openssl/bio.h>`, from a header in the same directory.
        let is_sibling = include.contains('/') && file.parent() == from.parent();
        let is_part = !is_systems || include.starts_with('"') || is_sibling;
        if from == Path::new(TOP) || (is_part && self.own_files.contains(from)) {
            self.own_files.insert(file.into());
        } else if self.own_files.contains(from) {
            self.foreign_includes.extend(include.split_whitespace().next().map(Into::into));
        }
        if file.is_file() && !self.files.iter().any(|known| known == file) {
            self.files.push(file.into());
        }
    }
}

/// The file and the flags of a line such as `# 34 "/usr/include/zconf.h" 1 3`.
fn line_marker(line: &str) -> Option<(PathBuf, &str)> {
    let (_, rest) = line.strip_prefix("# ")?.split_once(" \"")?;
    let (name, flags) = rest.rsplit_once('"')?;
    Some((name.replace("\\\"", "\"").replace("\\\\", "\\").into(), flags))
}

fn word_length(text: &str) -> usize {
    let is_part = |c: char| c.is_alphanumeric() || matches!(c, '_' | '$' | '\\');
    text.find(|c| !is_part(c)).unwrap_or(text.len())
}

/// Words, literals, and single characters.
fn tokens(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        rest = rest.trim_start();
        let length = match rest.chars().next()? {
            quote @ ('"' | '\'') => {
                let mut is_escaped = false;
                let end = rest[1..].find(|c| {
                    let ends = c == quote && !is_escaped;
                    is_escaped = c == '\\' && !is_escaped;
                    ends
                });
                end.map_or(rest.len(), |end| end + 2)
            }
            first => word_length(rest).max(first.len_utf8()),
        };
        let token;
        (token, rest) = rest.split_at(length);
        Some(token)
    })
}

fn is_word(token: &str) -> bool {
    token.starts_with(|c: char| c.is_alphabetic() || c == '_')
}

fn is_name(token: &str) -> bool {
    is_word(token) && ![&QUALIFIERS[..], &TAGS, &BASIC_TYPES].iter().any(|all| all.contains(&token))
}

fn nesting(token: &str) -> i32 {
    match token {
        "(" | "[" | "{" => 1,
        ")" | "]" | "}" => -1,
        _ => 0,
    }
}

fn is_balanced<'a>(
    name: &'a str,
    bodies: &HashMap<&str, &'a str>,
    seen: &mut HashSet<&'a str>,
) -> bool {
    let Some(body) = bodies.get(name).filter(|_| seen.insert(name)) else { return true };
    let depth = tokens(body).try_fold(0, |depth, token| {
        Some(depth + nesting(token)).filter(|&depth| depth >= 0 && is_balanced(token, bodies, seen))
    });
    depth == Some(0)
}

/// The number of tokens up to the bracket that closes the first, inclusive.
fn group_length(code: &[&str]) -> usize {
    let mut depth = 0;
    let last = code.iter().position(|token| {
        depth += nesting(token);
        depth <= 0
    });
    last.map_or(code.len(), |last| last + 1)
}

/// Leaves out attributes and the like, and shortens each pair of braces to its `{`.
fn without_asides<'a>(mut code: &[&'a str]) -> Vec<&'a str> {
    let mut kept = Vec::new();
    while let [first, rest @ ..] = code {
        if ASIDES.contains(first) {
            code = &rest[group_length(rest)..];
        } else {
            kept.push(*first);
            code = if *first == "{" { &code[group_length(code)..] } else { rest };
        }
    }
    kept
}

fn declarations(code: &[&str]) -> Vec<Declaration> {
    let (mut found, mut seen) = (Vec::new(), HashSet::new());
    let (mut depth, mut is_typedef, mut is_initialiser) = (0, false, false);
    for (index, &token) in code.iter().enumerate() {
        depth += if token == "{" { 0 } else { nesting(token) };
        is_typedef = token == "typedef" || (is_typedef && token != ";");
        is_initialiser = token == "=" || (is_initialiser && token != ";");
        let is_tag = index > 0 && TAGS.contains(&code[index - 1]);
        if is_typedef || is_initialiser || is_tag || !is_name(token) {
            continue;
        }
        let parameters = match (depth, &code[index + 1..]) {
            // The result of `T (name)(...)` or `T (*name)(...)`.
            (0, ["(", "*", ..] | ["(", _, ")", "(", ..]) => continue,
            (0, list @ ["(", ..]) | (1, [")", list @ ..]) if list.starts_with(&["("]) => list,
            // A function that returns a pointer to another: `T (*name(...))(...)`.
            (1, list @ ["(", ..]) if code[..index].ends_with(&["(", "*"]) => list,
            (0, [";" | "," | "[" | "=", ..]) => &[],
            _ => continue,
        };
        if seen.insert(token) {
            found.push(Declaration { name: token.into(), parameters: parameter_names(parameters) });
        }
    }
    found
}

/// `list` starts with its parenthesis, if there is one.
fn parameter_names(list: &[&str]) -> Vec<Option<String>> {
    let inside = list.get(1..group_length(list).saturating_sub(1)).unwrap_or_default();
    let mut depth = 0;
    let each = inside.split(|&token| {
        depth += nesting(token);
        token == "," && depth == 0
    });
    each.map(|parameter| parameter_name(parameter).map(Into::into)).collect()
}

/// The first name that comes after a type, and before any list of parameters or length.
fn parameter_name<'a>(parameter: &[&'a str]) -> Option<&'a str> {
    let head = parameter.iter().take_while(|token| ![")", "["].contains(token));
    let words = head.filter(|token| is_word(token));
    let words = words.filter(|word| !QUALIFIERS.contains(word) && !TAGS.contains(word));
    words.skip(1).copied().find(|word| is_name(word))
}
