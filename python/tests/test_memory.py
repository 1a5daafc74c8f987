"""Regions and vaults."""

import copy
import ctypes
import hashlib

import numpy as np
import pytest

import cofferdam


def test_numpy_and_a_library_share_a_region(lib):
    region = cofferdam.Region("4K")
    numbers = np.frombuffer(region, np.int32)
    numbers[:3] = 1, 2, 3
    lib.reverse(region, 3)
    assert list(numbers[:3]) == [3, 2, 1]

    # Nothing is copied, so a later call writes there too, and a crash undoes nothing.
    lib.keep(numbers[1:].ctypes)
    lib.write_kept(7)
    with pytest.raises(cofferdam.Fault):
        lib.crash(region)
    assert list(numbers[:3]) == [ord("!"), 7, 1]


def test_preparing_keeps_the_librarys_state(lib):
    region = cofferdam.Region(16)
    lib.keep(region)
    cofferdam.prepare(lib)
    lib.write_kept(7)
    assert bytes(region)[0] == 7


def test_a_region_can_be_read_only(lib):
    region = cofferdam.Region(16)
    cofferdam.grant(lib, region, "read")
    assert lib.double_list(None) == lib.wide_length(region) == 0
    with pytest.raises(cofferdam.Fault):
        lib.double_list(region)


def test_the_copies_of_dead_objects_are_freed(load, guest):
    lib = load(guest, memory="64M")
    for _ in range(100):
        assert lib.wide_length(ctypes.create_string_buffer(2 << 20)) == 0
        assert lib.wide_length(bytes(2 << 20)) == 0


@pytest.mark.once
@pytest.mark.parametrize("technique", ["auto", "pages", "cipher"])
def test_a_vault_is_open_only_in_a_scope(technique):
    vault = cofferdam.Vault(6, name="key", technique=technique)
    with vault.write() as view:
        view[:] = b"sesame"
    with vault.read() as view:
        assert hashlib.sha256(view).digest() == hashlib.sha256(b"sesame").digest()
        with pytest.raises(TypeError, match="read-only"):
            view[0] = 0
    with pytest.raises(ValueError, match="released"):
        view[0]
    assert (len(vault), repr(vault)) == (6, "<cofferdam.Vault 'key' of 6 bytes>")
    assert technique in ("auto", vault.technique)


@pytest.mark.once
def test_a_vault_from_a_file(tmp_path):
    (tmp_path / "key").write_bytes(b"sesame")
    with cofferdam.Vault.from_file(tmp_path / "key").read() as view:
        assert view == b"sesame"
    with pytest.raises(cofferdam.LoadError, match="absent"):
        cofferdam.Vault.from_file(tmp_path / "absent")


@pytest.mark.once
def test_a_vault_does_not_get_out():
    vault = cofferdam.Vault(4)
    with pytest.raises(cofferdam.Unsupported):
        copy.copy(vault)
    with pytest.raises(BufferError, match="outlived"), vault.read() as view:
        _kept = view[:2]


@pytest.mark.once
def test_touching_a_closed_vault_names_it(script):
    ended = script("""
        import ctypes
        vault = cofferdam.Vault(4, name="session key")
        with vault.write() as view:
            address = ctypes.addressof(ctypes.c_char.from_buffer(view))
        ctypes.string_at(address, 4)
    """)
    assert ended.returncode == -11 and "session key" in ended.stderr
