name: CI

on:
  push:
    branches: [main]
  pull_request:
  # Advisories and the distributions' images change without a commit.
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  CARGO_INCREMENTAL: "0"

# Every build is made on Debian 12. Its glibc is the newest whose programs still start on Rocky 9.
jobs:
  host:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: rust:1.95-bookworm
      options: --init --privileged
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - run: .ci/run --lint
      - name: Let users other than root have user namespaces
        run: echo 0 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns
      - run: cargo xtask test --host-only

  vm:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    container:
      image: rust:1.95-bookworm
      options: --init
    strategy:
      fail-fast: false
      matrix:
        guest: [--kernel=6.1, --kernel=6.12, --distro=rocky9, --distro=al2023]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - run: apt-get install -qq --no-install-recommends genisoimage
      - run: cargo xtask vm ${{ matrix.guest }} --timeout 5400

  packages:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: rust:1.95-bookworm
      options: --init --privileged
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - run: >-
          apt-get install -qq --no-install-recommends
          debootstrap gcc-aarch64-linux-gnu genisoimage libc6-dev-arm64-cross lintian
      - run: cargo xtask check-arm64
      - run: cargo xtask dist --verify
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/packages

  advisories:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: EmbarkStudios/cargo-deny-action@v2
        with:
          command: check advisories
