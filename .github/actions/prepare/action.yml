name: Prepare
description: Installs what the checks need in a Debian 12 container that has Rust
runs:
  using: composite
  steps:
    - uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
    - shell: bash
      run: |
        git config --global --add safe.directory "$GITHUB_WORKSPACE"
        rustup component add clippy rust-src rustfmt
        .ci/run --install
