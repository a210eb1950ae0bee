//! Secrets that reach their server, and that the agent never holds.

use varek_tests::Site;

use super::world::World;
use super::{CURL, INSPECT, on_the_host};

pub const SECRET: &str = "s3cr3t-0f-the-t3st";

/// Rules that send a credential from `store` to `allowed.example.com`, and none to `other.example.com`.
pub fn rules(site: &Site, store: &str) -> String {
    site.write("$SITE/outside/token", SECRET);
    format!(
        "proxy inspect
         credential api from {store}
         allow host allowed.example.com:443
         allow host other.example.com:443
         allow request GET https://allowed.example.com/** credential=api header=Authorization:Bearer
         allow request GET https://other.example.com/**"
    )
}

#[test]
fn a_credential_reaches_its_server_and_nowhere_else() {
    let script = r#"
        env; cat /proc/self/environ /tmp/.varek/* >seen
        cat $SITE/outside/token || true
        get -H "Authorization: Bearer ${VAREK_CRED_API}" --location-trusted https://allowed.example.com/elsewhere
        refused -H "Authorization: Bearer guessed" https://allowed.example.com/private
    "#;
    on_the_host(|site| {
        for store in ["file:$SITE/outside/token", "env:API_KEY"] {
            let world = World::new(site);
            // However wide the policy, the file stays shut.
            let run = world.run(&format!("{}\nallow path $SITE/outside/", rules(site, store)));
            let run = match store {
                "env:API_KEY" => {
                    site.write("$SITE/outside/token", "");
                    run.under(&["env", &format!("API_KEY={SECRET}")]).options(&["--env", "API_KEY"])
                }
                _ => run,
            };
            let run = world.audited(run.shell(&format!("{CURL}{script}"))).said("greetings");
            let run = run.said(if store == "env:API_KEY" {
                "\nAPI_KEY=varek_ph_api_"
            } else {
                "Permission denied"
            });

            let log = world.log("web.log");
            let request = |start| log.lines().find(|line| line.starts_with(start)).expect(start);
            assert!(request("GET allowed.").contains(&format!("Authorization=Bearer {SECRET}")), "{log}");
            assert!(request("GET other.").contains("Bearer varek_ph_api_"), "{log}");
            assert_eq!(log.matches(SECRET).count(), 1);
            world.never_saw(&["/private"]);
            let files = format!("{:?}", site.tree("", false));
            for seen in [&run.stdout, &run.stderr, &files, &site.read(run.log())] {
                assert!(!seen.contains(SECRET));
            }
            assert_eq!(run.stream().find("net.request", "/elsewhere").text("credential"), "api");
        }
    });
}

#[test]
fn a_profile_holds_back_the_users_api_key_under_the_baseline() {
    on_the_host(|site| {
        let world = World::new(site);
        let run = world.enter(site.run_baseline()).options(&["--profile", "claude"]);
        let script = r#"env; get -H "x-api-key: $ANTHROPIC_API_KEY" https://api.anthropic.com/hello"#;
        let run =
            run.under(&["env", &format!("ANTHROPIC_API_KEY={SECRET}")]).shell(&format!("{CURL}{script}"));
        let run = world.audited(run).said("greetings").said("ANTHROPIC_API_KEY=varek_ph_");
        assert!(world.log("web.log").contains(SECRET) && !run.stdout.contains(SECRET));
        assert!(run.stream().refusals().is_empty(), "{:?}", run.stream().refusals());
    });
}

#[test]
fn every_key_stays_hidden_and_works_beside_other_keys_and_the_users_own_rules() {
    on_the_host(|site| {
        let world = World::new(site);
        let script = r#"env; refused https://other.example.com/absent
                        get -H "x-api-key: $ANTHROPIC_API_KEY" https://api.anthropic.com/hello
                        get -H "Authorization: Bearer $ANTHROPIC_AUTH_TOKEN" https://api.anthropic.com/hello
                        curl -s -H "x-api-key: $ANTHROPIC_API_KEY" https://allowed.example.com/hello || true"#;
        let variables = [
            "env",
            &format!("ANTHROPIC_API_KEY={SECRET}-1"),
            &format!("ANTHROPIC_AUTH_TOKEN={SECRET}-2"),
            "ANTHROPIC_BASE_URL=https://api.anthropic.com/",
        ];
        let own = format!(
            "{INSPECT}deny request * https://api.anthropic.com/files/**\nallow request GET https://api.anthropic.com/**"
        );
        let beside_everything = [
            "deny request * https://api.anthropic.com/files/**",
            "allow request GET https://api.anthropic.com/models",
        ]
        .map(|rule| format!("{INSPECT}{rule}\nuse everything"));
        for rules in ["", &own, "use everything", &beside_everything[0], &beside_everything[1]] {
            site.write("$SITE/world/web.log", "");
            let rules = format!("deny path $SITE/world/ write\n{rules}");
            let run = world.run(&rules).options(&["--profile", "claude"]).under(&variables);
            let run = world.audited(run.shell(&format!("{CURL}{script}")));
            let log = world.log("web.log");
            let sent = Vec::from_iter(log.lines().filter(|line| line.contains(SECRET)));
            assert!(
                sent.len() == 2 && sent.iter().all(|line| line.starts_with("GET api.")),
                "{rules}: {log}"
            );
            assert!(
                sent[0].contains(&format!("x-api-key={SECRET}-1"))
                    && sent[1].contains(&format!("Bearer {SECRET}-2"))
            );
            assert!(!run.stdout.contains(SECRET), "{rules}");
        }
    });
}

#[test]
fn a_credential_comes_from_the_vault_that_secrets_conf_names() {
    on_the_host(|site| {
        let world = World::new(site);
        let reply = serde_json::json!({ "lease_id": "", "renewable": false, "data": { "key": SECRET } });
        site.write("$SITE/world/www/v1/secret/app", reply.to_string());
        let settings = "vault_addr = https://other.example.com\nvault_ca = ca.crt\nvault_token_file = token";
        site.write("$SITE/world/secrets.conf", settings);
        let run = |token: &str, more: &str| {
            site.write("$SITE/world/token", token);
            let run = world.run(&format!("{}\n{more}", rules(site, "vault:secret/app#key")));
            let script =
                r#"get -H "Authorization: Bearer ${VAREK_CRED_API}" https://allowed.example.com/hello"#;
            run.options(&["--secrets-conf", "$SITE/world/secrets.conf"]).shell(&format!("{CURL}{script}"))
        };
        run("stale-token", "").exited(125).said("403");
        run("vault-token", "allow path $SITE/world/ readonly").exited(125).said("holds a secret");
        world.never_saw(&[SECRET]);
        world.audited(run("vault-token", "")).said("greetings");
        assert!(world.log("web.log").contains(SECRET));
    });
}

#[test]
fn a_credential_comes_from_secrets_manager_for_a_request_that_is_rightly_signed() {
    const ARN: &str = "arn:aws:secretsmanager:eu-west-1:123456789012:secret:api-AbCdEf";
    on_the_host(|site| {
        let world = World::new(site);
        site.write("$SITE/world/aws.json", serde_json::json!({ ARN: SECRET }).to_string());
        site.write("$SITE/world/secrets.conf", "aws_endpoint = https://other.example.com\naws_ca = ca.crt");
        let run = |key: &str, arn: &str| {
            let script =
                r#"env; get -H "Authorization: Bearer ${VAREK_CRED_API}" https://allowed.example.com/hello"#;
            let keys = ["env", "AWS_ACCESS_KEY_ID=AKIATEST", &format!("AWS_SECRET_ACCESS_KEY={key}")];
            let run = world.run(&rules(site, &format!("aws-sm:{arn}"))).under(&keys);
            run.options(&["--secrets-conf", "$SITE/world/secrets.conf"]).shell(&format!("{CURL}{script}"))
        };
        run("another-key", ARN).exited(125).said("InvalidSignatureException");
        run("aws-secret-key", &format!("{ARN}x")).exited(125).said("ResourceNotFoundException");
        world.never_saw(&[SECRET]);
        let ended = world.audited(run("aws-secret-key", ARN)).said("greetings");
        assert!(world.log("web.log").contains(&format!("Bearer {SECRET}")));
        let seen = site.read(ended.log()) + &ended.stdout;
        assert!(!seen.contains(SECRET) && !seen.contains("aws-secret-key"));

        let fields = serde_json::json!({ "token": "one-field", "password": "another-field" }).to_string();
        site.write("$SITE/world/aws.json", serde_json::json!({ ARN: fields }).to_string());
        run("aws-secret-key", ARN).exited(125).said("ARN#FIELD");
        run("aws-secret-key", &format!("{ARN}#absent")).exited(125).said("no text field");
        world.audited(run("aws-secret-key", &format!("{ARN}#token")));
        assert!(world.log("web.log").contains("Bearer one-field"));
        world.never_saw(&["another-field"]);
    });
}

#[test]
fn a_trusted_mcp_server_gets_only_its_issuers_tokens_and_cannot_name_an_issuer_on_loopback() {
    const URL: &str = "https://allowed.example.com/mcp";
    const SIGN: &str = r#"
        text() { basenc --base64url -w0 | tr -d =; }
        openssl genpkey -algorithm ed25519 -out issuer.key
        key=$(openssl pkey -in issuer.key -pubout -outform der | tail -c32 | text)
        echo '{"keys":[{"kty":"OKP","crv":"Ed25519","x":"'$key'"}]}' >www/keys
        claims='{"iss":"https://other.example.com","aud":"'$1'","exp":9999999999}'
        printf %s.%s $(echo '{"alg":"EdDSA"}' | text) $(echo $claims | text) >signed
        printf %s.%s $(cat signed) $(openssl pkeyutl -sign -rawin -inkey issuer.key -in signed | text)"#;
    on_the_host(|site| {
        let world = World::new(site);
        let sign = || varek_tests::must_succeed(&mut world.command(&["sh", "-ec", SIGN, "sh", URL]));
        let (forged, token, issuer) = (sign(), sign(), "https://other.example.com");
        for (name, document) in [
            (
                "oauth-protected-resource/mcp",
                serde_json::json!({ "resource": URL, "authorization_servers": [issuer] }),
            ),
            (
                "openid-configuration",
                serde_json::json!({ "issuer": issuer, "jwks_uri": format!("{issuer}/keys") }),
            ),
        ] {
            site.write(&format!("$SITE/world/www/.well-known/{name}"), document.to_string());
        }
        site.make("$SITE/world/www/mcp=done");
        let script = format!(
            r#"{CURL}refused -H "Authorization: Bearer {forged}" {URL}; get -H "Authorization: Bearer {token}" {URL}"#
        );
        let run = |more| world.run(&format!("{INSPECT}trust mcp-resource {URL}\n{more}")).shell(&script);
        world.audited(run("")).said("signature").said("done");
        world.audited(run("proxy upstream http://192.0.2.53:3128")).said("done");
        assert!(world.log("web.log").contains("CONNECT other.example.com:443"));

        world.point("other.example.com", "127.0.0.1");
        run("").exited(125).said("loopback");
        world.never_saw(&[&forged, "127.0.0.1"]);
    });
}

#[test]
fn a_trust_bundle_that_the_agent_could_write_refuses_the_start() {
    on_the_host(|site| {
        let world = World::new(site);
        let run = |clause| world.run(&format!("{}\nallow path $SITE/world/ {clause}", INSPECT)).shell("true");
        run("").exited(125).said("could write").said("ca.crt");
        run("readonly").exited(0);

        std::os::unix::fs::symlink(site.path("$SITE/world/ca.crt"), site.path("link.crt")).unwrap();
        let run = site.run(&World::policy(INSPECT)).options(&["--trust-bundle", "$WORK/link.crt"]);
        run.shell("true").exited(125).said("could write").said("link.crt");
    });
}
