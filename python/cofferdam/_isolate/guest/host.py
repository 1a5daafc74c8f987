"""Asking the host a question, during a call."""

import sys

from .encode import Encoder


def ask(*question: object) -> bytes:
    encoder = Encoder({}, is_lenient=True)
    encoder.value(question, 0)
    answer: bytes = vars(sys)["_cofferdam_ask"](bytes(encoder.out))
    return answer
