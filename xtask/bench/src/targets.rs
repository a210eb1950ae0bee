//! The ratios that matter, each beside its target.

use std::env;

use crate::figures::{Cost, Figures, amount, print_table};
use crate::peers::Peer;
use crate::workload::Workload::{self, *};
use crate::workload::{Kind, Place};

struct Comparison {
    workload: Workload,
    cost: Cost,
    /// Whether what the unconfined workload costs is first taken off both sides.
    added: bool,
    ours: Peer,
    theirs: Peer,
    at_most: Option<f64>,
}

fn total(workload: Workload, theirs: Peer, at_most: impl Into<Option<f64>>) -> Comparison {
    Comparison { workload, cost: Cost::Own, added: false, ours: Peer::Varek, theirs, at_most: at_most.into() }
}

fn added(workload: Workload, theirs: Peer, at_most: impl Into<Option<f64>>) -> Comparison {
    Comparison { added: true, ..total(workload, theirs, at_most) }
}

fn in_guest(workload: Workload) -> Vec<Comparison> {
    let whole = |at_most| Comparison { cost: Cost::Machine, ..total(workload, Peer::Unconfined, at_most) };
    match workload {
        OpenHot => {
            let on_6_1 = env::var_os("VAREK_TEST_VM").is_some_and(|series| series == "6.1");
            vec![
                added(workload, Peer::Landlock, if on_6_1 { 0.75 } else { 0.5 }),
                Comparison { ours: Peer::VarekManyRules, ..added(workload, Peer::Varek, 1.1) },
                Comparison { ours: Peer::Outside, ..total(workload, Peer::Unconfined, 1.03) },
            ]
        }
        OpenDistinct => vec![added(workload, Peer::Landlock, 1.0)],
        OpenRefused => vec![total(workload, Peer::Landlock, None)],
        Stat | Rename => vec![total(workload, Peer::Unconfined, None)],
        Launch => vec![total(workload, Peer::Unconfined, 1.03)],
        Connect => vec![total(workload, Peer::Unconfined, 1.05)],
        GitStatus | Grep => vec![total(workload, Peer::Unconfined, 1.15), whole(None)],
        Build => vec![whole(Some(1.02))],
        _ => match workload.kind() {
            Kind::Call => vec![added(workload, Peer::Landlock, None)],
            Kind::Job => vec![total(workload, Peer::Unconfined, None), whole(None)],
            Kind::Start => of_start(workload),
        },
    }
}

fn on_host(workload: Workload) -> Vec<Comparison> {
    match workload.kind() {
        Kind::Call => {
            let has_target = matches!(workload, OpenHot | Stat);
            vec![
                total(workload, Peer::Floor, has_target.then_some(1.3)),
                total(workload, Peer::Sandlock, has_target.then_some(0.5)),
            ]
        }
        Kind::Job => vec![added(workload, Peer::Sandlock, 0.5)],
        Kind::Start => of_start(workload),
    }
}

fn of_start(workload: Workload) -> Vec<Comparison> {
    let at_most = match workload {
        StartPlan | StartHeldPlan => return vec![total(workload, Peer::Varek, 1.25)],
        StartDisposable => return vec![total(workload, Peer::Varek, 2.0)],
        StartNewWorkspace => 2.0,
        CompileBaseline => 5.0,
        CompileManyRules => 200.0,
        _ => 1.0,
    };
    vec![total(workload, Peer::Bubblewrap, at_most)]
}

pub fn print(figures: &Figures, place: Place) {
    let mut rows = vec![["", "", "ours", "theirs", "ratio", "target", ""].map(String::from).to_vec()];
    for workload in Workload::at(place) {
        let mut comparisons = if place == Place::Host { on_host(workload) } else { in_guest(workload) };
        comparisons.push(Comparison { ours: Peer::VarekManyRules, ..total(workload, Peer::Varek, 1.1) });
        rows.extend(comparisons.iter().filter_map(|comparison| comparison.row(figures, place)));
    }
    print_table(&rows, 2);
}

impl Comparison {
    /// Nothing if either side was not measured.
    fn row(&self, figures: &Figures, place: Place) -> Option<Vec<String>> {
        let &Self { workload, cost, .. } = self;
        let base = if self.added { figures.get(workload, cost, Peer::Unconfined)? } else { 0.0 };
        let their_workload = if workload.kind() == Kind::Start { Start } else { workload };
        let ours = figures.get(workload, cost, self.ours)? - base;
        let theirs = figures.get(their_workload, cost, self.theirs)? - base;
        // Noise can make a peer seem to add nothing.
        let ratio = (theirs > 0.0).then(|| ours / theirs);
        let verdict = match (ratio, self.at_most) {
            (Some(ratio), Some(at_most)) if ratio <= at_most => "met",
            (Some(_), Some(_)) => "MISSED",
            (None, Some(_)) => "unclear",
            (_, None) => "",
        };
        let measure = match (self.added, cost) {
            (true, _) => ", added",
            (_, Cost::Machine) => ", whole machine",
            _ => "",
        };
        Some(vec![
            format!("{workload}{measure}"),
            format!("{} / {}", self.ours, self.theirs),
            amount(place, ours),
            amount(place, theirs),
            ratio.map_or(String::new(), |ratio| format!("{ratio:.3}")),
            self.at_most.map_or(String::new(), |at_most| format!("{at_most:.2}")),
            verdict.to_owned(),
        ])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn added_cost_is_judged_without_the_unconfined_part() {
        let mut figures = Figures::default();
        for (peer, cost) in [(Peer::Unconfined, 8000.0), (Peer::Landlock, 10_000.0), (Peer::Varek, 9500.0)] {
            figures.add(OpenHot, Cost::Own, peer, cost);
        }
        let row = |at_most| added(OpenHot, Peer::Landlock, at_most).row(&figures, Place::Guest).unwrap();
        assert_eq!(row(0.5)[2..], ["1500", "2000", "0.750", "0.50", "MISSED"]);
        assert_eq!(row(0.75)[6], "met");
        assert!(added(OpenHot, Peer::Sandlock, 1.0).row(&figures, Place::Guest).is_none());
    }
}
