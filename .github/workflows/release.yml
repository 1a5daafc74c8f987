name: Packages

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  # A wheel runs on the C library that it was built with, and on later ones.
  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container: quay.io/pypa/manylinux_2_34_x86_64
    steps:
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@stable
      - run: PYTHON=python3.11 scripts/package wheel
      - uses: actions/upload-artifact@v4
        with:
          name: python
          path: dist

  others:
    needs: wheel
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    # The Debian package is tried in a mount namespace.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-go@v5
        with:
          go-version: stable
          cache: false
      - uses: actions/download-artifact@v4
        with:
          name: python
          path: dist
      - run: git config --global --add safe.directory '*'
      - name: Check that the tag is the version
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: scripts/test --install-only dpkg-dev openssl
      - run: scripts/package deb crates
      - run: DIST=dist scripts/test-install
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: dist
