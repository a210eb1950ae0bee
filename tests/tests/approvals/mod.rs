//! `ask` rules, and the people and grants that answer them.

mod answers;
mod grants;
mod kinds;

use varek_tests::{Finished, Site};

const ASK_OUT: &str = "ask path $WORK/out/ write";

/// The reasons of the run's refusals of such objects, once its stream has passed the audit.
fn refusals(site: &Site, ended: &Finished, ending: &str) -> Vec<String> {
    site.varek(&["audit", ended.log()]).exited(0);
    let stream = ended.stream();
    let refused = stream.about(ending).into_iter().filter(|record| !record.allowed());
    refused.map(|record| record.text("rule").to_owned()).collect()
}
