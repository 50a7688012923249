# A tag such as v0.2.0 builds both architectures, and drafts a release with their tarballs and wheels.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # Debian 12, whose glibc is older than the runner's.
    container: rust:1-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: scripts/install-packages python3-venv
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: scripts/release dist
      - run: scripts/check-release dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist/vlft-*

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sha256sum vlft-* > SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" vlft-* SHA256SUMS --draft --notes "See CHANGELOG.md."
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
