"""Secrets that the rest of the process cannot read."""

import contextlib
import os
from collections.abc import Iterator
from typing import Never, Self

from . import _host, _native
from ._errors import Unsupported
from ._options import Path


class Vault:
    """Bytes that are closed except inside `with vault.read()` or `with vault.write()`.

    Touching them at any other time stops the process. A scope belongs to its thread, so do not
    `await` inside one. Whatever is copied out, as by `bytes(view)`, is ordinary memory.

    Args:
        size: Bytes, or text such as "4K". They start as zeros.
        name: What messages call it.
        technique: "auto", "keys", "pages" or "cipher".
        integrity_only: Lets the whole process read it. Writing still takes a scope.
        allow_swap: Goes on if its memory cannot be locked, which is otherwise an error.
    """

    __module__ = "cofferdam"

    def __init__(
        self,
        size: int | str,
        *,
        name: str = "secret",
        technique: str = "auto",
        integrity_only: bool = False,
        allow_swap: bool = False,
    ) -> None:
        _host.follow_faulthandler()
        self.name = name
        self._vault = _native.Vault(name, size, None, technique, integrity_only, allow_swap)

    @classmethod
    def from_file(cls, path: Path, *, technique: str = "auto", allow_swap: bool = False) -> Self:
        """A file's contents, which pass through no other memory of the process."""
        _host.follow_faulthandler()
        vault = cls.__new__(cls)
        path = os.fsdecode(path)
        vault.name = os.path.basename(path).encode(errors="replace")[:255].decode(errors="ignore")
        vault._vault = _native.Vault(vault.name, 0, path, technique, False, allow_swap)
        return vault

    @property
    def technique(self) -> str:
        return self._vault.technique

    def read(self) -> contextlib.AbstractContextManager[memoryview]:
        return self._scope(is_writable=False)

    def write(self) -> contextlib.AbstractContextManager[memoryview]:
        return self._scope(is_writable=True)

    @contextlib.contextmanager
    def _scope(self, is_writable: bool) -> Iterator[memoryview]:
        scope = self._vault.open(is_writable)
        try:
            view = memoryview(scope)
            try:
                yield view
            finally:
                with contextlib.suppress(BufferError):
                    view.release()
        finally:
            is_still_viewed = scope.close()
        if is_still_viewed:
            raise BufferError(
                f"a view of the vault {self.name!r} has outlived its scope, and using it would "
                "stop the process: delete each slice or array before the scope ends"
            )

    def __len__(self) -> int:
        return len(self._vault)

    def __reduce__(self) -> Never:
        raise Unsupported("a vault cannot be pickled or copied, since that would expose it")

    def __repr__(self) -> str:
        return f"<cofferdam.Vault {self.name!r} of {len(self)} bytes>"
