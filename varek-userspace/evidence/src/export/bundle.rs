//! A folder with all that another machine needs to audit a run, and a manifest of hashes.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use flate2::{Compression, write::GzEncoder};
use serde::{Deserialize, Serialize};

use crate::audit::{PolicyFile, audit_each};
use crate::error::Doing;
use crate::{AuditOptions, Error, Follow, Report, audit, display_path, to_json};

const VERSION: u32 = 1;
const MANIFEST: &str = "manifest.json";
const STREAM: &str = "verdicts.log.gz";
const KEY: &str = "log.key.pub";
const POLICY: &str = "policy.txt";

#[derive(Serialize, Deserialize)]
struct Manifest {
    varek_bundle: u32,
    run: String,
    /// The stream's last signed hash.
    chain: String,
    /// Each file's SHA-256.
    files: BTreeMap<String, String>,
}

/// Makes `folder`, which must not exist, and removes it again unless the audit passes.
pub fn export_bundle(stream: &Path, options: &AuditOptions, folder: &Path) -> Result<Report, Error> {
    DirBuilder::new().mode(0o700).create(folder).doing("create the bundle", folder)?;
    let outcome = fill(stream, &AuditOptions { allow_missing_policy: false, ..options.clone() }, folder);
    if !outcome.as_ref().is_ok_and(Report::passed) {
        let _ = fs::remove_dir_all(folder);
    }
    outcome
}

/// The bundle's own key is never pinned: whoever made the bundle chose it.
pub fn audit_bundle(folder: &Path, options: &AuditOptions) -> Result<Report, Error> {
    let path = folder.join(MANIFEST);
    let file = File::open(&path).doing("open the bundle's manifest", &path)?;
    let fail = |path: &Path, problem| {
        Ok(Report { failure: Some(format!("{}: {problem}", display_path(path))), ..Report::default() })
    };
    let manifest = match serde_json::from_reader(io::BufReader::new(file.take(1 << 20))) {
        Ok(manifest @ Manifest { varek_bundle: VERSION, .. }) => manifest,
        _ => return fail(&path, "not the manifest of a bundle of version 1"),
    };
    let found = hash_files(folder)?;
    for name in manifest.files.keys().chain(found.keys()) {
        match (manifest.files.get(name), found.get(name)) {
            (None, _) => return fail(&folder.join(name), "the manifest does not list this file"),
            (_, None) => return fail(&folder.join(name), "the file is missing"),
            (listed, found) if listed != found => {
                return fail(&folder.join(name), "its hash is not the manifest's");
            }
            _ => {}
        }
    }
    let policy = options.policy.clone().or_else(|| found.contains_key(POLICY).then(|| folder.join(POLICY)));
    let report = audit(&folder.join(STREAM), &AuditOptions { policy, ..options.clone() })?;
    if report.passed() && (&report.run, &report.chain) != (&manifest.run, &manifest.chain) {
        return fail(&path, "the manifest describes another stream");
    }
    Ok(report)
}

/// The lines are copied as they are audited, so a live or rotating stream gives a consistent bundle.
fn fill(stream: &Path, options: &AuditOptions, folder: &Path) -> Result<Report, Error> {
    let path = folder.join(STREAM);
    let file = File::create_new(&path).doing("create", &path)?;
    let mut copy = BufWriter::with_capacity(1 << 16, GzEncoder::new(file, Compression::fast()));
    let mut policy = None;
    let report = audit_each(stream, options, Follow::No, |entry, _, _| {
        policy.get_or_insert_with(|| entry.policy.clone());
        copy.write_all(entry.line).and_then(|()| copy.write_all(b"\n")).doing("write", &path)
    })?;
    copy.into_inner()
        .map_err(|error| error.into_error())
        .and_then(GzEncoder::finish)
        .doing("write", &path)?;

    let write = |name, bytes: &[u8]| fs::write(folder.join(name), bytes).doing("write into", folder);
    if let Some(key) = &report.key {
        write(KEY, format!("{key}\n").as_bytes())?;
    }
    // A stream that carries its rules needs no copy of the file, which is not redacted.
    if let Some(policy) = policy.filter(|policy| policy.layers.0.is_empty()) {
        let given = options.policy.as_deref().map(PolicyFile::read).transpose()?;
        given.or_else(|| PolicyFile::named_by(&policy)).map_or(Ok(()), |file| write(POLICY, &file.text))?;
    }
    let (run, chain) = (report.run.clone(), report.chain.clone());
    let manifest = Manifest { varek_bundle: VERSION, run, chain, files: hash_files(folder)? };
    write(MANIFEST, (to_json(&manifest) + "\n").as_bytes())?;
    Ok(report)
}

fn hash_files(folder: &Path) -> Result<BTreeMap<String, String>, Error> {
    let mut hashes = BTreeMap::new();
    for entry in fs::read_dir(folder).doing("list", folder)? {
        let entry = entry.doing("list", folder)?;
        let path = entry.path();
        if !entry.file_type().is_ok_and(|kind| kind.is_file()) {
            return Err(Error::file(&path, "is not a regular file, so this is not a bundle"));
        } else if entry.file_name() != MANIFEST {
            hashes
                .insert(entry.file_name().to_string_lossy().into_owned(), hash(&path).doing("read", &path)?);
        }
    }
    Ok(hashes)
}

fn hash(path: &Path) -> io::Result<String> {
    crate::sha256_of(File::open(path)?)
}
