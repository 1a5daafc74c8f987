"""Checks mbed TLS's sample server with its key in a vault. `run` builds it, and calls this."""

import sys
import tempfile
from pathlib import Path

from over_reads import OverRead, pieces_of
from servers import make_key, output_of, passed
from tls_servers import KEYS, fetch, mbedtls

SUITES = {
    "rsa": ["ECDHE-RSA-AES128-GCM-SHA256", "AES128-GCM-SHA256"],
    "ecdsa": ["ECDHE-ECDSA-AES128-GCM-SHA256"],
}


def check_server(built: Path, folder: Path, key: str) -> None:
    over_read, pieces = OverRead(built, folder), pieces_of(folder / f"{key}.key")
    for is_protected in False, True:
        env = over_read.env(*[built / "mbedtls.so"] * is_protected)
        with mbedtls(built, folder, key, env) as server:
            for suite in SUITES[key]:
                assert b"Successful connection" in fetch(server, folder / f"{key}.crt", suite)
            assert over_read.finds(server, pieces) != is_protected
            assert "cofferdam:" not in server.log.read_text(), server.log.read_text()
    passed(f"the sample serves with an {key} key, which the over-read finds only unprotected")


def check_operations(built: Path, folder: Path, key: str) -> None:
    make_key(folder, "other", *KEYS[key])
    for password, form in {
        "": ["pkey", "-outform", "DER"],
        "for PKCS 8": ["pkcs8", "-topk8", "-v2", "des3", "-passout", "pass:for PKCS 8"],
        "for PEM": ["pkey", "-traditional", "-aes128", "-passout", "pass:for PEM"],
    }.items():
        output_of("openssl", *form, "-in", folder / f"{key}.key", "-out", folder / "form")
        command = [built / "operations", folder / "form", password, folder / "other.key"]
        output_of(*command, env={"LD_PRELOAD": str(built / "mbedtls.so")})
    passed(f"a kept {key} key, in DER or encrypted, acts as the plain one, and is never written")


def main(out: str, mode: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        for key in SUITES:
            make_key(Path(name), key, *KEYS[key])
            check_server(Path(out), Path(name), key)
            check_operations(Path(out), Path(name), key)


if __name__ == "__main__":
    main(*sys.argv[1:])
