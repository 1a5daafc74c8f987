"""Checks the libsodium libraries with Debian's own programs. `run` builds them, and calls this."""

import base64
import hashlib
import os
import resource
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from signal import SIGABRT, SIGSEGV

from servers import LOOPBACK, free_port, passed, serving
from sweeps import TECHNIQUES, Sweeper

Env = dict[str, str]

ENDINGS = {
    "sizes": 0,
    "forks": 0,
    "hashes": 0,
    "unlocked_then_reused": 0,
    "read_readonly": 0,
    "overrun": -SIGSEGV,
    "read_closed": -SIGSEGV,
    "hash_closed": -SIGSEGV,
    "write_readonly": -SIGSEGV,
    "read_freed": -SIGSEGV,
}
# Under keys, rights belong to a thread.
OF_THE_PROCESS = {
    "threads": 0,
    "at_exit": 0,
    "main_ends_first": 0,
    "read_closed_elsewhere": -SIGSEGV,
}


def run(*command: object, env: Env, stdin: bytes = b"") -> "subprocess.CompletedProcess[bytes]":
    words = list(map(str, command))
    return subprocess.run(
        words, env=os.environ | env, input=stdin, capture_output=True, timeout=600
    )


def expect(status: int, *command: object, env: Env, says: str = "", stdin: bytes = b"") -> None:
    ended = run(*command, env=env, stdin=stdin)
    assert ended.returncode == status and says.encode() in ended.stderr, (env, ended)


def check_cases(built: Path, env: Env) -> None:
    cases, is_keyed = built / "cases", env["COFFERDAM_TECHNIQUE"] == "keys"
    plain, strict = built / "cofferdam-sodium", built / "cofferdam-sodium-strict"
    for case, status in (ENDINGS if is_keyed else ENDINGS | OF_THE_PROCESS).items():
        expect(status, cases, case, env={})
        expect(status, plain, cases, case, env=env, says='"sodium_malloc"' * (status != 0))
    if is_keyed:
        expect(-SIGABRT, plain, cases, "read_closed_elsewhere", env=env, says="unset COFFERDAM_")
    expect(-SIGABRT, plain, cases, "underrun", env=env, says="overwritten")
    expect(-SIGABRT, plain, cases, "free_twice", env=env, says="already freed")
    expect(0, strict, cases, "hashes", env=env)
    for case in "read_readonly", "hash_closed":
        expect(-SIGSEGV, strict, cases, case, env=env, says="touched while closed")
    passed(f"guarded memory behaves as libsodium's own, with {env}")


def check_refusals(built: Path, folder: Path) -> None:
    plain = built / "cofferdam-sodium"
    for technique, says in {"cipher": "pages or keys", "glass": "no technique is called"}.items():
        expect(
            1, plain, built / "cases", "sizes", env={"COFFERDAM_TECHNIQUE": technique}, says=says
        )
    expect(125, plain, built / "absent", env={}, says="there is no program")
    (privileged := folder / "privileged").touch()
    privileged.chmod(0o4700)
    expect(125, plain, privileged, env={}, says="run a plain copy")
    # Root may lock any amount, unless it gives that up.
    ordinary = ["setpriv", "--bounding-set=-ipc_lock"] * (os.geteuid() == 0)
    unlockable = [*ordinary, "prlimit", "--memlock=0", plain, built / "cases", "sizes"]
    expect(1, *unlockable, env={}, says="ulimit -l")
    expect(0, *unlockable, env={"COFFERDAM_ALLOW_SWAP": "1"})
    passed("what cannot be protected is refused")


def check_leak(built: Path, sweeper: Sweeper, env: Env) -> None:
    def is_found(*launcher: Path) -> bool:
        key, command = os.urandom(32), [*launcher, built / "cases", "leak"]
        memory = sweeper.after(lambda: expect(0, *command, env=env | sweeper.env, stdin=key))
        return key[:16] in memory or key[16:] in memory

    # The second shows that the over-read can see into a vault that is open.
    assert is_found() and is_found(built / "cofferdam-sodium")
    assert not is_found(built / "cofferdam-sodium-strict")
    passed(f"an over-read finds a read-only key, unless the library is strict, with {env}")


def check_minisign(built: Path, folder: Path, sweeper: Sweeper, env: Env, password: bytes) -> None:
    key, public, fifo, other = (folder / name for name in ["key", "public", "fifo", "other"])
    ours, typed = built / "cofferdam-minisign", password + b"\n"
    options = [] if password else ["-W"]
    command = [ours, "minisign", "-G", "-f", *options, "-s", key, "-p", public]
    expect(0, *command, env=env, stdin=typed * 2)
    text = key.read_bytes().splitlines()[1]
    record = base64.b64decode(text)
    seed = record[62:94]
    if password:
        # These are the parameters that libsodium derives from minisign's limits.
        pad = hashlib.scrypt(password, salt=record[6:38], n=1 << 20, r=8, p=1, maxmem=2**31 - 1)
        seed = bytes(left ^ right for left, right in zip(seed, pad[8:40], strict=True))
    secrets = [seed, hashlib.sha512(seed).digest()[1:31], password or text[88:120]]
    other.write_bytes(b"first")

    def sign(*launcher: Path) -> tuple[list[bool], bytes]:
        """The over-read comes after one signature, while it reads the next file."""
        fifo.unlink(missing_ok=True)
        os.mkfifo(fifo)
        command = [*launcher, "minisign", "-S", "-s", key, "-t", "note", "-m", other, fifo]
        with subprocess.Popen(
            command,
            env=os.environ | env | sweeper.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
        ) as signer:
            assert signer.stdin
            signer.stdin.write(typed)
            signer.stdin.flush()
            with fifo.open("wb") as message:
                memory = sweeper.of(signer.pid)
                message.write(b"second")
        assert signer.returncode == 0
        signatures = b"".join(Path(f"{path}.minisig").read_bytes() for path in [other, fifo])
        return [secret in memory for secret in secrets], signatures

    (found, expected), (found_in_ours, signatures) = sign(), sign(ours)
    assert found[0] and not any(found_in_ours), (found, found_in_ours)
    assert signatures == expected
    expect(0, ours, "minisign", "-V", "-p", public, "-m", other, env=env)
    if not password:
        expect(0, ours, "minisign", "-S", "-l", "-s", key, "-m", other, env=env)
        expect(0, ours, "minisign", "-R", "-f", "-s", key, "-p", public, env=env)
        expect(0, "minisign", "-V", "-p", public, "-m", other, env={})
    passed(f"minisign signs alike, and an over-read misses its key, with {env}, {password=}")


def cookie_from(port: int) -> bytes:
    question = struct.pack(">6H", 1, 0, 1, 0, 0, 1) + b"\x04test\0" + struct.pack(">2H", 1, 1)
    option = b"\0" + struct.pack(">2HI3H", 41, 1232, 0, 12, 10, 8) + b"client's"
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.settimeout(30)
        client.sendto(question + option, (LOOPBACK, port))
        cookie = client.recv(1232).partition(b"client's")[2][:8]
    assert len(cookie) == 8
    return cookie


def check_gdnsd(built: Path, folder: Path, sweeper: Sweeper, env: Env) -> None:
    """gdnsd derives a key for each hour's DNS cookies, and leaves it read-only."""
    primary, hour = os.urandom(32), int(time.time()) // 3600
    salt = hour.to_bytes(8, "little")
    hourly = hashlib.blake2b(digest_size=16, key=primary, salt=salt, person=b"gdnsCKDF").digest()
    (folder / "cookie.key").write_bytes(primary)
    (folder / "zones").mkdir(exist_ok=True)

    def serve(*launcher: Path) -> tuple[bool, bytes]:
        port = free_port()
        (folder / "config").write_text(f"""options => {{
            listen => "{LOOPBACK}:{port}", cookie_key_file => "{folder}/cookie.key",
            run_dir => "{folder}/run", state_dir => "{folder}/state"
        }}""")
        command = [*launcher, built / "gdnsd", "-c", folder, "start"]
        with serving(command, port, folder / "gdnsd.log", env | sweeper.env) as server:
            cookie = cookie_from(port)
            memory = sweeper.of(server.process.pid)
            return hourly in memory or primary in memory, cookie

    (is_found, expected), ours = serve(), serve(built / "cofferdam-sodium-strict")
    if hour != int(time.time()) // 3600:
        return check_gdnsd(built, folder, sweeper, env)
    assert is_found and ours == (False, expected), (is_found, expected, ours)
    passed(f"gdnsd gives the same cookie, and an over-read misses its keys, with {env}")


def check_many(built: Path, env: Env) -> None:
    """libsodium's own take four mappings each."""
    count = max(100_000, int(Path("/proc/sys/vm/max_map_count").read_text()) // 3)
    assert run(built / "cases", "many", count, env={}).returncode != 0
    expect(0, built / "cofferdam-sodium", built / "cases", "many", count, env=env)
    passed(f"{count} allocations, which is more than libsodium can make, with {env}")


def main(built: Path, is_full: bool) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sweeper = Sweeper(built, folder)
        check_refusals(built, folder)
        for technique in TECHNIQUES:
            env = {"COFFERDAM_TECHNIQUE": technique}
            check_cases(built, env)
            check_leak(built, sweeper, env)
            check_minisign(built, folder, sweeper, env, b"")
            if is_full:
                check_gdnsd(built, folder, sweeper, env)
                check_many(built, env)
        if is_full:
            check_minisign(built, folder, sweeper, {}, b"a password that takes 1 GiB to try")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] == "--full")
