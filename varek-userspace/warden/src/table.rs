//! A run's table: compiled, or taken from the cache.
//!
//! The cache needs no trust, since the daemon's checker judges whatever it is offered. A file's name is the first
//! byte of its layers' digest, which bounds the cache without any sweeping.

use std::fs;
use std::hash::BuildHasher;
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use varek_checker::TableCertificate;
use varek_daemon::TableSource;
use varek_policy::Layers;
use varek_policy::sha256_hex;
use varek_solver::{Compiled, TooBig, compile};

/// Then the digests of layers and cells; a checksum; the number of cells as a `u32`; the cells; the certificate.
const HEADING: &str = concat!("varek-table 1 ", env!("CARGO_PKG_VERSION"), "\n");
/// Larger tables are rare enough to compile again, and would let the cache grow to gigabytes.
const MAX_CACHED_BYTES: usize = 128 << 20;
const LARGE_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub struct Table {
    pub compiled: Compiled,
    pub digest: String,
    layers: Vec<u8>,
    layers_digest: String,
    certificate: Vec<u8>,
    /// Where it belongs in the cache, if it did not come from there.
    uncached: Option<PathBuf>,
}

impl Table {
    pub fn obtain(layers: &Layers, state_dir: &Path) -> Result<Self, TooBig> {
        let json = serde_json::to_vec(layers).unwrap_or_default();
        let layers_digest = sha256_hex(&json);
        let folder = state_dir.join("tables");
        let cached = [0, LARGE_BYTES].into_iter().find_map(|size| {
            read(&fs::read(folder.join(file_name(&layers_digest, size))).ok()?, &layers_digest)
        });
        let is_cached = cached.is_some();
        let (compiled, digest, certificate) = match cached {
            Some(parts) => parts,
            None => {
                let compiled = compile(layers)?;
                let (digest, certificate) = (sha256_hex(compiled.bytes()), compiled.certificate.to_bytes());
                (compiled, digest, certificate)
            }
        };
        let size = compiled.bytes().len() + certificate.len();
        let uncached =
            (!is_cached && size <= MAX_CACHED_BYTES).then(|| folder.join(file_name(&layers_digest, size)));
        Ok(Self { compiled, digest, layers: json, layers_digest, certificate, uncached })
    }

    pub fn source(&self) -> TableSource<'_> {
        TableSource {
            layers: &self.layers,
            layers_digest: &self.layers_digest,
            cells: self.compiled.bytes(),
            cells_digest: &self.digest,
            certificate: &self.certificate,
        }
    }

    /// Call once the daemon has accepted it. A cache that cannot be written costs only time.
    pub fn keep(&self) {
        let Some((path, folder)) = self.uncached.as_ref().and_then(|path| Some((path, path.parent()?)))
        else {
            return;
        };
        let _ = fs::DirBuilder::new().recursive(true).mode(0o700).create(folder);
        let Ok(mut file) = tempfile::NamedTempFile::new_in(folder) else { return };
        let cells = (self.compiled.cells.len() as u32).to_le_bytes();
        let heading = format!("{HEADING}{}{}", self.layers_digest, self.digest);
        let sum = checksum(self.digest.as_bytes(), self.compiled.bytes(), &self.certificate);
        let parts = [heading.as_bytes(), &sum, &cells, self.compiled.bytes(), &self.certificate];
        if parts.iter().try_for_each(|part| file.write_all(part)).is_ok() {
            let _ = file.persist(path);
        }
    }
}

/// 256 names for small tables, and 16 for large ones.
fn file_name(layers_digest: &str, size: usize) -> &str {
    &layers_digest[..if size < LARGE_BYTES { 2 } else { 1 }]
}

/// Guards against damage alone. SHA-256 here would be the largest part of a start.
fn checksum(cells_digest: &[u8], cells: &[u8], certificate: &[u8]) -> [u8; 8] {
    rustc_hash::FxBuildHasher.hash_one([cells_digest, cells, certificate]).to_le_bytes()
}

/// `None` for another policy's file, another version's, or a damaged one.
fn read(file: &[u8], layers_digest: &str) -> Option<(Compiled, String, Vec<u8>)> {
    let rest = file.strip_prefix(HEADING.as_bytes())?.strip_prefix(layers_digest.as_bytes())?;
    let (cells_digest, rest) = rest.split_at_checked(layers_digest.len())?;
    let (sum, rest) = rest.split_first_chunk()?;
    let (count, rest) = rest.split_first_chunk()?;
    let (cells, certificate) = rest.split_at_checked(4 * u32::from_le_bytes(*count) as usize)?;
    if *sum != checksum(cells_digest, cells, certificate) {
        return None;
    }
    let cells = cells.as_chunks().0.iter().map(|cell| u32::from_le_bytes(*cell)).collect();
    Some((
        Compiled { cells, certificate: TableCertificate::from_bytes(certificate).ok()? },
        str::from_utf8(cells_digest).ok()?.into(),
        certificate.into(),
    ))
}

#[cfg(test)]
mod tests {
    use varek_policy::{Role, parse_layer};

    use super::*;

    #[test]
    fn a_kept_table_is_found_again_unless_it_is_damaged_or_another_policys() {
        let state = tempfile::tempdir().unwrap();
        let layers = |text: &str| Layers(vec![parse_layer(Role::Policy, "test", text.as_bytes()).unwrap()]);
        let obtain = |text| Table::obtain(&layers(text), state.path()).unwrap();
        let first = obtain("allow path /a/");
        let (path, compiled) = (first.uncached.clone().unwrap(), first.compiled.clone());
        first.keep();

        let again = obtain("allow path /a/");
        assert_eq!((again.uncached, again.compiled), (None, compiled.clone()));
        assert!(read(&fs::read(&path).unwrap(), &obtain("allow path /b/").layers_digest).is_none());

        let mut bytes = fs::read(&path).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        fs::write(&path, bytes).unwrap();
        let mended = obtain("allow path /a/");
        assert_eq!((mended.uncached, mended.compiled), (Some(path), compiled));
    }
}
