"""The checks' side of over_read.c, and what they search a server's memory for."""

import re
from pathlib import Path

from servers import Server, output_of, wait_until
from sweeps import Memory


def pieces_of(key: Path) -> list[bytes]:
    """Parts of each secret number in either byte order, and of the file's text."""
    text = output_of("openssl", "pkey", "-in", key, "-text", "-noout")
    numbers = re.findall(r"^(?:priv|privateExponent|prime\d|exponent\d):\n((?: .*\n)+)", text, re.M)
    middles = [bytes.fromhex(re.sub(r"[:\s]", "", number))[8:24] for number in numbers]
    lines = key.read_bytes().splitlines()
    # The first lines of an RSA key are public, and so is the end of an EC key.
    line = lines[-5] if len(lines) > 10 else lines[1][-16:]
    return [*middles, *(middle[::-1] for middle in middles), line]


class OverRead:
    def __init__(self, built: Path, folder: Path) -> None:
        self.library, self.dump = built / "over_read.so", folder / "dumps/memory"
        # A worker may have dropped root.
        self.dump.parent.mkdir(exist_ok=True)
        self.dump.parent.chmod(0o777)

    def env(self, *preloads: Path) -> dict[str, str]:
        libraries = ":".join(map(str, [self.library, *preloads]))
        return {"LD_PRELOAD": libraries, "OVER_READ": str(self.dump)}

    def memory_of(self, server: Server) -> bytes:
        """All that the thread which accepts its connections can read."""
        self.dump.unlink(missing_ok=True)
        self.dump.with_suffix(".wanted").touch()
        with server.connect() as client:
            # Apache has the kernel hold a connection back until it sends something.
            client.sendall(b"\x16")
            wait_until(self.dump.exists, "the over-read")
        return Memory(self.dump.read_bytes()).bytes

    def finds(self, server: Server, pieces: list[bytes]) -> bool:
        memory = self.memory_of(server)
        return any(piece in memory for piece in pieces)
