//! A run's settings, held within a ceiling's.

use crate::syntax::directive::{Chosen, limit_slots};
use crate::{Lookups, Network, Record, Settings};

impl Chosen {
    pub fn settings(&self) -> Settings {
        Settings {
            record: self.record.unwrap_or_default(),
            lookups: self.lookups.unwrap_or_default(),
            network: self.network.unwrap_or_default(),
            limits: self.limits,
            ..Settings::default()
        }
    }
}

/// Tightens `run`, and returns the lines of its policy that the ceiling overruled. Where a ceiling says nothing
/// it means the default, since `lookups pass` and the like would switch part of it off.
pub fn bound(run: &mut Settings, mut ceiling: Settings) -> Vec<String> {
    let mut overruled = Vec::new();
    if run.record == Record::Refusals && ceiling.record == Record::All {
        run.record = Record::All;
        overruled.push("record refusals".into());
    }
    if run.lookups == Lookups::Pass && ceiling.lookups != Lookups::Pass {
        run.lookups = Lookups::Decide;
        overruled.push("lookups pass".into());
    }
    if ceiling.lookups == Lookups::Strict {
        run.lookups = Lookups::Strict;
    }
    if run.network == Network::Shared && ceiling.network == Network::Private {
        run.network = Network::Private;
        overruled.push("network shared".into());
    }
    for (name, slot) in limit_slots() {
        let (asked, Some(most)) = (slot(&mut run.limits), *slot(&mut ceiling.limits)) else { continue };
        if asked.is_some_and(|asked| asked > most) {
            overruled.push(format!("limit {name}"));
        }
        *asked = Some(asked.map_or(most, |asked| asked.min(most)));
    }
    overruled
}
