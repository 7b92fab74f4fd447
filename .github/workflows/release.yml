name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.100"

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  package:
    strategy:
      matrix:
        # An older Ubuntu, since a binary needs a C library at least as new as the one that it was built with.
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-latest, macos-15-intel, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: actions/setup-python@v7
        with:
          python-version: "3.x"
      # Builds the archive and the wheel, installs both, and runs their binaries.
      - run: cargo xtask dist
      - name: Check that the tag is the version
        run: ls target/archives/sluice-"${GITHUB_REF_NAME#v}"-*.tar.gz
      - uses: actions/upload-artifact@v7
        with:
          name: assets-${{ matrix.os }}
          path: target/archives/sluice*
          if-no-files-found: error

  draft:
    needs: [ci, package]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          pattern: assets-*
          path: assets
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes assets/*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
