"""Compares outcomes under `cofferdam run` with native ones. `run` says how to use it."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

COFFERDAM = sys.argv[1]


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
