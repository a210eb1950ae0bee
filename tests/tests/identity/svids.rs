//! Each check of an agent's SVID, failing on its own beside one that passes.

use rcgen::{BasicConstraints, ExtendedKeyUsagePurpose, IsCa, KeyUsagePurpose, SanType};
use varek_tests::{Launch, Site};

use super::authority::{Authority, BUNDLE, Change, ID, SVID, TRUST, uri, valid};
use super::{does_not_start, host_site, starts};

pub fn run<'a>(site: &'a Site, rules: &str, parts: &[String]) -> Launch<'a> {
    site.write(SVID, parts.concat());
    site.run(rules).options(&["--agent-svid", SVID])
}

#[test]
fn each_property_of_the_leaf_is_checked() {
    let Some(site) = &host_site() else { return };
    let root = Authority::trusted(site);
    starts(site, run(site, TRUST, &root.issue(&|_| ())));
    let also_named =
        root.issue(&|it| it.subject_alt_names.push(SanType::DnsName("a.org".try_into().unwrap())));
    starts(site, run(site, TRUST, &also_named));
    let flaws: [(Change, &str); 8] = [
        (&|it| valid(it, -3600, -2), "has expired"),
        (&|it| valid(it, 600, 3600), "not valid yet"),
        (&|it| it.is_ca = IsCa::Ca(BasicConstraints::Unconstrained), "an authority's certificate"),
        (&|it| it.key_usages.push(KeyUsagePurpose::KeyCertSign), "an authority's certificate"),
        (&|it| it.key_usages = vec![KeyUsagePurpose::KeyAgreement], "lacks digitalSignature"),
        (&|it| it.extended_key_usages = vec![ExtendedKeyUsagePurpose::CodeSigning], "Eku"),
        (&|it| it.subject_alt_names.clear(), "has 0 URI names"),
        (&|it| it.subject_alt_names.push(uri("https://example.org/")), "has 2 URI names"),
    ];
    for (flaw, why) in flaws {
        does_not_start(site, run(site, TRUST, &root.issue(flaw)), why);
    }
    let named = |id: &str| run(site, TRUST, &root.issue(&|it| it.subject_alt_names = vec![uri(id)]));
    for id in [
        "https://example.org/a",
        "spiffe://example.org",
        "spiffe://example.org/a/../b",
        "spiffe://example.org:1/a",
    ] {
        does_not_start(site, named(id), "not the SPIFFE ID of a workload");
    }
    does_not_start(site, named("spiffe://example.org.other/a"), "the policy does not trust");
}

#[test]
fn a_certificate_counts_only_with_its_key() {
    let Some(site) = &host_site() else { return };
    let root = Authority::trusted(site);
    let ([certificate, key], [_, other]) = (root.issue(&|_| ()), root.issue(&|_| ()));
    starts(site, run(site, TRUST, &[format!("\u{feff}{key}\n{certificate}").replace('\n', "\r\n")]));
    does_not_start(site, run(site, TRUST, &[certificate.clone(), other]), "not its certificate's");
    site.write("../outside/key", &key);
    does_not_start(site, run(site, TRUST, &[key]), "not X.509 certificates");
    let alone = [certificate];
    does_not_start(site, run(site, TRUST, &alone), "no private key");
    starts(site, run(site, TRUST, &alone).options(&["--agent-svid-key", "$SITE/outside/key"]));
}

#[test]
fn the_chain_must_lead_to_the_bundle_of_its_own_domain() {
    let Some(site) = &host_site() else { return };
    let (root, stranger) = (Authority::trusted(site), Authority::new(None, &|_| ()));
    let through = |change: Change| {
        let middle = Authority::new(Some(&root), change);
        [middle.issue(&|_| ()).concat(), middle.pem]
    };
    starts(site, run(site, TRUST, &through(&|_| ())));
    does_not_start(site, run(site, TRUST, &through(&|_| ())[..1]), "not issued by");
    does_not_start(site, run(site, TRUST, &through(&|it| it.is_ca = IsCa::ExplicitNoCa)), "not issued by");
    let may_not_sign = through(&|it| it.key_usages = vec![KeyUsagePurpose::DigitalSignature]);
    does_not_start(site, run(site, TRUST, &may_not_sign), "not issued by");
    does_not_start(site, run(site, TRUST, &through(&|it| valid(it, -3600, -2))), "has expired");

    // It has the root's name, and brings its own certificate along.
    let foreign = [stranger.issue(&|_| ()).concat(), stranger.pem.clone()];
    does_not_start(site, run(site, TRUST, &foreign), "not issued by");
    does_not_start(site, run(site, "", &foreign), "add `trust spiffe");
    site.write("../outside/second", &stranger.pem);
    let second = |domain: &str| format!("{TRUST}trust spiffe {domain} bundle $SITE/outside/second");
    does_not_start(site, run(site, &second("other.org"), &foreign), "not issued by");
    starts(site, run(site, &second("example.org"), &foreign));
    site.write("../ceiling", site.expand(&format!("{TRUST}use everything")));
    let ceiling = ["--ceiling", "$SITE/ceiling"];
    does_not_start(site, run(site, &second("example.org"), &foreign).options(&ceiling), "not issued by");
    starts(site, run(site, "", &root.issue(&|_| ())).options(&ceiling));

    let lapsed = Authority::new(None, &|it| valid(it, -3600, -2));
    site.write(BUNDLE, lapsed.pem.clone() + &stranger.pem);
    starts(site, run(site, TRUST, &foreign));
    does_not_start(site, run(site, TRUST, &lapsed.issue(&|_| ())), "has expired");
    site.write(BUNDLE, ID);
    does_not_start(site, run(site, TRUST, &foreign), "cannot use the trust bundle");
}
