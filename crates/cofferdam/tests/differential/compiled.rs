//! Random programs as real compilers build them: calls of every kind, jump tables, `longjmp` and
//! exceptions, among more live values than there are registers.

use std::fmt::Write;
use std::fs::{self, File};
use std::process::Command;
use std::time::Duration;

use cofferdam::{Engine, Program};
use fastrand::Rng;

const FUNCTIONS: usize = 12;
const VARIABLES: usize = 18;

const PRELUDE: &str = r#"
#include <alloca.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
typedef unsigned long u;
static u fuel, trace, cells[64];
static thread_local u per_thread;
static jmp_buf *catcher;
extern u (*const functions[])(u, u);
static void note(u value) { trace = (trace ^ value) * 0x100000001b3; }
struct Unwound { u value; ~Unwound() { note(value); } };
static u sum(int count, ...) {
    va_list list;
    va_start(list, count);
    u total = 0;
    while (count--) total += va_arg(list, u), total += (u)va_arg(list, double);
    va_end(list);
    return total;
}
__attribute__((noinline)) static u guarded(u which, u a, u b) {
    jmp_buf here, *volatile outer = catcher;
    volatile u result = 1;
    catcher = &here;
    if (!setjmp(here)) {
        try { result = functions[which](a, b); } catch (u thrown) { result = thrown; }
    }
    catcher = outer;
    return result;
}
"#;

struct Generator(Rng);

impl Generator {
    fn variable(&mut self) -> String {
        format!("v{}", self.0.usize(..VARIABLES))
    }

    fn expression(&mut self, depth: u32) -> String {
        if depth == 0 {
            return if self.0.u8(..5) == 0 {
                format!("{}ul", self.0.u32(..))
            } else {
                self.variable()
            };
        }
        let (a, b, c) = (self.expression(depth - 1), self.expression(depth - 1), self.variable());
        match self.0.u8(..10) {
            0 => format!("({a} * {b})"),
            1 => format!("({a} >> ({b} & 63))"),
            2 => format!("({a} / ({b} | 1))"),
            3 => format!("({a} < {b} ? {c} : ~{c})"),
            4 => format!("cells[({a} ^ {b}) & 63]"),
            5 => format!("(u)(({a} & 0xffff) * 1.5 + ({b} & 0xff))"),
            6 => format!("(u)(({a} >> 8) / 3.0L + (unsigned char){b})"),
            7 => format!("(u)((unsigned __int128){a} * {b} >> 64)"),
            8 => format!("({a} - {b} + per_thread)"),
            _ => format!("({a} ^ {b})"),
        }
    }

    fn block(&mut self, depth: u32) -> String {
        format!("{{ {} }}", String::from_iter((0..self.0.u8(2..5)).map(|_| self.statement(depth))))
    }

    fn statement(&mut self, depth: u32) -> String {
        let (v, a, b) = (self.variable(), self.expression(2), self.expression(1));
        let (callee, inner) = (self.0.usize(..FUNCTIONS), depth.saturating_sub(1));
        match self.0.u8(..if depth == 0 { 14 } else { 20 }) {
            0 => format!("{v} += f{callee}({a}, {b});\n"),
            1 => format!("{{ u r = functions[{a} % {FUNCTIONS}]({v}, {b}); {v} ^= r; }}\n"),
            2 => format!("{v} += guarded({callee}, {a}, {b});\n"),
            3 => format!("if ({a} % 61 == 7) throw {v};\n"),
            4 => format!("if ({a} % 61 == 7) longjmp(*catcher, 1);\n"),
            5 => format!("if ({a} % 31 == 7) return f{callee}({v}, {b});\n"),
            6 => format!("{v} = sum(2, {a}, 1.5, {b}, 2.5);\n"),
            7 => format!("cells[{b} & 63] = per_thread = {v};\n"),
            8 => format!(
                "{{ u n = {b} % 99 + 1; {v} += ((char *)memset(alloca(n), {v}, n))[n / 2]; }}\n"
            ),
            9..14 => format!("{v} += {a};\n"),
            14 | 15 => format!("for (u i = {b} % 5; i--;) {}\n", self.block(inner)),
            16 | 17 => format!("if ({a} & 1) {} else {}\n", self.block(inner), self.block(inner)),
            18 => format!(
                "try {} catch (u thrown) {{ Unwound late{{{v}}}; {v} += thrown; }}\n",
                self.block(inner)
            ),
            _ => {
                let cases =
                    (0..6).map(|case| format!("case {case}: {} break;", self.statement(inner)));
                format!("switch ({a} % 7) {{ {} }}\n", String::from_iter(cases))
            }
        }
    }

    fn program(&mut self) -> String {
        let mut text = String::from(PRELUDE);
        (0..FUNCTIONS).for_each(|n| writeln!(text, "u f{n}(u, u);").unwrap());
        for n in 0..FUNCTIONS {
            writeln!(text, "u f{n}(u a, u b) {{ if (!fuel) return a; fuel--; note(a + b);")
                .unwrap();
            (0..VARIABLES).for_each(|v| write!(text, "u v{v} = a * {v} + (b >> {v});").unwrap());
            (0..8).for_each(|_| text += &self.statement(2));
            let all = Vec::from_iter((0..VARIABLES).map(|v| format!("v{v}"))).join(" ^ ");
            writeln!(text, "return {all}; }}").unwrap();
        }
        let table = String::from_iter((0..FUNCTIONS).map(|n| format!("f{n},")));
        write!(
            text,
            "u (*const functions[])(u, u) = {{{table}}};
            int main() {{
                for (u i = 1; i < 300; i++) {{
                    fuel = 100;
                    note(guarded(i % {FUNCTIONS}, i * 0x9e3779b97f4a7c15, trace));
                    printf(\"%lx\\n\", trace);
                }}
            }}"
        )
        .unwrap();
        text
    }
}

/// Each seed takes its turn at the levels.
fn compare(compiler: &str, levels: [&str; 2]) {
    const LEVELS: [&str; 5] = ["-O0", "-O1", "-Os", "-O2 -no-pie", "-O3 -march=native"];
    let directory = tempfile::tempdir().unwrap();
    let [source, program, output] = ["a.cpp", "a", "out"].map(|name| directory.path().join(name));
    for seed in crate::seeds() {
        fs::write(&source, Generator(Rng::with_seed(seed)).program()).unwrap();
        let levels =
            if seed == 0 { levels } else { [0, 2].map(|n| LEVELS[(seed as usize + n) % 5]) };
        for level in levels {
            let mut build = Command::new(compiler);
            build.args(level.split(' ')).args(["-w", "-o"]).args([&program, &source]);
            assert!(build.status().unwrap().success());
            let native = Command::new(&program).output().unwrap();
            assert!(native.status.success() && native.stdout.len() > 4000, "{}", native.status);

            let policy = testkit::policy().timeout(Duration::from_secs(100));
            for policy in
                [policy.clone(), policy.engine(Engine::Translate).check_return_addresses()]
            {
                let policy = policy.descriptor(1, File::create(&output).unwrap());
                assert_eq!(Program::new(&program).run(&policy).unwrap().status, 0);
                assert!(fs::read(&output).unwrap() == native.stdout, "{compiler} {level} differs");
            }
        }
    }
}

#[test]
fn programs_that_gcc_has_built() {
    compare("g++", ["-O0", "-O3 -march=native"]);
}

#[test]
fn programs_that_clang_has_built() {
    compare("clang++", ["-O2", "-Os -no-pie"]);
}
