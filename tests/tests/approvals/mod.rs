//! `ask` rules, and the people and grants that answer them.

mod answers;
mod grants;
mod kinds;

use varek_tests::{Backend, Finished, Site, in_vm, skip};

const ASK_OUT: &str = "ask path $WORK/out/ write";

/// Runs a test in which the backend plays no part, with a store and live runs of its own. A guest would only spend
/// its time on starting one more daemon.
fn alone(test: impl Fn(&Site)) {
    if in_vm() {
        return skip("it is run on the host");
    }
    let site = Site::with_own_state(Backend::Notify);
    site.make("out/file= out/other=");
    test(&site);
}

/// The reasons of the run's refusals of such objects, once its stream has passed the audit.
fn refusals(site: &Site, ended: &Finished, ending: &str) -> Vec<String> {
    site.varek(&["audit", ended.log()]).exited(0);
    let stream = ended.stream();
    let refused = stream.about(ending).into_iter().filter(|record| !record.allowed());
    refused.map(|record| record.text("rule").to_owned()).collect()
}
