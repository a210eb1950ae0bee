//! The licences of everything in the binary, as one text.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::tools::Run;
use crate::workspace;

const NAMES: [&str; 5] = ["LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE"];
const NOT_CRATES: &str = "\
The Rust standard library: MIT OR Apache-2.0, https://github.com/rust-lang/rust
The Public Suffix List: MPL-2.0, https://publicsuffix.org/list/ and https://mozilla.org/MPL/2.0/
";

/// A text that several crates share is given once.
pub fn gather() -> Result<String> {
    let mut list = BTreeSet::new();
    let mut texts = BTreeMap::<String, BTreeSet<String>>::new();
    for (manifest, package) in [("Cargo.toml", "varek"), ("varek-ebpf/Cargo.toml", "varek-ebpf")] {
        for package in dependencies(manifest, package)? {
            let field = |name: &str| package[name].as_str().unwrap_or_default();
            let name = format!("{} {}", field("name"), field("version"));
            list.insert(format!("{name}: {}, {}\n", field("license"), field("repository")));
            for text in texts_in(&Path::new(field("manifest_path")).with_file_name(""))? {
                texts.entry(text).or_default().insert(name.clone());
            }
        }
    }
    let mut all = fs::read_to_string(workspace::root().join("LICENSE"))?;
    all += &section("VAREK also contains", &(NOT_CRATES.to_owned() + &String::from_iter(list)));
    all.extend(texts.into_iter().map(|(text, names)| section(&Vec::from_iter(names).join("\n"), &text)));
    Ok(all)
}

pub fn glibc() -> Result<String> {
    let read =
        |path| fs::read_to_string(path).with_context(|| format!("cannot read {path}: build on Debian"));
    let heading = "The GNU C Library, linked statically. Its source is Debian's glibc package.\n\
        To link VAREK with another, run `cargo xtask dist` in VAREK's source.";
    Ok(section(
        heading,
        &(read("/usr/share/doc/libc6/copyright")? + &read("/usr/share/common-licenses/LGPL-2.1")?),
    ))
}

fn section(heading: &str, text: &str) -> String {
    format!("\n{}\n{heading}\n\n{}\n", "=".repeat(80), text.trim_end())
}

/// The metadata of the published crates that `package` links.
fn dependencies(manifest: &str, package: &str) -> Result<Vec<Value>> {
    let cargo = |words: &[&str]| {
        workspace::cargo().args(words).args(["--locked", "--manifest-path", manifest]).read()
    };
    let tree = cargo(&["tree", "--package", package, "--edges", "normal,no-proc-macro", "--prefix", "none"])?;
    let linked: BTreeSet<_> = tree.lines().map(|line| line.trim_end_matches(" (*)")).collect();
    let metadata = cargo(&["metadata", "--format-version", "1", "--filter-platform", "host-tuple"])?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let is_linked = |package: &&Value| {
        let name = package["name"].as_str().zip(package["version"].as_str());
        name.is_some_and(|(name, version)| linked.contains(&*format!("{name} v{version}")))
    };
    Ok(metadata["packages"]
        .as_array()
        .context("cargo listed no packages")?
        .iter()
        .filter(is_linked)
        .cloned()
        .collect())
}

fn texts_in(folder: &Path) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_uppercase();
        if entry.path().is_file() && NAMES.iter().any(|start| name.starts_with(start)) {
            texts.push(String::from_utf8_lossy(&fs::read(entry.path())?).replace('\r', ""));
        }
    }
    Ok(texts)
}
