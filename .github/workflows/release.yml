name: Packages

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  packages:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    # Packages run on the C library that they were built with and on later ones, so this is an old
    # Debian. The Debian package is tried in a mount namespace.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
        with:
          # scripts/test-install has Cargo and pip fetch from a clone of this.
          fetch-depth: 0
      - uses: actions/setup-go@v5
        with:
          go-version: stable
          cache: false
      - run: git config --global --add safe.directory '*'
      - name: Check that the tag is the version
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: scripts/test --install-only dpkg-dev openssl
      - run: scripts/package
      - run: DIST=dist scripts/test-install
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: dist
