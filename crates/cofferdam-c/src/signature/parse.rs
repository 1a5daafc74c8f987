//! Reading a signature that is written as a C declaration.

use std::ffi::c_char;

use cofferdam::dynamic::{Prototype, Type};

use crate::value::Kind;

type Parsed<T> = Result<T, String>;

const MAX_DEPTH: usize = 16;

const IGNORED: [&str; 8] =
    ["const", "volatile", "restrict", "__restrict", "extern", "static", "inline", "register"];

const SPECIFIERS: [&str; 10] =
    ["unsigned", "signed", "short", "long", "int", "char", "float", "double", "void", "__int128"];

const COMPLEX: [&str; 4] = ["_Complex", "complex", "__complex__", "__complex"];

/// Words that change how a value is passed, so that ignoring one would give a wrong answer.
const UNPASSABLE: [&str; 6] =
    ["__attribute__", "__attribute", "_Alignas", "alignas", "_Imaginary", "_BitInt"];

/// Prefixes of the number and vector types that are passed unlike any type that we support.
const EXOTIC: [&str; 9] =
    ["_Float", "__float", "__fp16", "__bf16", "_Decimal", "__m64", "__m128", "__m256", "__m512"];

const BY_POINTER: &str = "call a function of your own that takes a pointer to it";

#[derive(Clone, Copy)]
struct Declared(Type, Kind);

const POINTER: Declared = Declared(Type::POINTER, Kind::POINTER);

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Result,
    Parameter,
    Field,
}

/// The prototype, and the kind of its result.
pub fn signature(text: &str) -> Parsed<(Prototype, Kind)> {
    if let Some(word) = text.split(|c| !is_in_word(c)).find(|word| UNPASSABLE.contains(word)) {
        return Err(format!("a type with `{word}` cannot be passed by value: {BY_POINTER}"));
    }
    let mut parser = Parser { rest: text };
    let Declared(result, kind) = parser.declaration(Role::Result)?;
    if parser.is_at_function_pointer() {
        parser.skip_parentheses()?;
    }
    let arguments = parser.parameters()?;
    parser.eat(";");
    parser.expect("")?;
    Ok((Prototype::new(&arguments, &result).map_err(|error| error.to_string())?, kind))
}

#[derive(Clone, Copy)]
struct Parser<'a> {
    rest: &'a str,
}

/// Reading tokens. The empty token is the end of the text.
impl<'a> Parser<'a> {
    fn next(&mut self) -> &'a str {
        loop {
            let text = self.rest.trim_start();
            let length = match text.find(|c| !is_in_word(c)) {
                Some(0) if text.starts_with("...") => 3,
                Some(0) => text.chars().next().map_or(0, char::len_utf8),
                word => word.unwrap_or(text.len()),
            };
            let token;
            (token, self.rest) = text.split_at(length);
            if !IGNORED.contains(&token) {
                return token;
            }
        }
    }

    fn peek(mut self) -> &'a str {
        self.next()
    }

    fn eat(&mut self, token: &str) -> bool {
        self.peek() == token && self.next() == token
    }

    fn word(&mut self) -> Option<&'a str> {
        self.peek().starts_with(is_in_word).then(|| self.next())
    }

    fn expect(&mut self, token: &str) -> Parsed<()> {
        if self.eat(token) { Ok(()) } else { Err(self.unexpected(&quoted(token))) }
    }

    fn unexpected(self, wanted: &str) -> String {
        format!("expected {wanted}, but found {}", quoted(self.peek()))
    }

    fn is_at_function_pointer(mut self) -> bool {
        self.eat("(") && self.eat("*")
    }

    fn skip_parentheses(&mut self) -> Parsed<()> {
        self.expect("(")?;
        let mut depth = 1;
        while depth > 0 {
            match self.next() {
                "(" => depth += 1,
                ")" => depth -= 1,
                "" => return Err(self.unexpected("`)`")),
                _ => {}
            }
        }
        Ok(())
    }
}

/// Declarations.
impl Parser<'_> {
    fn parameters(&mut self) -> Parsed<Vec<Type>> {
        self.expect("(")?;
        let (mut types, mut is_variadic, mut ahead) = (Vec::new(), false, *self);
        ahead.eat("void");
        if ahead.eat(")") {
            *self = ahead;
            return Ok(types);
        }
        loop {
            if self.eat("...") {
                is_variadic = true;
            } else {
                let declared = self.declaration(Role::Parameter)?;
                types.push(if is_variadic { promoted(declared) } else { declared.0 });
            }
            if !self.eat(",") {
                return self.expect(")").and(Ok(types));
            }
        }
    }

    fn declaration(&mut self, role: Role) -> Parsed<Declared> {
        let base = self.base(0)?;
        self.declarator(base, role)
    }

    /// The inner error is for a type of which we know too little to do more than point to it.
    fn base(&mut self, depth: usize) -> Parsed<Parsed<Declared>> {
        let mut words = Vec::new();
        while is_specifier(self.peek()) {
            words.push(self.next());
        }
        if words.iter().any(|word| is_exotic(word)) {
            let name = words.join(" ");
            return Ok(Err(format!("`{name}` cannot be passed by value: {BY_POINTER}")));
        } else if !words.is_empty() {
            return Ok(Ok(basic(&words).ok_or(format!("`{}` is not a type", words.join(" ")))?));
        }
        Ok(match self.word().ok_or_else(|| self.unexpected("a type"))? {
            "enum" => self.word().map(|_| integer(4, true)).ok_or("an enum needs a name".into()),
            keyword @ ("struct" | "union") => match (self.word(), self.eat("{"), keyword) {
                (_, true, "struct") => Ok(bytes(Type::structure(&self.fields(depth + 1)?))?),
                (_, true, _) => Ok(bytes(Type::union(&self.fields(depth + 1)?))?),
                _ => Err(format!("to pass a {keyword} by value, write `{keyword} {{ fields }}`")),
            },
            name => {
                named(name).ok_or(format!("`{name}` is unknown: write the type that it stands for"))
            }
        })
    }

    fn fields(&mut self, depth: usize) -> Parsed<Vec<Type>> {
        if depth > MAX_DEPTH {
            return Err(format!("structs can be nested at most {MAX_DEPTH} deep"));
        }
        let mut fields = Vec::new();
        while !self.eat("}") {
            let base = self.base(depth)?;
            fields.push(self.declarator(base.clone(), Role::Field)?.0);
            while self.eat(",") {
                if is_specifier(self.peek()) || named(self.peek()).is_some() {
                    return Err("end each type's fields with `;`".into());
                }
                fields.push(self.declarator(base.clone(), Role::Field)?.0);
            }
            if self.peek() != "}" {
                self.expect(";")?;
            }
        }
        Ok(fields)
    }

    fn declarator(&mut self, mut base: Parsed<Declared>, role: Role) -> Parsed<Declared> {
        while self.eat("*") {
            base = Ok(POINTER);
        }
        if role != Role::Result && self.is_at_function_pointer() {
            self.expect("(").and(self.expect("*"))?;
            self.word();
            self.expect(")")?;
            return self.skip_parentheses().and(Ok(POINTER));
        }
        if let Some(word) = self.word().filter(|word| is_specifier(word)) {
            return Err(format!("expected a name, but found `{word}`"));
        }
        while role != Role::Result && self.eat("[") {
            let count = self.word().and_then(|count| count.parse().ok());
            self.expect("]")?;
            base = match role {
                Role::Field => {
                    bytes(base?.0.array(count.ok_or("an array needs a decimal length")?))
                }
                _ => Ok(POINTER),
            };
        }
        base
    }
}

fn is_in_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn is_specifier(word: &str) -> bool {
    SPECIFIERS.contains(&word) || COMPLEX.contains(&word) || is_exotic(word)
}

fn is_exotic(word: &str) -> bool {
    EXOTIC.iter().any(|start| word.starts_with(start))
}

fn quoted(token: &str) -> String {
    if token.is_empty() { "the end".into() } else { format!("`{token}`") }
}

fn bytes(made: cofferdam::Result<Type>) -> Parsed<Declared> {
    made.map(|made| Declared(made, Kind::BYTES)).map_err(|error| error.to_string())
}

fn integer(size: usize, is_signed: bool) -> Declared {
    let (signed, unsigned) = match size {
        1 => (Type::I8, Type::U8),
        2 => (Type::I16, Type::U16),
        4 => (Type::I32, Type::U32),
        _ => (Type::I64, Type::U64),
    };
    if is_signed { Declared(signed, Kind::INT) } else { Declared(unsigned, Kind::UINT) }
}

/// What C passes in the variable part of a call.
fn promoted(Declared(given, kind): Declared) -> Type {
    match kind {
        Kind::FLOAT => Type::F64,
        Kind::INT | Kind::UINT if given.size() < 4 => Type::I32,
        _ => given,
    }
}

fn basic(words: &[&str]) -> Option<Declared> {
    let (signs, mut rest): (Vec<&str>, Vec<&str>) =
        words.iter().partition(|word| word.ends_with("signed"));
    rest.iter_mut().filter(|word| COMPLEX.contains(word)).for_each(|word| *word = "_Complex");
    rest.sort_unstable();
    let is_signed = signs != ["unsigned"];
    Some(match (signs.len(), &rest[..]) {
        (2.., _) => return None,
        (0, ["void"]) => Declared(Type::VOID, Kind::VOID),
        (0, ["float"]) => Declared(Type::F32, Kind::FLOAT),
        (0, ["double"]) => Declared(Type::F64, Kind::FLOAT),
        (0, ["double", "long"]) => Declared(Type::LONG_DOUBLE, Kind::BYTES),
        (0, ["_Complex", "float"]) => Declared(Type::COMPLEX_F32, Kind::BYTES),
        (0, ["_Complex", "double"]) => Declared(Type::COMPLEX_F64, Kind::BYTES),
        (0, ["_Complex", "double", "long"]) => Declared(Type::COMPLEX_LONG_DOUBLE, Kind::BYTES),
        (0, ["char"]) => integer(1, c_char::MIN != 0),
        (_, ["char"]) => integer(1, is_signed),
        (_, ["short"] | ["int", "short"]) => integer(2, is_signed),
        (_, [] | ["int"]) => integer(4, is_signed),
        (_, ["long"] | ["int", "long"] | ["long", "long"] | ["int", "long", "long"]) => {
            integer(8, is_signed)
        }
        (_, ["__int128"]) => Declared(Type::INT128, Kind::BYTES),
        _ => return None,
    })
}

/// The standard headers' own names.
fn named(name: &str) -> Option<Declared> {
    let is_signed = !name.starts_with('u');
    Some(match name {
        "bool" | "_Bool" => Declared(Type::BOOL, Kind::UINT),
        "int8_t" | "uint8_t" => integer(1, is_signed),
        "int16_t" | "uint16_t" => integer(2, is_signed),
        "int32_t" | "uint32_t" | "cofferdam_status" => integer(4, is_signed),
        "int64_t" | "uint64_t" | "intptr_t" | "uintptr_t" | "intmax_t" | "uintmax_t" => {
            integer(8, is_signed)
        }
        "ssize_t" | "ptrdiff_t" | "off_t" | "time_t" => integer(8, true),
        "size_t" => integer(8, false),
        _ => return None,
    })
}
