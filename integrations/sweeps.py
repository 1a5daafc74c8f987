"""The checks' side of sweep.c, which plays an over-read of a whole process."""

import os
import signal
from collections.abc import Callable
from pathlib import Path

from servers import wait_until

PAGE = 4096
HAS_KEYS = "ospke" in Path("/proc/cpuinfo").read_text().split()
TECHNIQUES = ["pages", "keys"] if HAS_KEYS else ["pages"]


class Memory:
    """All that the over-read could read."""

    def __init__(self, dump: bytes) -> None:
        starts = range(0, len(dump), 8 + PAGE)
        self.bytes = b"".join(dump[start + 8 : start + 8 + PAGE] for start in starts)
        self.offsets = {
            int.from_bytes(dump[start : start + 8], "little"): index * PAGE
            for index, start in enumerate(starts)
        }
        assert b"OVER_READ=" in self.bytes, "it must at least find the environment"

    def __contains__(self, secret: bytes) -> bool:
        return secret in self.bytes

    def at(self, address: int, length: int) -> bytes:
        offset = self.offsets.get(address - address % PAGE)
        return b"" if offset is None else self.bytes[offset + address % PAGE :][:length]


class Sweeper:
    def __init__(self, built: Path, folder: Path) -> None:
        self.dump = folder / "memory"
        self.env = {"LD_PRELOAD": str(built / "sweep.so"), "OVER_READ": str(self.dump)}

    def after(self, trigger: Callable[[], object]) -> Memory:
        self.dump.unlink(missing_ok=True)
        trigger()
        wait_until(self.dump.exists, "the over-read")
        return Memory(self.dump.read_bytes())

    def of(self, pid: int) -> Memory:
        return self.after(lambda: os.kill(pid, signal.SIGRTMAX))
