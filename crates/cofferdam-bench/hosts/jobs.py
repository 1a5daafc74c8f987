"""The functions that `isolate.py` runs. A guest imports this module, and so Pillow and lxml."""

import io

import lxml.etree  # noqa: F401
from PIL import Image


def empty() -> None:
    pass


def echo(value: object) -> object:
    return value


def decode(png: bytes) -> bytes:
    return Image.open(io.BytesIO(png)).tobytes()


def thumbnail(png: bytes) -> bytes:
    image = Image.open(io.BytesIO(png))
    image.thumbnail((128, 128))
    image.save(small := io.BytesIO(), "JPEG")
    return small.getvalue()
