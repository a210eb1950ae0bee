//! `cargo xtask check-arm64`.

use anyhow::Result;

use crate::tools::{self, Run};
use crate::{library, workspace};

const TARGET: &str = "aarch64-unknown-linux-gnu";

pub fn main() -> Result<u8> {
    // For the C parts of ring.
    tools::require("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu libc6-dev-arm64-cross")?;
    let mut cargo = workspace::cargo();
    cargo.args(["check", "--locked", "--package", "varek", "--target", TARGET]);
    if !library::sysroot()?.join("lib/rustlib").join(TARGET).exists() {
        library::build_from_source(&mut cargo, &library::source()?, "std");
    }
    cargo.run().map(|()| 0)
}
