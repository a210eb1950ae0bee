//! Plans: the gate, held runs, and generated plans.

mod frameworks;
mod gate;
mod generate;
mod held;
mod upstream;

use varek_tests::{Finished, Launch, Site, Stream};

const PLAN: &str = "$SITE/policies/plan";

/// What the probe and the system's programs open.
const RUNTIME: &str = "plan 1.35
action usr file_open /usr/ open=read
action etc file_open /etc/ open=read
action proc file_open /proc/self/ open=read
action cpu file_open /sys/devices/system/cpu/ open=read
action null file_open /dev/null
action random file_open /dev/urandom open=read
";

fn write_plan(site: &Site, text: &str) {
    site.write(PLAN, site.expand(text));
}

/// Holds the run to the runtime's steps and these.
fn held<'a>(site: &Site, run: Launch<'a>, steps: &str) -> Launch<'a> {
    write_plan(site, &format!("{RUNTIME}{steps}"));
    run.options(&["--plan", PLAN, "--hold-to-plan"])
}

/// The stream must pass the audit as one of this plan.
#[track_caller]
fn audited(site: &Site, run: &Finished) -> Stream {
    site.varek(&["audit", run.log(), "--plan", PLAN]).exited(0);
    run.stream()
}

/// Each step of a plan's text, without its label.
fn steps_of(site: &Site, text: &str) -> Vec<String> {
    let steps = text.lines().filter_map(|line| line.strip_prefix("action ")?.split_once(' '));
    steps.map(|(_, step)| site.abbreviate(step)).collect()
}
