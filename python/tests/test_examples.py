"""The examples, and the samples in the manual."""

import http.client
import re
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).parent

pytestmark = pytest.mark.once


def one_pixel(side=1, colour_type=0):
    """The header may claim more."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, colour_type, 0, 0, 0)
    chunks = header, b"IDAT" + zlib.compress(b"\0\x7f"), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def test_dask_lists_the_files_that_crashed_the_decoder(tmp_path):
    library = tmp_path / "buggy.so"
    flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-Wl,--no-as-needed"]
    subprocess.run(["cc", *flags, "-o", library, HERE / "buggy_png.c", "-lpng"], check=True)
    for name, data in {"a": one_pixel(), "b": b"boom", "c": b"text", "d": one_pixel()}.items():
        (tmp_path / f"{name}.png").write_bytes(data)

    command = [
        sys.executable,
        HERE / "../examples/decode_folder.py",
        tmp_path,
        "--library",
        library,
    ]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert ended.returncode == 0, ended.stderr
    summary, crash = ended.stdout.splitlines()
    assert summary == "2 decoded, 1 refused, 1 crashed"
    assert crash.startswith("'b.png': ") and "png_image_begin_read_from_memory" in crash
    assert "4/4" in ended.stderr


def test_the_upload_server_outlives_a_crash_a_loop_and_a_bomb():
    example = HERE / "../examples/upload_server.py"
    command = [sys.executable, example, "0", "--with-bugs", "--timeout=4s", "--memory=64M"]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def post(upload):
        client = http.client.HTTPConnection("127.0.0.1", port, timeout=200)
        client.request("POST", "/", upload)
        with client.getresponse() as response:
            return response.status, response.read()[:4]

    try:
        port, good = int(server.stdout.readline()), (200, b"\x89PNG")
        assert post(one_pixel()) == good
        with ThreadPoolExecutor(3) as clients:
            bad = clients.map(post, [b"SPIN", b"CRASH", one_pixel(9000, colour_type=6)])
            assert [post(one_pixel()) for _ in range(5)] == [good] * 5
            assert [status for status, _ in bad] == [422] * 3
        assert post(one_pixel()) == good
    finally:
        server.kill()
        log = server.communicate()[1]
    assert sorted(re.findall(r"ERROR:root:(\w+)", log)) == ["Fault", "OutOfMemory", "Timeout"]


def test_the_samples_in_the_manual_run():
    samples = re.findall(r"```python\n(.*?)```", (HERE / "../../docs/python.md").read_text(), re.S)
    assert samples
    names = {}
    for sample in samples:
        exec(sample, names)
