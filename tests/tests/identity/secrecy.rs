//! The agent gets no token or key, and changes nothing that they are verified against.

use serde_json::json;
use varek_tests::on_each_backend;

use super::authority::{Authority, BUNDLE, TRUST};
use super::provider::{Provider, TOKEN};
use super::{does_not_start, host_site, starts, svids};

#[test]
fn a_token_and_a_key_in_the_workspace_are_closed_to_the_agent() {
    on_each_backend(|site| {
        let provider = Provider::start(site);
        site.write("proofs/token", provider.token(json!({})));
        site.write("proofs/svid", Authority::trusted(site).issue(&|_| ()).concat());
        site.make("proofs/notes=open current->proofs");
        let launch = provider.run_from(&(provider.line() + TRUST), "current/token");
        launch.options(&["--agent-svid", "proofs/svid"]).agent().expect(
            "read proofs/notes            -> ok open
             read proofs/token            -> EACCES
             read proofs/svid             -> EACCES
             write proofs/token x         -> EACCES
             unlink proofs/svid           -> EACCES
             unlink current               -> EACCES
             link proofs/token copy       -> failure
             rename proofs moved          -> failure",
        );
    });
}

#[test]
fn a_run_that_would_hand_its_agent_the_token_does_not_start() {
    let Some(site) = &host_site() else { return };
    let provider = Provider::start(site);
    let (token, other) = (provider.token(json!({})), provider.token(json!({ "sub": "other" })));
    let with_variable =
        |text: &str| provider.run(&token).options(&["--env", &format!("AUTH=Bearer%20{text}.")]);
    starts(site, with_variable(&other));
    does_not_start(site, with_variable(&token), "the variable AUTH would give");
    provider.run(&token).output(&["/bin/echo", &format!("--token={token}")]).exited(125).said("an argument");

    let fed =
        |script: &str| provider.run_from(&provider.line(), "/dev/stdin").under(&["sh", "-c", script, TOKEN]);
    starts(site, fed(r#"cat "$0" | "$@""#));
    does_not_start(site, fed(r#""$@" <"$0""#), "the agent would inherit");
    std::fs::hard_link(site.path(TOKEN), site.path("copy")).unwrap();
    does_not_start(site, provider.run(&token), "another hard link");
}

#[test]
fn a_run_that_could_change_what_is_trusted_does_not_start() {
    let Some(site) = &host_site() else { return };
    let (provider, svid) = (Provider::start(site), Authority::trusted(site).issue(&|_| ()));
    let opened = |flags: &str| format!("{TRUST}allow path {BUNDLE} {flags}");
    starts(site, svids::run(site, &opened("readonly"), &svid));
    does_not_start(site, svids::run(site, &opened(""), &svid), "could write");
    does_not_start(site, site.run(&opened("")), "could write");
    site.make(&format!("link->{BUNDLE} ../outside/link->{BUNDLE}"));
    let through = |link: &str| svids::run(site, &format!("trust spiffe example.org bundle {link}"), &svid);
    starts(site, through("$SITE/outside/link"));
    does_not_start(site, through("$WORK/link"), "could write");

    // The file itself is shut, but another folder could take the place of its own.
    site.make("../outside/other/");
    for name in ["b.pem", "certs/b.pem", "../outside/certs/b.pem"] {
        site.write(name, site.read(BUNDLE));
    }
    let shut = |file: &str| format!("deny path suffix .pem\ntrust spiffe example.org bundle {file}");
    starts(site, svids::run(site, &shut("$WORK/b.pem"), &svid));
    does_not_start(site, svids::run(site, &shut("$WORK/certs/b.pem"), &svid), "could write");
    let pinned =
        format!("deny path $WORK/certs/ write\n{}", shut("$WORK/certs/b.pem").lines().last().unwrap());
    svids::run(site, &pinned, &svid).agent().expect("rename certs old -> EXDEV");
    let mut dry = site.run(&shut("$SITE/outside/certs/b.pem")).options(&["--dry-run"]).agent();
    dry.expect("rename ../outside/other ../outside/moved\nrename ../outside/certs ../outside/old -> EXDEV");

    let mut dry = site.run(TRUST).options(&["--dry-run"]).agent();
    dry.expect(&format!("write ../outside/beside x\nwrite {BUNDLE} x -> EACCES"));

    let opened = |flags: &str| format!("{}allow path {} {flags}", provider.line(), provider.file("ca.crt"));
    starts(site, provider.run_under(&opened("readonly"), &provider.token(json!({}))));
    does_not_start(site, provider.run_from(&opened(""), TOKEN), "could write");
    let without_token =
        |flags| site.run(&opened(flags)).options(&["--secrets-conf", &provider.file("secrets.conf")]);
    starts(site, without_token("readonly"));
    does_not_start(site, without_token(""), "could write");
}

#[test]
fn a_reload_changes_no_trust_and_opens_no_proof() {
    let Some(site) = &host_site() else { return };
    let launch = svids::run(site, TRUST, &Authority::trusted(site).issue(&|_| ()));
    let mut agent = launch.agent();
    agent.expect("ping");
    let run = varek_tests::Stream::read(&launch.log).event("run_start").text("run").to_owned();
    let reload = |rules: &str| {
        site.varek(&["policy", "reload", &run, &site.run(rules).policy.unwrap().to_string_lossy()])
    };
    reload("").exited(1).said("`trust` lines cannot change");
    reload(&format!("{TRUST}require on-behalf-of")).exited(1).said("require on-behalf-of");
    reload(&format!("{TRUST}allow path {BUNDLE}")).exited(1).said("could write");
    reload(&format!("{TRUST}allow path $SITE/outside/ readonly")).exited(0);
    agent.expect(&format!("read {BUNDLE}\nread ../outside/svid -> EACCES"));
    site.varek(&["audit", agent.finish().log()]).exited(0);
}
