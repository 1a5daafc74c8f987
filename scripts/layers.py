#!/usr/bin/env python3
"""Fails if an import goes against the layers that docs/architecture.md draws."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# What each crate may depend on. All may use cofferdam-options, and tests may use anything.
CRATES = {
    "cofferdam-bench": "cofferdam testkit translate",
    "cofferdam-examples": "cofferdam",
    "cofferdam-testkit": "cofferdam testkit-macros",
    "cofferdam-c": "cofferdam",
    "cofferdam-cli": "cofferdam bindgen translate",
    "cofferdam-python": "cofferdam",
    "cofferdam": "macros runtime vault os",
    "cofferdam-runtime": "translate verify os",
    "cofferdam-vault": "os",
}

# A module may import those after it.
MODULES = {
    "cofferdam": (
        "embed, metrics → sandbox → pool → domain, program → image → region → value → guest → sys"
    ),
    "cofferdam-runtime": "monitor → loader → engine → memory → report → elf → policy → disk → arch",
}

# Modules that nothing imports, and that may import any other.
OUTSIDE = {"fuzz", "guide", "lib"}


def wrong_dependencies() -> Iterator[str]:
    command = ["cargo", "metadata", "--no-deps", "--offline", "--format-version=1"]
    for package in json.loads(subprocess.check_output(command, cwd=ROOT))["packages"]:
        allowed = ["options", *CRATES.get(package["name"], "").split()]
        for dependency in package["dependencies"]:
            is_checked = "path" in dependency and dependency["kind"] != "dev"
            if is_checked and dependency["name"].removeprefix("cofferdam-") not in allowed:
                yield f"{package['name']} depends on {dependency['name']}"


def code_of(file: Path) -> str:
    """Without comments, whose links may point anywhere, and without the tests at its end."""
    code = re.sub(r"//.*", "", file.read_text(encoding="utf-8"))
    return re.split(r"#\[cfg\(test\)\]\s*mod \w+ \{", code)[0]


def first_names(code: str, prefix: str) -> Iterator[str]:
    """The name after `prefix` in each path, or each name in the group that follows it."""
    for match in re.finditer(rf"(?<![\w:$]){prefix}(?:(\w+)|(\{{[^;]*))", code):
        if match[1]:
            yield match[1]
            continue
        group = match[2][1:]
        while (flatter := re.sub(r"\{[^{}]*\}", "", group)) != group:
            group = flatter
        yield from re.findall(r"(?:^|,)\s*(\w+)", group)


def wrong_imports(crate: str, order: str) -> Iterator[str]:
    source = ROOT / "crates" / crate / "src"
    rank = {name: at for at, layer in enumerate(order.split(" → ")) for name in layer.split(", ")}
    # A name that the crate's root exports counts as the module that it comes from.
    home = {name: name for name in rank} | {"dynamic": "value"}
    for module in rank:
        home |= dict.fromkeys(first_names(code_of(source / "lib.rs"), f"{module}::"), module)

    for file in sorted(source.rglob("*.rs")):
        parts = [part for part in file.relative_to(source).with_suffix("").parts if part != "mod"]
        if parts[0] in OUTSIDE or "tests" in parts:
            continue
        if parts[0] not in rank:
            yield f"{file.relative_to(ROOT)} is in no layer"
            continue
        names = first_names(code_of(file), f"(?:crate::|{'super::' * len(parts)})")
        for module in sorted({home[name] for name in names if name in home} - {parts[0]}):
            if rank[module] <= rank[parts[0]]:
                yield f"{file.relative_to(ROOT)} imports {module}"


def misplaced_unsafe() -> Iterator[str]:
    for file in sorted([*ROOT.glob("crates/*/src/**/*.rs"), *ROOT.glob("python/src/**/*.rs")]):
        path = file.relative_to(ROOT)
        homes = {"sys", "tests", "cofferdam-os", "cofferdam-bench", "cofferdam-testkit"}
        is_allowed = homes.intersection(path.with_suffix("").parts)
        # PyO3 wants a class's buffer methods, which are unsafe by their signature, beside the rest.
        is_buffer = "fn __getbuffer__" in (code := code_of(file))
        if not (is_allowed or is_buffer) and re.search(r"(allow|expect)\([^)]*unsafe_code", code):
            yield f"{path} allows unsafe code outside a `sys` module"


def cells_that_a_fork_can_break() -> Iterator[str]:
    for file in sorted(ROOT.glob("crates/*/src/**/*.rs")):
        path = file.relative_to(ROOT)
        exempt = {"fork", "tests", "cofferdam-bench", "cofferdam-testkit", "cofferdam-cli"}
        uses_std = re.search(r"std::sync::(\{[^;]*)?\b(Once|OnceLock|LazyLock)\b", code_of(file))
        if uses_std and not exempt.intersection(path.with_suffix("").parts):
            yield f"{path} has a lazy cell that can hang a forked child: use cofferdam_os::fork's"


def main() -> None:
    faults = [*wrong_dependencies(), *misplaced_unsafe(), *cells_that_a_fork_can_break()]
    drawing = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    for crate, order in MODULES.items():
        faults += wrong_imports(crate, order)
        if order not in drawing:
            faults.append(f"docs/architecture.md does not draw {order}")
    if faults:
        sys.exit("\n".join([*faults, "Imports go one way: move the shared item to a lower layer."]))


if __name__ == "__main__":
    main()
