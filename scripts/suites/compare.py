"""Compares outcomes under `cofferdam run` with native ones. `run` says how to use it."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

COFFERDAM = sys.argv[1]
TESTS = Path("/usr/lib/python3.11/test")
OUTCOMES = Path(__file__).resolve().with_name("outcomes.py")

# As root, the tests would change files that are not theirs.
USER = 65534 if os.geteuid() == 0 else None

# They are about processes, the network, terminals or Python's own build.
LEFT_OUT = re.compile(
    "async(io|hat|ore)|socket|ssl|http|urllib|xmlrpc|smtp|ftp|imap|pop|nntp|telnet|wsgi|cgi|robot|"
    "logging|select|poll|multiprocessing|concurrent|subprocess|fork|wait|pty|ioctl|signal|eintr|"
    "cmd_line|embed|regrtest|venv|tools|gdb|compileall|faulthandler|idle|tk|ttk|tix|curses|2to3|"
    "distutils|ensurepip|cppext|test_(all|io|weakref|thread|threading|pydoc|tokenize|site|repl|queue)$|___all"
)

# What a domain refuses on purpose, by how a test fails for want of it.
ON_PURPOSE = {
    "starts a process": r"fork|[sS]pawn|os\.system|subprocess|popen|test_(pipes|mailcap|uuid)|"
    r"TestTool|find_library|find (libc|C library)|lib_gl",
    "uses the network": r"socket\.py|socket\.socket|AF_UNIX|[uU]nix (socket|bind)|IPv6",
    "uses a terminal, or hidden files": r"/proc|/dev/|/etc/|/sys/|/var/|[pt]ty|os\.sep",
    "changes ids or priorities": r"set(re|res|e)?[ug]id|ISGID|[pP]riority|sched_|groups",
    "uses a call that is not offered": r"Errno (38|95)|xattr|extended attr|sendfile|memfd|pidfd|"
    r"splice|itimer|HIPRI|test_fcntl_64_bit",
    "maps 4 GiB, or shared code": r"LargeMmapTests|MmapTests.test_access_parameter",
}


def kind_of(failure: str) -> str:
    kinds = (kind for kind, pattern in ON_PURPOSE.items() if re.search(pattern, failure))
    kind = next(kinds, "unexplained")
    if kind == "unexplained":
        lines = failure.splitlines()
        print(f"{lines[0]}: {' | '.join(lines[1:][-4:])[-400:]}", flush=True)
    return kind


def python_outcomes(module: str, is_confined: bool) -> tuple[set[str], dict[str, str]] | str:
    """Those that pass and the reason for each other, or why there are no outcomes at all."""
    with tempfile.TemporaryDirectory() as folder:
        script = shutil.copy(OUTCOMES, folder)
        os.chown(folder, USER or -1, -1)
        grants = ["--read", "/usr", "--read", "/etc", "--write", folder]
        variables = {"TMPDIR": folder, "HOME": folder, "LANG": "C.UTF-8"}
        confinement = [COFFERDAM, "run", *grants, *(f"--env={name}" for name in variables), "--"]
        limit = ["timeout", "--kill-after=5", "200" if is_confined else "30"]
        command = [
            *limit,
            *confinement * is_confined,
            "/usr/bin/python3",
            script,
            module,
            "outcomes",
        ]
        ended = subprocess.run(
            command, cwd=folder, env=variables, input=b"", capture_output=True, user=USER
        )
        if not (file := Path(folder) / "outcomes").exists():
            return f"status {ended.returncode}: {ended.stderr.decode(errors='replace')}"
        outcomes = json.loads(file.read_text())
    return set(outcomes["passed"]), outcomes["others"]


def compare_module(module: str) -> Counter[str]:
    if isinstance(native := python_outcomes(module, False), str):
        print(f"{module} does not finish natively: {native.splitlines()[-1][:100]}", flush=True)
        return Counter({"modules that do not finish natively": 1})
    if isinstance(confined := python_outcomes(module, True), str):
        return Counter({"modules": 1, kind_of(f"{module}\n{confined}"): len(native[0])})
    counts = Counter({"modules": 1, "pass in both": len(native[0] & confined[0])})
    for test in sorted(native[0] - confined[0]):
        # If it has not run, its class or its module has failed to start.
        why = confined[1].get(test) or " ".join(confined[1].values())
        counts[kind_of(f"{test}\n{why}")] += 1
    return counts


def python(*modules: str) -> bool:
    everything = sorted(path.name.removesuffix(".py") for path in TESTS.glob("test_*"))
    chosen = modules or [
        name for name in everything if "." not in name and not LEFT_OUT.search(name)
    ]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        counts = sum(threads.map(compare_module, chosen), Counter())
    print(dict(counts))
    return not counts["unexplained"]


def openssl() -> bool:
    def run(words: list[str], *confinement: str) -> tuple[int, bytes]:
        command = [*confinement, "/usr/bin/openssl", *words]
        ended = subprocess.run(command, cwd=folder, input=data, capture_output=True)
        return ended.returncode, ended.stdout

    def names(*words: str) -> list[str]:
        return re.findall(r"(?<=\s)-[\w-]+", run([*words, "-list"])[1].decode())

    data, providers = bytes(range(256)) * 1000, ["-provider", "default", "-provider", "legacy"]
    with tempfile.TemporaryDirectory() as folder:
        jobs = [["dgst", *providers, name] for name in names("dgst")]
        jobs += [
            ["enc", *providers, name, "-k", "key", "-pbkdf2", "-iter", "9", "-nosalt"]
            for name in names("enc")
        ]
        Path(folder, "digest").write_bytes(data[:32])
        for kind in ("RSA", "ED25519", "ED448", "X25519", "X448", "P-256", "P-384", "P-521"):
            curve = ["EC", "-pkeyopt", f"group:{kind}"] if kind[0] == "P" else [kind]
            run(["genpkey", "-out", kind, "-algorithm", *curve])
            run(["pkey", "-in", kind, "-pubout", "-out", f"{kind}.pub"])
            action = (
                ["-derive", "-peerkey", f"{kind}.pub"]
                if kind[0] in "XP"
                else ["-sign", "-rawin", "-in", "digest"]
            )
            jobs.append(["pkeyutl", "-inkey", kind, *action])
        confinement = [
            COFFERDAM,
            "run",
            "--read",
            "/usr",
            "--read",
            "/etc/ssl",
            "--read",
            folder,
            "--",
        ]
        # Some key wraps pick a random IV, so no two runs agree.
        repeatable = [job for job in jobs if run(job) == run(job)]
        outcomes = [(job, run(job), run(job, *confinement)) for job in repeatable]
    different = [job for job, native, confined in outcomes if native != confined]
    working = sum(native[0] == 0 for _, native, _ in outcomes)
    print(f"{len(jobs)} algorithms, of which {working} work repeatably. These differ: {different}")
    return working > 0 and not different


def instructions() -> bool:
    def check(library: Path) -> bytes:
        return subprocess.run([COFFERDAM, "check", "--json", library], capture_output=True).stdout

    paths = Path(f"/usr/lib/{os.uname().machine}-linux-gnu").glob("*.so*")
    libraries = sorted({path.resolve() for path in paths if path.is_file()})
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        reports = [json.loads(text) for text in threads.map(check, libraries)]
    users = defaultdict(set)
    for file in (file for report in reports for file in report["files"]):
        for instruction in file["refused_instructions"]:
            users[instruction["name"]].add(Path(file["path"]).name)
    for name, files in sorted(users.items()):
        print(f"{name}: {' '.join(sorted(files))}")
    for report in reports:
        if not report["loads"]:
            print(f"{report['library']}: {report['error']['message']}")
    print(f"{sum(report['loads'] for report in reports)} of {len(reports)} files load")
    return True


if __name__ == "__main__":
    suite, *arguments = sys.argv[2:]
    sys.exit(not globals()[suite](*arguments))
