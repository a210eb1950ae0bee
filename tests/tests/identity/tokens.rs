//! Each check of a user's token, failing on its own beside a token that differs only there.

use ring::hmac;
use serde_json::{Value, json};

use super::provider::{DISCOVERY, Provider, TOKEN, changed, encode};
use super::{does_not_start, host_site, now, starts};

#[test]
fn each_claim_is_checked() {
    let Some(site) = &host_site() else { return };
    let provider = Provider::start(site);
    let acting = |depth| {
        (0..depth).fold(Value::Null, |inner, _| changed(json!({ "sub": "a" }), json!({ "act": inner })))
    };
    for (claim, good, bad, why) in [
        ("iss", json!(provider.url), json!(format!("{}/", provider.url)), "the policy does not trust"),
        ("iss", json!(provider.url), json!([provider.url]), "wrong type"),
        ("iss", json!(provider.url), Value::Null, "has no `iss`"),
        ("aud", json!("varek"), json!("varek2"), "another audience"),
        ("aud", json!(["other", "varek"]), json!(["other"]), "another audience"),
        ("aud", json!(["varek"]), Value::Null, "has no `aud`"),
        ("sub", json!("a"), json!(""), "has no `sub`"),
        ("sub", json!("7"), Value::Null, "has no `sub`"),
        ("exp", json!(now() + 600), json!(now() - 1), "has expired"),
        ("exp", json!(now() as f64 + 600.5), json!(now() + 59), "expires within 60 seconds"),
        ("exp", json!(1e300), json!(format!("{}", now() + 600)), "wrong type"),
        ("exp", json!(now() + 600), Value::Null, "has no `exp`"),
        ("nbf", json!(now() + 30), json!(now() + 600), "not valid yet"),
        ("iat", Value::Null, json!(now() + 600), "issued in the future"),
        ("act", acting(8), acting(9), "more than 8 deep"),
        ("act", acting(1), json!({ "iss": "a" }), "has no `act.sub`"),
        ("more", json!("x".repeat(40_000)), json!("x".repeat(50_000)), "over 64 KiB"),
    ] {
        starts(site, provider.run(&provider.token(json!({ claim: good }))));
        let token = provider.token(json!({ claim: bad }));
        let message = does_not_start(site, provider.run(&token), why);
        assert!(token.split('.').all(|part| !message.contains(part)), "{message}");
    }
    let twice = provider.claims(json!({})).to_string().replacen('{', r#"{"sub":"root","#, 1);
    does_not_start(site, provider.run(&provider.sign("ES256", json!({ "alg": "ES256" }), twice)), "repeated");
}

#[test]
fn each_algorithm_verifies_and_none_stands_in_for_another() {
    let Some(site) = &host_site() else { return };
    let provider = Provider::start(site);
    let (rsa, [curve, edwards]) = (provider.rsa_key(2048), provider.keys());
    let shared = json!({ "kid": "shared", "kty": "oct", "k": encode("secret") });
    let unknown = json!({ "kid": "later", "kty": "AKP", "use": 7 });
    provider.publish([unknown, rsa.clone(), provider.rsa_key(1024), curve, edwards, shared]);
    let claims = provider.claims(json!({}));
    let sign =
        |method, alg: &str, kid: &str| provider.sign(method, json!({ "alg": alg, "kid": kid }), &claims);
    for (alg, kid) in [("RS256", "rsa2048"), ("PS256", "rsa2048"), ("ES256", "curve"), ("EdDSA", "edwards")] {
        let token = sign(alg, alg, kid);
        starts(site, provider.run(&token));
        let [header, _, signature] = token.split('.').collect::<Vec<_>>()[..] else { unreachable!() };
        let edited = encode(provider.claims(json!({ "sub": "root" })).to_string());
        does_not_start(site, provider.run(&format!("{header}.{edited}.{signature}")), "do not verify");
        does_not_start(site, provider.run(token.strip_suffix(signature).unwrap()), "do not verify");
    }
    for (token, why) in [
        (sign("RS256", "PS256", "rsa2048"), "do not verify"),
        (sign("RS256", "RS256", "rsa1024"), "do not verify"),
        (sign("EdDSA", "EdDSA", "curve"), "names no key"),
        (sign("ES256", "ES256", "rsa2048"), "names no key"),
        (sign("ES256", "ES256", "shared"), "names no key"),
        (sign("ES256", "ES256", "absent"), "names no key"),
        (sign("ES256", "none", "curve"), "the algorithm `none`"),
    ] {
        does_not_start(site, provider.run(&token), why);
    }

    let unsigned = |header: Value| format!("{}.{}", encode(header.to_string()), encode(claims.to_string()));
    for alg in ["none", "None"] {
        let token = unsigned(json!({ "alg": alg })) + ".";
        does_not_start(site, provider.run(&token), &format!("the algorithm `{alg}`"));
    }
    // Key confusion: what the issuer publishes, used as a shared secret.
    let public = provider.openssl(&["rsa", "-in", "rsa2048", "-pubout"]);
    for (kid, secret) in [("rsa2048", &*public), ("rsa2048", &rsa.to_string()), ("shared", "secret")] {
        let text = unsigned(json!({ "alg": "HS256", "kid": kid }));
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), text.as_bytes());
        does_not_start(site, provider.run(&format!("{text}.{}", encode(tag))), "the algorithm `HS256`");
    }
}

#[test]
fn a_key_serves_only_its_declared_use() {
    let Some(site) = &host_site() else { return };
    let provider = Provider::start(site);
    let ([curve, _], token) = (provider.keys(), provider.token(json!({})));
    for (member, good, bad) in [
        ("use", json!("sig"), json!("enc")),
        ("alg", json!("ES256"), json!("ES384")),
        ("key_ops", json!(["verify"]), json!(["encrypt"])),
        ("crv", json!("P-256"), json!("P-384")),
    ] {
        provider.publish([changed(curve.clone(), json!({ member: good }))]);
        starts(site, provider.run(&token));
        provider.publish([changed(curve.clone(), json!({ member: bad }))]);
        does_not_start(site, provider.run(&token), "names no key");
    }
}

#[test]
fn a_token_cannot_choose_its_keys() {
    let Some(site) = &host_site() else { return };
    let (provider, other) = (Provider::start(site), Provider::start(site));
    provider.serve("/other", json!({ "keys": other.keys() }));
    let claims = provider.claims(json!({}));
    let pointing =
        json!({ "alg": "ES256", "jku": format!("{}/other", provider.url), "jwk": other.keys()[0] });
    starts(site, provider.run(&provider.sign("ES256", pointing.clone(), &claims)));
    does_not_start(site, provider.run(&other.sign("ES256", pointing, &claims)), "do not verify");
    assert_eq!(provider.asked(), [DISCOVERY, "/keys", DISCOVERY, "/keys"]);

    let critical = json!({ "alg": "ES256", "crit": ["tenant"], "tenant": 1 });
    does_not_start(site, provider.run(&provider.sign("ES256", critical, &claims)), "critical header");
    let elsewhere = provider.token(json!({ "iss": format!("{}/elsewhere", provider.url) }));
    does_not_start(site, provider.run(&elsewhere), "does not trust");
    assert_eq!(provider.asked(), [""; 0]);

    // One trusted issuer does not speak for another.
    let both = provider.line() + &other.line();
    starts(site, provider.run_under(&both, &provider.token(json!({}))));
    does_not_start(site, provider.run_under(&both, &other.token(claims)), "do not verify");
}

#[test]
fn keys_come_from_the_policy_or_from_the_issuer_itself() {
    let Some(site) = &host_site() else { return };
    let provider = Provider::start(site);
    let (url, token) = (&provider.url, provider.token(json!({})));
    starts(site, provider.run(&token));
    let without_authority = site.run(&provider.line()).options(&["--on-behalf-of", TOKEN]);
    does_not_start(site, without_authority, "certificate");
    for (issuer, keys, why) in [
        ("https://example.com", format!("{url}/keys"), "is that of `https://example.com`"),
        (url, format!("{url}/keys").replace("https", "http"), "not an https URL"),
        (url, format!("{url}/absent"), "404"),
        (url, format!("{url}{DISCOVERY}"), "not a JSON Web Key Set"),
    ] {
        provider.serve(DISCOVERY, json!({ "issuer": issuer, "jwks_uri": keys }));
        does_not_start(site, provider.run(&token), why);
    }
    provider.withdraw(DISCOVERY);
    does_not_start(site, provider.run(&token), "cannot get the keys");
    starts(site, provider.run_under(&format!("trust issuer {url} audience varek jwks {url}/keys"), &token));

    let issuer = format!("{url}/tenant/");
    let metadata = json!({ "issuer": issuer, "jwks_uri": format!("{url}/keys") });
    provider.serve("/.well-known/oauth-authorization-server/tenant", metadata);
    let token = provider.token(json!({ "iss": issuer }));
    starts(site, provider.run_under(&format!("trust issuer {issuer} audience varek"), &token));
}

#[test]
fn a_file_holds_one_token_however_it_was_saved() {
    let Some(site) = &host_site() else { return };
    let provider = Provider::start(site);
    let token = provider.token(json!({}));
    starts(site, provider.run(&format!("\u{feff}\t{token} \r\n\r\n")));
    for text in [String::new(), format!("{token}\n{token}"), format!("Bearer {token}"), format!("{token}.")] {
        does_not_start(site, provider.run(&text), "not one signed JWT");
    }
    does_not_start(site, provider.run_from(&provider.line(), "absent"), "cannot read absent");
    does_not_start(site, provider.run_from(&provider.line(), "/dev/zero"), "over 1 MiB");
    let message = does_not_start(site, provider.run_from(&provider.line(), &token), "cannot read");
    assert!(!message.contains(token.rsplit('.').next().unwrap()), "{message}");
}

#[test]
fn a_ceiling_requires_a_user_and_says_whose_word_counts() {
    let Some(site) = &host_site() else { return };
    let (provider, other) = (Provider::start(site), Provider::start(site));
    let (url, token) = (&provider.url, provider.token(json!({})));
    starts(site, site.run(&provider.line()));
    does_not_start(site, site.run("require on-behalf-of"), "--on-behalf-of FILE");
    does_not_start(site, provider.run_under("", &token), "add `trust issuer");

    site.write("../ceiling", format!("require on-behalf-of\n{}use everything", provider.line()));
    let ceiling = ["--ceiling", "$SITE/ceiling"];
    let beneath = |rules: &str, token: &str| provider.run_under(rules, token).options(&ceiling);
    starts(site, beneath("", &token));
    starts(site, beneath(&provider.line(), &token));
    does_not_start(site, site.run("").options(&ceiling), "require on-behalf-of");
    does_not_start(site, site.run("").options(&ceiling).options(&["--dry-run"]), "require on-behalf-of");
    does_not_start(site, beneath(&other.line(), &token), "the policy does not trust");
    does_not_start(site, beneath(&other.line(), &other.token(json!({}))), "the ceiling does not trust");
    let own_audience = provider.token(json!({ "aud": "own" }));
    does_not_start(
        site,
        beneath(&format!("trust issuer {url} audience own"), &own_audience),
        "another audience",
    );

    let outliving = ["--on-behalf-of-expiry", "record"];
    starts(
        site,
        provider.run_under(&format!("require on-behalf-of\n{}", provider.line()), &token).options(&outliving),
    );
    does_not_start(site, beneath("", &token).options(&outliving), "no run outlives its token");
    let for_both = provider.token(json!({ "aud": ["own", "varek"] }));
    let run = beneath(&format!("trust issuer {url} audience own"), &for_both).shell("true").exited(0);
    site.varek(&["audit", run.log(), "--json"]).exited(0).said(r#""ceiling_audiences":["varek"]"#);

    let own_authority = ["--on-behalf-of", TOKEN, "--trust-bundle", &provider.file("ca.crt")];
    site.write(TOKEN, &token);
    starts(site, site.run(&provider.line()).options(&own_authority));
    does_not_start(site, site.run(&provider.line()).options(&own_authority).options(&ceiling), "certificate");

    provider.serve("/other", json!({ "keys": other.keys() }));
    let own_keys = format!("trust issuer {url} audience varek jwks {url}/other");
    let forged = other.token(json!({ "iss": url }));
    starts(site, provider.run_under(&own_keys, &forged));
    does_not_start(site, beneath(&own_keys, &forged), "do not verify");
}

#[test]
fn the_hosts_ceiling_takes_only_the_hosts_authorities() {
    let Some(site) = &host_site() else { return };
    if !varek_tests::is_root() {
        return varek_tests::skip("it mounts its own /etc");
    }
    let provider = Provider::start(site);
    site.write("../etc/varek/ceiling.policy", provider.line() + "use everything");
    let script = r#"mount -t overlay -o "lowerdir=$0:/etc" none /etc && exec "$@""#;
    let run = || {
        provider.run(&provider.token(json!({}))).under(&["unshare", "-m", "sh", "-c", script, "$SITE/etc"])
    };
    does_not_start(site, run(), "certificate");
    site.write("../etc/varek/secrets.conf", format!("oidc_ca = {}", provider.file("ca.crt")));
    starts(site, run());
}
