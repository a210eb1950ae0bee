//! The samples taken, and printing them.

use std::collections::{BTreeMap, BTreeSet};

use crate::peers::Peer;
use crate::workload::{Place, Workload};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cost {
    /// What the confined program sees; for a start, all of it.
    Own,
    /// Every instruction that the guest ran, the sandbox's start and the warden included.
    Machine,
    /// The warden's instructions per call.
    Warden,
}

#[derive(Default)]
pub struct Figures(BTreeMap<(Workload, Cost, Peer), Vec<f64>>);

impl Figures {
    pub fn add(&mut self, workload: Workload, cost: Cost, peer: Peer, sample: f64) {
        self.0.entry((workload, cost, peer)).or_default().push(sample);
    }

    pub fn get(&self, workload: Workload, cost: Cost, peer: Peer) -> Option<f64> {
        self.0.get(&(workload, cost, peer)).map(|samples| median(samples))
    }

    pub fn print(&self, place: Place) {
        let peers: BTreeSet<_> = self.0.keys().map(|key| key.2).collect();
        let mut rows = vec![[String::new()].into_iter().chain(peers.iter().map(Peer::to_string)).collect()];
        for (workload, cost) in self.0.keys().map(|key| (key.0, key.1)).collect::<BTreeSet<_>>() {
            let label = match cost {
                Cost::Own => workload.to_string(),
                Cost::Machine => format!("{workload}, whole machine"),
                Cost::Warden => format!("{workload}, warden per call"),
            };
            let cell =
                |&peer| self.0.get(&(workload, cost, peer)).map_or(String::new(), |it| describe(place, it));
            rows.push([label].into_iter().chain(peers.iter().map(cell)).collect());
        }
        print_table(&rows, 1);
    }
}

pub fn median(samples: &[f64]) -> f64 {
    quantile(samples, 0.5)
}

fn quantile(samples: &[f64], fraction: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let position = fraction * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[position.floor() as usize], sorted[position.ceil() as usize]);
    below + (above - below) * position.fract()
}

/// The median, and half the distance between the quartiles.
pub fn describe(place: Place, samples: &[f64]) -> String {
    let middle = median(samples);
    let spread = (quantile(samples, 0.75) - quantile(samples, 0.25)) / 2.0 / middle;
    let spread = if samples.len() > 1 { format!(" ±{:.0}%", 100.0 * spread) } else { String::new() };
    amount(place, middle) + &spread
}

pub fn amount(place: Place, nanoseconds: f64) -> String {
    match (place, nanoseconds.abs() < 1e6) {
        (Place::Host, true) => format!("{:.2} µs", nanoseconds / 1e3),
        (Place::Host, false) => format!("{:.1} ms", nanoseconds / 1e6),
        (Place::Guest, true) => format!("{nanoseconds:.0}"),
        (Place::Guest, false) => format!("{:.2} M", nanoseconds / 1e6),
    }
}

/// The first `labels` columns are aligned left, the rest right.
pub fn print_table(rows: &[Vec<String>], labels: usize) {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    for row in rows {
        let cells = row.iter().enumerate().map(|(column, cell)| match width(column) {
            width if column < labels => format!("{cell:<width$}"),
            width => format!("{cell:>width$}"),
        });
        println!("{}", cells.collect::<Vec<_>>().join("  ").trim_end());
    }
    println!();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_moves_neither_median_nor_spread() {
        assert_eq!(describe(Place::Guest, &[110.0, 9e9, 100.0, 80.0, 90.0]), "100 ±10%");
        assert_eq!(describe(Place::Host, &[2500.0]), "2.50 µs");
        assert_eq!(median(&[1.0, 4.0, 2.0, 3.0]), 2.5);
    }
}
