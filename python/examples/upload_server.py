"""A web service that makes thumbnails with Pillow, and outlives what an upload does to it.

    python upload_server.py 8000
    curl --data-binary @photo.jpg localhost:8000 >small.png

With --with-bugs, an upload that starts with CRASH or SPIN reaches a decoder that does just that.
"""

import argparse
import ctypes
import io
import logging
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import IO

from PIL import Image, ImageFile

import cofferdam

MAX_UPLOAD = 20 << 20


def thumbnail(upload: bytes) -> bytes:
    with Image.open(io.BytesIO(upload)) as image:
        image.thumbnail((128, 128))
        image.save(small := io.BytesIO(), "PNG")
    return small.getvalue()


def add_buggy_decoder() -> None:
    """Stands in for the flaws in a native decoder that nobody has found yet."""
    Image.preinit()

    def decode(file: IO[bytes], _name: str | bytes) -> ImageFile.ImageFile:
        is_crash = file.read(5) == b"CRASH"
        while True:
            if is_crash:
                ctypes.memset(8, 0, 1)

    Image.register_open("BUGGY", decode, lambda start: start.startswith((b"CRASH", b"SPIN")))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("port", type=int)
    parser.add_argument("--timeout", default="2s")
    parser.add_argument("--memory", default="256M")
    parser.add_argument("--with-bugs", action="store_true")
    args = parser.parse_args()

    isolated = cofferdam.isolate(
        thumbnail,
        timeout=args.timeout,
        memory=args.memory,
        init=add_buggy_decoder if args.with_bugs else Image.preinit,
    )
    cofferdam.prepare(isolated)

    class Handler(BaseHTTPRequestHandler):
        timeout = 60

        def do_POST(self) -> None:
            length = self.headers.get("Content-Length", "")
            if not length.isdecimal() or len(length) > 9 or int(length) > MAX_UPLOAD:
                return self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
            upload = self.rfile.read(int(length))
            try:
                small = isolated(upload)
            except cofferdam.Error as error:
                # The details are for the log. They would help whoever sent the upload.
                logging.error("%s: %s", type(error).__name__, error)
                return self.send_error(HTTPStatus.UNPROCESSABLE_ENTITY)
            except Exception:
                return self.send_error(HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "image/png")
            self.send_header("Content-Length", str(len(small)))
            self.end_headers()
            self.wfile.write(small)

    with ThreadingHTTPServer(("127.0.0.1", args.port), Handler) as server:
        print(server.server_port, flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
