//! Whether the rules beneath two names are alike.

use std::sync::{Arc, OnceLock};

use varek_checker::{Certificate, CertifiedTable, check_table};
use varek_common::MAX_PATH;
use varek_common::table::{Cells, Table};
use varek_policy::{Layers, Verdict};

use crate::explore::PATH_KINDS;
use crate::index::Index;
use crate::residual::Positions;
use crate::{Ruling, compile};

/// Holds the table once a question has needed it.
#[derive(Default)]
pub struct Beneath(OnceLock<Option<(Vec<u32>, Arc<CertifiedTable>)>>);

impl Beneath {
    /// `None` if a name is too long, or if only a table could tell and the rules are too big for one.
    pub fn compare(&self, layers: &Layers, index: &Index, one: &[u8], other: &[u8]) -> Option<Ruling> {
        if one.len().max(other.len()) > MAX_PATH || layers.0.is_empty() {
            return None;
        }
        let folders = [one, other].map(|name| [name, b"/"].concat());
        if same_positions(layers, index, &folders) {
            return Some(Ruling::bare(Verdict::Satisfied));
        }
        let (cells, certified) = self.0.get_or_init(|| certified_table(layers)).as_ref()?;
        let mut table = Cells::new(cells)?;
        let start = table.header().path_start;
        if table.walk(start, &folders[0])? != table.walk(start, &folders[1])? {
            return Some(Ruling::bare(Verdict::Unsatisfied));
        }
        let certificate = Certificate { table: Some(certified.clone()), ..Certificate::default() };
        Some(Ruling { certificate, ..Ruling::bare(Verdict::Satisfied) })
    }
}

fn same_positions(layers: &Layers, index: &Index, folders: &[Vec<u8>; 2]) -> bool {
    let live =
        index.beneath(layers, folders).into_iter().filter(|(_, rule, _)| PATH_KINDS.contains(&rule.kind));
    let mut positions = Positions::new();
    let start = positions.start(live, None);
    let [one, other] = folders.each_ref().map(|folder| positions.walk(&start, folder.iter().copied()));
    one == other
}

fn certified_table(layers: &Layers) -> Option<(Vec<u32>, Arc<CertifiedTable>)> {
    let compiled = compile(layers).ok()?;
    let certified = check_table(layers, compiled.bytes(), &compiled.certificate).ok()?;
    Some((compiled.cells, Arc::new(certified)))
}
