//! `ask` rules, and the people and grants that answer them.

mod answers;
mod grants;
mod kinds;

use varek_tests::{Backend, Daemon, Finished, Site, is_brief, on_each_backend, skip};

const ASK_OUT: &str = "ask path $WORK/out/ write";

/// Runs a test with a store and live runs of its own, for which a guest must start one more daemon.
fn alone(test: impl Fn(&Site)) {
    if is_brief() {
        return skip("it is slow when emulated; set VAREK_TEST_FULL=1");
    }
    on_each_backend(|usual| {
        let site = Site::with_own_state(usual.backend);
        let _daemon = (site.backend == Backend::Bpf).then(|| Daemon::start(&site));
        site.make("out/file= out/other=");
        test(&site);
    });
}

/// The reasons of the run's refusals of such objects, once its stream has passed the audit.
fn refusals(site: &Site, ended: &Finished, ending: &str) -> Vec<String> {
    site.varek(&["audit", ended.log()]).exited(0);
    let stream = ended.stream();
    let refused = stream.about(ending).into_iter().filter(|record| !record.allowed());
    refused.map(|record| record.text("rule").to_owned()).collect()
}
