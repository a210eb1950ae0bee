//! Host names and the proxy, in a network that several containers share, as a pod's do.

use serde_json::json;
use varek_tests::{Agent, must_succeed};
use varek_vm_tests::WITH_OWN_ETC;

use super::node::{Node, needs, site};
use super::world::World;

pub const NAMES: &str = "allow host allowed.example.com:80\nallow exec /usr/bin/curl";
pub const PROXY: &str = "proxy on\nallow host allowed.example.com:443\nallow exec /usr/bin/curl";
const INSPECT: &str = "
proxy inspect
require on-behalf-of
trust issuer https://other.example.com audience varek jwks https://other.example.com/keys
allow host allowed.example.com:443
deny request * https://allowed.example.com/private
allow request GET https://allowed.example.com/**
allow exec /usr/bin/curl
";

/// Stands in for an identity provider, whose keys only the containers' network can reach.
const ISSUE_TOKEN: &str = r#"
encode() { basenc --base64url -w0 | tr -d =; }
openssl genpkey -algorithm ed25519 -out issuer.key
public=$(openssl pkey -in issuer.key -pubout -outform DER | tail -c 32 | encode)
printf '{"keys":[{"kty":"OKP","crv":"Ed25519","kid":"one","x":"%s"}]}' "$public" > www/keys
claims='{"iss":"https://other.example.com","aud":"varek","sub":"user-1","iat":%d,"exp":%d}'
printf %s.%s "$(printf '{"alg":"EdDSA","kid":"one"}' | encode)" \
    "$(printf "$claims" "$(date +%s)" "$(date -d 1hour +%s)" | encode)" > signed
printf %s.%s "$(cat signed)" "$(openssl pkeyutl -sign -rawin -inkey issuer.key -in signed | encode)" > token
"#;

/// Fetches the first address, and must be refused the second. `other` has the address of `allowed`.
pub fn visits(allowed: &str, refused: &str) -> String {
    format!("curl -fsS {allowed} && ! curl -fsS {refused}")
}

#[test]
fn containers_that_share_a_network_each_have_their_own_names_and_proxy() {
    needs!("6.1": "runc", "crun");
    let site = site();
    let (node, world) = (Node::start(&site), World::new(&site));
    let config = |name: &str, argv: &[&str]| {
        let mut config = node.config(name, argv);
        config["linux"]["namespaces"][4]["path"] = json!(world.network());
        config
    };

    node.pack("names", NAMES);
    let mut first = Agent::start(&site, node.launch("runc", "names", &config("names", &["/probe"])), None);
    let script = visits("http://allowed.example.com/hello", "http://refused.example.com/hello");
    first.expect(&format!(
        "sh {script} -> ok 0
         connect 192.0.2.11:80 -> EACCES
         # As musl asks the resolver, and as nothing may ask another.
         udp asker
         send sendto asker 127.53.53.53:53 question
         send sendto asker 192.0.2.53:53 question -> EACCES
         send sendto asker 127.53.54.1:53 question -> EACCES",
        script = script.replace("-fsS", "-fsSo /dev/null"),
    ));

    node.pack("inspect", INSPECT);
    let script = visits("https://allowed.example.com/hello", "https://allowed.example.com/private");
    let bundle = node.bundle("inspect", &config("inspect", &["/bin/sh", "-c", &script]));
    let (policy, trust) = ("$STATE/packs/inspect.policy", "$SITE/world/ca.crt");
    let prepare = ["container", "prepare", "--policy", policy, "--trust-bundle", trust, &bundle];
    site.varek(&prepare).exited(2).said("given a token");
    must_succeed(&mut world.command(&["sh", "-ec", ISSUE_TOKEN]));
    site.varek(&[&prepare[..], &["--on-behalf-of", "$SITE/world/token"]].concat()).exited(0);
    node.finish(node.plain("crun", &["run", "--bundle", &bundle, "inspect"])).exited(0).said("greetings");
    let stream = node.audited("inspect");
    assert!(
        stream.find("net.request", "/hello").allowed() && !stream.find("net.request", "/private").allowed()
    );
    assert_eq!(stream.event("run_start").0["on_behalf_of"]["user"]["subject"], "user-1");
    world.never_saw(&["private"]);

    first.finish();
    let stream = node.audited("names");
    assert!(stream.find("net.connect", "192.0.2.10:80").allowed());
    assert!(!stream.find("net.connect", "192.0.2.11:80").allowed());
    assert!(!world.log("dns.log").contains("refused"));
}

#[test]
fn under_a_ceiling_the_nodes_name_server_counts_and_not_the_images() {
    needs!("6.12": "crun");
    let site = site();
    let (node, world) = (Node::start(&site), World::new(&site));
    node.pack("names", NAMES);
    let mut config = node.config("names", &["/usr/bin/curl", "-fsS", "http://allowed.example.com/hello"]);
    config["linux"]["namespaces"][4]["path"] = json!(world.network());
    site.write("$SITE/etc/varek/ceiling.policy", "use everything");
    let run = |nodes_server: &str| {
        site.write("$SITE/etc/resolv.conf", format!("nameserver {nodes_server}"));
        let (wrapped, mut command) = (node.launch("crun", "names", &config), site.command(&WITH_OWN_ETC));
        command.arg(wrapped.get_program()).args(wrapped.get_args());
        node.finish(command)
    };
    // The image names the world's server, and nothing answers at the other address.
    run("192.0.2.10").exited(6);
    assert_eq!(world.log("dns.log"), "");
    run("192.0.2.53").exited(0).said("greetings");
}
