//! On whose behalf a run acts. The identity provider and the SPIFFE authority are stand-ins.

mod authority;
mod expiry;
mod provider;
mod records;
mod secrecy;
mod svids;
mod tokens;

use std::time::{SystemTime, UNIX_EPOCH};

use varek_tests::{Launch, Site, any_site, is_brief, skip};

const FAILED: i32 = 125;

fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64
}

/// For checks made before there is a sandbox, which an emulated kernel would only repeat slowly.
fn host_site() -> Option<Site> {
    if is_brief() {
        skip("the kernel plays no part");
        return None;
    }
    Some(any_site())
}

#[track_caller]
fn starts(site: &Site, launch: Launch) {
    launch.shell("echo >started").exited(0);
    std::fs::remove_file(site.path("started")).unwrap();
}

/// Returns the message.
#[track_caller]
fn does_not_start(site: &Site, launch: Launch, why: &str) -> String {
    let run = launch.shell("echo >started").said(why).exited(FAILED);
    assert!(!site.has("started"));
    run.stderr
}
