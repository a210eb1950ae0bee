//! Rules to a table.

use bytemuck::Zeroable;
use rustc_hash::FxHashMap;
use varek_checker::TableCertificate;
use varek_common::table::{Cells, HEADER_CELLS, Header, MAGIC, VERSION};
use varek_policy::Layers;

use crate::explore::{ADDRESS_KINDS, Automaton, PATH_KINDS, check_size, patterns};
use crate::index::rules;
use crate::label::Label;
use crate::minimise::minimise;
use crate::residual::Positions;
use crate::words::FlagClasses;
use crate::{Limit, TooBig};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Compiled {
    /// A [`varek_common::table`], without padding.
    pub cells: Vec<u32>,
    pub certificate: TableCertificate,
}

impl Compiled {
    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.cells)
    }

    /// `None` only if `cells` was cut short.
    pub fn table(&self) -> Option<Cells<'_>> {
        Cells::new(&self.cells)
    }
}

/// One minimal automaton for all layers, and the certificate that [`varek_checker::check_table`] wants for it.
pub fn compile(layers: &Layers) -> Result<Compiled, TooBig> {
    check_size(layers)?;
    let classes = FlagClasses::new(rules(layers))?;
    let mut positions = Positions::new();
    let starts =
        [PATH_KINDS, ADDRESS_KINDS].map(|kinds| positions.start(patterns(layers, kinds), Some(&classes)));
    let mut automaton = Automaton::explore(&positions, &starts, layers)?;

    let writing = classes.writing();
    let (mut label, mut known, mut rights) = (Label::default(), FxHashMap::default(), Vec::new());
    let mut number = |residual: &[u32]| {
        label.read(&positions, residual, layers.0.len());
        known.get(&label).copied().unwrap_or_else(|| {
            known.insert(label.clone(), rights.len() as u32);
            rights.push(label.rights(&positions.effects, &layers.0, writing));
            rights.len() as u32 - 1
        })
    };
    let labels: Vec<_> = automaton.residuals.iter().map(|residual| number(residual)).collect();
    let minimal =
        minimise(&automaton, &labels).ok_or_else(|| automaton.too_big(Limit::Work, &positions, layers))?;
    automaton.residuals = Vec::new();

    let row_cells = automaton.width as u32 + 1;
    let cell = |state: u32| HEADER_CELLS + minimal.numbers[state as usize] * row_cells;
    let mut header = Header {
        magic: MAGIC,
        version: VERSION,
        states: minimal.members.len() as u32,
        row_cells,
        path_start: cell(0),
        address_start: cell(1),
        byte_class: automaton.byte_class,
        ..Header::zeroed()
    };
    classes.fill(&mut header);
    let mut cells = Vec::with_capacity((HEADER_CELLS + header.states * row_cells) as usize);
    cells.extend_from_slice(bytemuck::cast_slice(bytemuck::bytes_of(&header)));
    for &state in &minimal.members {
        cells.push(rights[labels[state as usize] as usize].0);
        cells.extend(automaton.row(state).iter().map(|&target| cell(target)));
    }
    Ok(Compiled { cells, certificate: TableCertificate { texts: automaton.parents } })
}
