"""Builds programs with the installed plug-in, and attacks them. safe-regions/test runs this."""

import os
import resource
import shlex
import signal
import subprocess
import tempfile
import unittest
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

HOME = Path(__file__).resolve().parent.parent
PROGRAMS = HOME / "tests/programs"
WORK = tempfile.TemporaryDirectory()
LEVELS = ["-O0", "-O2"]
SHADOW_STACK = ("-mllvm", "-cofferdam-shadow-stack", "-DSHADOW_STACK")
SAFE_STACK = ("-fsanitize=safe-stack", "-fno-sanitize-link-runtime")
CPU_FLAGS = Path("/proc/cpuinfo").read_text().split()

# How each program was built, for the message of a failure.
BUILT: dict[str, str] = {}

Result = subprocess.CompletedProcess[str]


def run(*command: str | Path, source: str = "") -> Result:
    return subprocess.run(command, input=source, capture_output=True, text=True, timeout=600)


def setUpModule() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def tearDownModule() -> None:
    WORK.cleanup()


@cache
def package(part: str) -> list[str]:
    return shlex.split(run("pkg-config", part, "cofferdam-safe-regions").stdout)


def clang(technique: str | None, *arguments: str | Path, source: str = "") -> Result:
    """With no technique, it leaves the plug-in out."""
    flags = package("--cflags-only-I")
    if technique:
        flags = [*package("--cflags"), "-mllvm", f"-cofferdam-technique={technique}"]
    compiler = "clang++-14" if any(str(it).endswith(".cpp") for it in arguments) else "clang-14"
    return run(compiler, *flags, f"-I{HOME}", *arguments, source=source)


@cache
def build(technique: str | None, *arguments: str) -> str:
    """Arguments that name files in tests/programs or examples become their paths."""
    paths = {
        path.name: path for folder in (PROGRAMS, HOME / "examples") for path in folder.iterdir()
    }
    output = Path(tempfile.mkdtemp(dir=WORK.name), "program")
    given = [paths.get(argument, argument) for argument in arguments]
    checks = ["-Wall", "-Wextra", "-Werror"]
    result = clang(technique, *checks, *given, "-o", output, *package("--libs"), "-latomic")
    assert result.returncode == 0, result.stderr
    BUILT[str(output)] = f"{technique} {' '.join(arguments)}"
    return str(output)


def library() -> str:
    return build(None, "library.c", "-O2", "-shared", "-fPIC")


def without_keys() -> list[str]:
    return ["env", f"LD_PRELOAD={build(None, 'no_keys.c', '-shared', '-fPIC')}"]


class Case(NamedTuple):
    """A command, and what it must print: text, or the outcome of each attack by its prefix."""

    command: Sequence[str]
    expected: str | dict[str, str]


def cases(technique: str | None, level: str) -> Iterator[Case]:
    """What must hold under every technique, and what happens under none."""
    is_switching = technique in ("keys", "pages", "cipher")
    stopped = "reached" if not technique else "faulted" if is_switching else "stopped"
    write = "reached" if technique == "mask-reads" else stopped
    read = "reached" if technique == "mask-writes" else stopped
    outcomes = {"write": write, "read": read, "update": stopped}
    if is_switching:
        outcomes = {"write_other_operand": "stopped", **outcomes}

    attacks = build(technique, "attacks.c", level)
    yield Case([attacks, "allocated"], outcomes)
    if level == "-O2":
        yield Case([attacks, "global"], outcomes)
        yield Case([attacks, "ordinary"], {"": "reached"})
    if technique in ("mask-reads", "mask-writes"):
        return
    fortify = ["-D_FORTIFY_SOURCE=2"] if level == "-O2" else []
    yield Case([build(technique, "marks.c", "shared.c", level, "-g", *fortify)], "ok\n")
    yield Case([build(technique, "classes.cpp", "-std=c++17", level)], f"write {write}\nempty\n")
    flags = SHADOW_STACK if technique else ()
    returns = build(technique, "returns.c", library(), level, *flags)
    yield Case([returns], {"with_its_copy": write, "in_": "stopped" if technique else "reached"})


class Test(unittest.TestCase):
    def needs(self, flag: str, what: str) -> None:
        """The line is for scripts/skips."""
        if flag not in CPU_FLAGS:
            print(f"\ntest {self.id()} ... ignored, needs {what}", flush=True)
            self.skipTest(what)

    def assert_prints(self, case: Case, output: str) -> None:
        if isinstance(case.expected, str):
            return self.assertEqual(output, case.expected)
        found = dict(line.split(" ", 1) for line in output.splitlines())
        expected = case.expected.items()
        self.assertTrue(found)
        for name, outcome in found.items():
            with self.subTest(name):
                self.assertEqual(outcome, next(it for key, it in expected if name.startswith(key)))

    def assert_all(self, all_cases: Sequence[Case], runner: Sequence[str | Path] = ()) -> None:
        for case in all_cases:
            with self.subTest(built=BUILT.get(case.command[0]), arguments=case.command[1:]):
                result = run(*runner, *case.command)
                self.assertEqual(result.returncode, 0, result.stdout + result.stderr[-500:])
                self.assert_prints(case, result.stdout)

    def assert_stops(self, result: Result, words: str) -> None:
        self.assertEqual(result.returncode, -signal.SIGABRT, result)
        self.assertIn(words, result.stderr)


def at_each_level(technique: str | None) -> list[Case]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        lists = pool.map(lambda level: list(cases(technique, level)), LEVELS)
        return [case for level in lists for case in level]


class Techniques(Test):
    def test_every_attack_works_without_the_pass(self) -> None:
        self.assert_all(at_each_level(None))

    def test_mask(self) -> None:
        self.assert_all(at_each_level("mask"))

    def test_mask_writes(self) -> None:
        self.assert_all(at_each_level("mask-writes"))

    def test_mask_reads(self) -> None:
        self.assert_all(at_each_level("mask-reads"))

    def test_pages(self) -> None:
        self.assert_all(at_each_level("pages"))

    def test_cipher_without_keys(self) -> None:
        self.assert_all(at_each_level("cipher"), without_keys())

    def test_cipher_with_keys(self) -> None:
        self.needs("ospke", "protection keys")
        self.assert_all(at_each_level("cipher"))

    def test_keys(self) -> None:
        self.needs("ospke", "protection keys")
        switching = build("keys", "marks.c", "shared.c", "-mllvm", "-cofferdam-switch-at=calls")
        self.assert_all([*at_each_level("keys"), Case([switching], "ok\n")])

    def test_a_lack_of_keys_names_another_technique(self) -> None:
        program = build("keys", "function_table.c")
        self.assert_stops(run(*without_keys(), program), "-cofferdam-technique=mask")

    def test_avx512(self) -> None:
        self.needs("avx512f", "AVX-512")
        self.assert_all(
            [
                Case([build(technique, "attacks.c", level), "allocated", "avx512"], {"": outcome})
                for technique, outcome in [(None, "reached"), ("mask", "stopped")]
                for level in LEVELS
            ]
        )

    def test_the_cipher_hides_a_word_and_notices_a_change(self) -> None:
        self.assert_stops(run(build("cipher", "edges.c"), "ciphertext"), "tampered")


class Masking(Test):
    def test_a_length_cannot_carry_an_access_into_a_region(self) -> None:
        for name in ("long-copy", "long-array"):
            self.assert_stops(run(build("mask", "edges.c", "-O2"), name), "unmarked write")

    def test_an_index_that_overflows_stays_near_its_checked_base(self) -> None:
        self.assertEqual(run(build("mask", "edges.c", "-O2"), "overflowing-index").returncode, 0)

    def test_other_layouts_work(self) -> None:
        fixed = build("mask", "marks.c", "shared.c", "-O2", "-fno-pie", "-no-pie")
        unlimited = ["sh", "-c", 'ulimit -s "$(ulimit -Hs)" && exec "$0"', fixed]
        self.assert_all([Case([fixed], "ok\n"), Case(unlimited, "ok\n")])

    def test_a_shared_library_can_have_the_global(self) -> None:
        shared = build("mask", "shared.c", "-shared", "-fPIC")
        self.assertEqual(run(build("mask", "marks.c", shared)).stdout, "ok\n")

    def test_a_check_serves_nearby_accesses_until_a_call(self) -> None:
        def checks(body: str) -> int:
            source = f"void g(void); void f(volatile long *p, int i, long j) {{ {body} }}"
            result = clang("mask", "-O2", "-S", "-o-", "-xc", "-", source=source)
            return result.stdout.count("__cofferdam_stop_")

        self.assertEqual(checks("p[0] = 1; if (j) p[9] = p[i];"), 1)
        self.assertEqual(checks("p[0] = 1; p[j] = 1;"), 2)
        self.assertEqual(checks("p[0] = 1; g(); p[1] = 1;"), 2)

    def test_a_loop_is_checked_only_if_it_makes_the_access(self) -> None:
        program = build("mask", "edges.c", "-O2")
        self.assertEqual(run(program, "loop-misses").returncode, 0)
        self.assert_stops(run(program, "loop-hits"), "unmarked write")

    def test_link_time_optimisation_keeps_the_protection(self) -> None:
        attacks = build("mask", "attacks.c", "-O2", "-flto")
        returns = build("mask-writes", "returns.c", library(), "-O2", "-flto", *SHADOW_STACK)
        self.assert_all([Case([attacks], {"": "stopped"}), Case([returns], {"": "stopped"})])

    def test_assembly_that_cannot_be_masked_gets_a_warning(self) -> None:
        store = 'void f(long p) { __asm__("movq $1, (%0)" : : "r"(p)); }'
        for source, warns in [
            (store, True),
            ('void f(char *p, long n) { __asm__ volatile("rep stosb" : "+D"(p), "+c"(n)); }', True),
            ('void f(long *p, long n) { __asm__("btsq %1, %0" : "+m"(*p) : "r"(n)); }', True),
            ('__asm__("f: ret");', True),
            ("void f(long __seg_gs *p) { *p = 1; }", True),
            ('void f(long *p) { __asm__("incq %0" : "+m"(*p)); __asm__("" ::: "memory"); }', False),
            (f"#include <cofferdam_safe_regions.h>\nCOFFERDAM_SAFE_ACCESS {store}", False),
        ]:
            with self.subTest(source):
                result = clang("mask", "-S", "-o-", "-xc", "-", source=source)
                self.assertEqual((result.returncode, "cofferdam:" in result.stderr), (0, warns))


class Marks(Test):
    def test_metadata_marks_an_instruction(self) -> None:
        for technique, end in [("mask", signal.SIGABRT), ("cipher", signal.SIGSEGV)]:
            for level in LEVELS:
                program = build(
                    technique, "metadata.ll", level, "-Wno-unused-command-line-argument"
                )
                self.assertEqual(run(program).returncode, 7)
                self.assertEqual(run(program, "attack").returncode, -end)

    def test_files_share_an_inline_variable(self) -> None:
        other = Path(WORK.name, "other.cpp")
        other.write_text(
            "#include <cofferdam_safe_regions.h>\n#include <unistd.h>\n"
            "inline COFFERDAM_SAFE_GLOBAL int first_process = getpid();\n"
        )
        program = build("mask", str(other), "classes.cpp", "-std=c++17", "-fPIC")
        self.assertEqual(run(program).stdout, "write stopped\nempty\n")

    def test_the_guides_sample_stops_its_stray_write(self) -> None:
        guide = (HOME.parent / "docs/safe-regions.md").read_text()
        sample = Path(WORK.name, "sample.c")
        sample.write_text(guide.split("```c\n")[1].split("```")[0])
        program = build("mask", str(sample), "-O2")
        self.assertEqual(run(program).returncode, 0)
        self.assert_stops(run(program, "x"), "COFFERDAM_SAFE_ACCESS")

    def test_switches_go_where_they_are_asked_for(self) -> None:
        source = """
            #include <stdlib.h>
            #include <unistd.h>
            void f(void g(void)) { g(); free(malloc(1)); close(0); close(1); close(2); }
        """
        counts = {"calls": 7, "indirect": 1, "allocator": 2, "syscalls": 3, "indirect,syscalls": 4}
        for points, count in counts.items():
            flags = ["-mllvm", f"-cofferdam-switch-at={points}", "-S", "-o-", "-xc", "-"]
            self.assertEqual(clang("keys", *flags, source=source).stdout.count("wrpkru"), 2 * count)
        for technique in ("pages", "cipher"):
            program = build(technique, "function_table.c", "-mllvm", "-cofferdam-switch-at=calls")
            self.assertEqual(run(program).stdout, "hello\ngoodbye\n")


class Defences(Test):
    def test_the_examples_are_hijacked_only_without_the_pass(self) -> None:
        for name, output in [
            ("function_table.c", "hello\ngoodbye\n"),
            ("allocator.c", "role: guest\n"),
        ]:
            self.assertIn("HIJACKED", run(build(None, name, "-O2"), "attack").stdout)
            for technique, level in [("mask", "-O0"), ("mask-writes", "-O2"), ("cipher", "-O2")]:
                with self.subTest(name=name, technique=technique):
                    program = build(technique, name, level)
                    self.assertEqual(run(program).stdout, output)
                    attacked = run(program, "attack")
                    self.assertLess(attacked.returncode, 0)
                    self.assertNotIn("HIJACKED", attacked.stdout)

    def test_the_safe_stack_is_protected_and_not_only_hidden(self) -> None:
        def returns(technique: str | None, *flags: str) -> list[str]:
            return [build(technique, "returns.c", library(), *SAFE_STACK, *flags)]

        classes = build("mask", "classes.cpp", "-std=c++17", "-O2", *SAFE_STACK)
        self.assert_all(
            [
                Case(returns(None, "-O2", "hidden_stack.c"), {"": "reached"}),
                Case(returns("mask-writes", "-O2"), {"": "stopped"}),
                Case(returns("mask", "-O0"), {"": "stopped"}),
                Case([build("mask", "marks.c", "shared.c", "-O2", *SAFE_STACK)], "ok\n"),
                Case([classes], "write stopped\nempty\n"),
            ]
        )


class Errors(Test):
    def test_bad_input_names_its_fix(self) -> None:
        for technique, flags, source, fix in [
            ("mask", ["-mllvm", "-cofferdam-switch-at=calls"], "", "-cofferdam-technique=keys"),
            ("mask-reads", SHADOW_STACK, "", "mask-writes"),
            ("pages", SAFE_STACK[:1], "void f(void) {}", "mask-writes"),
            ("mask", [SAFE_STACK[0], "-fstack-protector"], "void f() {}", "-fno-stack-protector"),
            ("mask", ["-flegacy-pass-manager"], "", "remove -flegacy-pass-manager"),
            ("mask", ["-m32"], "", "x86-64"),
            ("mask", [], "COFFERDAM_SAFE_GLOBAL const int key = 1;", "remove const"),
            ("mask", [], "COFFERDAM_SAFE_GLOBAL _Thread_local int key;", "cofferdam_safe_alloc"),
        ]:
            with self.subTest(fix):
                text = f"#include <cofferdam_safe_regions.h>\n{source}"
                result = clang(technique, *flags, "-S", "-o-", "-xc", "-", source=text)
                self.assertEqual(result.returncode, 1)
                self.assertIn(fix, result.stderr)

    def test_a_bad_free_stops_the_process(self) -> None:
        for name in ("free-twice", "free-other"):
            self.assert_stops(run(build("mask", "edges.c", "-O2"), name), "cofferdam_safe_free")

    def test_files_must_agree_on_the_technique(self) -> None:
        shared = build("mask-reads", "shared.c", "-shared", "-fPIC")
        self.assert_stops(run(build("mask", "marks.c", shared)), "the same -cofferdam-technique")

    def test_a_limit_on_address_space_is_named(self) -> None:
        program = build("mask", "edges.c", "-O2")
        self.assert_stops(run("sh", "-c", 'ulimit -v 1000000 && exec "$0"', program), "ulimit -v")
