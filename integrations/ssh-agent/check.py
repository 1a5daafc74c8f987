"""Checks the agent with Debian's own clients. `run` builds it, and calls this."""

import base64
import hashlib
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from agents import KINDS, SIGNED, ask, client, make_key, reply, signing_request, start, string
from servers import Server, passed
from sweeps import TECHNIQUES, Memory, Sweeper

FAILURE, SUCCESS, LIST, ADD, LOCK, UNLOCK = b"\x05", b"\x06", b"\x0b", b"\x11", b"\x16", b"\x17"
# Of the strings that make up a key: how many there are, and which are secret.
FIELDS = {"ed25519": (3, [2]), "ecdsa": (4, [3]), "rsa": (7, [3, 4, 5, 6])}


def strings(data: bytes, count: int) -> list[bytes]:
    found = []
    for _ in range(count):
        end = 4 + int.from_bytes(data[:4], "big")
        found.append(data[4:end])
        data = data[end:]
    return found


def fields_of(key: Path) -> list[bytes]:
    file = base64.b64decode("".join(key.read_text().splitlines()[1:-1]))
    private = strings(file.partition(b"\0\0\0\0\0\0\0\1")[2], 2)[1]
    return strings(private[8:], FIELDS[key.name][0])


def pieces_of(key: Path) -> list[bytes]:
    """Parts of each secret number in either byte order, and of what Ed25519 derives from it."""
    numbers = [fields_of(key)[index] for index in FIELDS[key.name][1]]
    numbers.append(hashlib.sha512(numbers[0][:32]).digest())
    pieces = [number[start : start + 12] for number in numbers for start in (2, 18)]
    return pieces + [piece[::-1] for piece in pieces]


def unshielded(memory: Memory) -> bytes:
    """OpenSSH encrypts an idle key under a hash of 16 KiB, which an over-read gets as well."""
    found = b""
    for match in re.finditer(rb"(?s).{6}\0\0..\0{6}.{6}\0\0\0\x40\0{6}", memory.bytes):
        shielded, length, prekey, prekey_length = struct.unpack("<4Q", match[0])
        hashed = hashlib.sha512(memory.at(prekey, prekey_length)).hexdigest()
        command = ["openssl", "enc", "-aes-256-ctr", "-K", hashed[:64], "-iv", hashed[64:96]]
        found += subprocess.check_output(command, input=memory.at(shielded, length))
    return found


def found_in(memory: Memory, keys: list[Path]) -> list[str]:
    everything = memory.bytes + unshielded(memory)
    return [key.name for key in keys if any(piece in everything for piece in pieces_of(key))]


def succeeds(agent: Server, *command: object) -> bytes:
    ended = client(agent, *command)
    assert ended.returncode == 0, (ended, agent.log.read_text())
    return ended.stdout


def adding(key: Path) -> bytes:
    return ADD + b"".join(map(string, [*fields_of(key), b"comment"]))


def over_reads(agent: Server, sweeper: Sweeper, keys: list[Path]) -> list[list[str]]:
    """What is found after adding, on a connection that stays open, and after each signature."""
    results = []
    with agent.connect() as connection:
        for key in keys:
            assert ask(connection, adding(key)) == SUCCESS, agent.log.read_text()
            results.append(found_in(sweeper.of(agent.process.pid), [key]))
        for key in keys:
            assert ask(connection, signing_request(key.with_suffix(".pub"))).startswith(SIGNED)
            results.append(found_in(sweeper.of(agent.process.pid), [key]))
    return results


def conversation(agent: Server, keys: list[Path]) -> list[bytes]:
    """The replies that do not depend on chance."""
    ed25519, _, rsa = keys
    signing = [signing_request(key.with_suffix(".pub")) for key in (ed25519, rsa)]
    password = string(b"password")
    requests = [
        *(*signing, *map(adding, keys), *map(adding, keys), LIST, *signing),
        *(adding(rsa)[:-100], adding(ed25519)[:-5], adding(ed25519) + b"\x7f", ADD, LIST),
        *(LOCK + password, *signing, adding(rsa), UNLOCK + password, *signing),
    ]
    with agent.connect() as connection:
        # All at once, so that reads end in the middle of keys.
        connection.sendall(b"".join(map(string, requests)))
        return [reply(connection) for _ in requests]


def check_clients(agent: Server, keys: list[Path]) -> None:
    succeeds(agent, "ssh-add", "-D")
    for key in keys:
        succeeds(agent, "ssh-add", "-t", "1h", key)
        # This asks for a signature, and verifies it.
        succeeds(agent, "ssh-add", "-T", f"{key}.pub", f"{key}-cert.pub")
    assert len(succeeds(agent, "ssh-add", "-l").splitlines()) == 2 * len(keys)
    succeeds(agent, "ssh-add", "-d", keys[0])
    assert client(agent, "ssh-add", "-T", f"{keys[0]}.pub").returncode == 1
    succeeds(agent, "ssh-add", "-c", keys[0])
    succeeds(agent, "ssh-add", "-T", f"{keys[0]}.pub", f"{keys[1]}.pub")


def main(built: Path, folder: Path) -> None:
    keys, sweeper = [make_key(folder, kind) for kind in KINDS], Sweeper(built, folder)
    certifying = ["ssh-keygen", "-q", "-s", keys[0], "-I", "name", *(f"{key}.pub" for key in keys)]
    subprocess.run(certifying, check=True)
    with start(built / "unprotected", folder, sweeper.env) as agent:
        expected = conversation(agent, keys)
        assert expected[0] == FAILURE and expected[-1].startswith(SIGNED)
        assert over_reads(agent, sweeper, keys) == [[key.name] for key in keys] * 2
    passed("an over-read finds each key in the ordinary agent")

    # A key that wants confirmation makes the agent fork.
    confirming = {"SSH_ASKPASS": "/bin/true", "SSH_ASKPASS_REQUIRE": "force", "DISPLAY": "none"}
    for technique in TECHNIQUES:
        env = sweeper.env | confirming | {"COFFERDAM_TECHNIQUE": technique}
        with start(built / "protected", folder, env) as agent:
            assert conversation(agent, keys) == expected, agent.log.read_text()
            assert not any(found := over_reads(agent, sweeper, keys)), found
            check_clients(agent, keys)
            assert not (left := found_in(sweeper.of(agent.process.pid), keys)), left
        passed(f"under {technique}, the agent answers alike, and an over-read finds no key")

    with start(
        built / "protected", folder, sweeper.env | {"COFFERDAM_TECHNIQUE": "glass"}
    ) as agent:
        with agent.connect() as connection:
            assert ask(connection, adding(keys[0])) == FAILURE
            assert not found_in(sweeper.of(agent.process.pid), keys)
        assert "no technique is called" in agent.log.read_text()
    passed("a key that cannot have a vault is refused")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]), Path(name))
