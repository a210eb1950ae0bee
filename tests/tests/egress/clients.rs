//! Everyday clients, with no proxy settings, in every mode.

use std::path::Path;

use varek_tests::{is_brief, must_succeed, on_each_backend, skip, wait_until};

use super::world::{World, python};
use super::{INSPECT, MODES};

/// `fetch` is a shell command that prints "greetings" after reaching `$host`. Where the proxy does not inspect, the
/// client meets the server's own certificate, and `trust` is the shell code that makes it accept that.
fn reaches_only_the_allowed_name(rules: &str, prepare: impl Fn(&World), trust: &str, fetch: &str) {
    on_each_backend(|site| {
        let world = World::new(site);
        prepare(&world);
        for (mode, action) in MODES {
            let trust = if mode == INSPECT { "" } else { trust };
            let script = format!(
                "ca=$SITE/world/ca.crt; {trust}
                 fetch() {{ host=$1; {fetch}; }}
                 fetch allowed.example.com
                 if fetch refused.example.com; then exit 1; fi"
            );
            let run = world.audited(world.run(&format!("{mode}\n{rules}")).shell(&script)).said("greetings");
            let stream = run.stream();
            let decided =
                stream.decisions().any(|record| record.text("action") == action && record.allowed());
            assert!(decided, "no {action} was allowed under {mode}");
        }
        world.never_saw(&["refused.example.com", "192.0.2.11"]);
        assert!(!world.log("dns.log").contains("refused"));
    });
}

/// Emulated, these take minutes.
fn can_run(program: &str) -> bool {
    let is_usable = !is_brief() && Path::new(program).exists();
    if !is_usable {
        skip(&format!("needs {program}, and in a virtual machine VAREK_TEST_FULL=1"));
    }
    is_usable
}

#[test]
fn curl() {
    reaches_only_the_allowed_name("", |_| (), "export CURL_CA_BUNDLE=$ca", "curl -fsS https://$host/hello");
}

#[test]
fn git_over_https() {
    let publish = |world: &World| {
        let script = "git init -q git/repository; cd git/repository; cp ../../www/hello .; git add hello
                      git -c user.name=test -c user.email=test@example.com commit -qm hello";
        must_succeed(&mut world.command(&["sh", "-ec", script]));
    };
    let clone = "git clone -q https://$host/git/repository /tmp/$host && cat /tmp/$host/hello";
    if can_run("/usr/bin/git") {
        reaches_only_the_allowed_name("", publish, "export GIT_SSL_CAINFO=$ca", clone);
    }
}

#[test]
fn node_fetch() {
    let fetch = r#"node -e "fetch('https://$host/hello').then(reply => reply.text()).then(console.log)""#;
    if can_run("/usr/bin/node") {
        reaches_only_the_allowed_name("", |_| (), "export NODE_EXTRA_CA_CERTS=$ca", fetch);
    }
}

#[test]
fn java() {
    const SOURCE: &str = "class Fetch {
        public static void main(String[] urls) throws Exception {
            java.net.URI.create(urls[0]).toURL().openStream().transferTo(System.out);
        }
    }";
    let build = |world: &World| {
        world.site.write("Fetch.java", SOURCE);
        let script = "javac Fetch.java
                      keytool -importcert -noprompt -file $SITE/world/ca.crt \
                          -keystore store -storetype JKS -storepass changeit";
        must_succeed(&mut world.site.command(&["sh", "-ec", script]));
    };
    if can_run("/usr/bin/javac") {
        let trust = "export JAVA_TOOL_OPTIONS=-Djavax.net.ssl.trustStore=store";
        // Without it, Java spends seconds on gathering a seed.
        let rules = "allow path exact /dev/random readonly";
        reaches_only_the_allowed_name(rules, build, trust, "java -cp . Fetch https://$host/hello");
    }
}

#[test]
fn python_requests() {
    let Some((python, rules)) = python() else { return };
    let fetch = format!(r#"{python} -c "import requests; print(requests.get('https://$host/hello').text)""#);
    reaches_only_the_allowed_name(&rules, |_| (), "export REQUESTS_CA_BUNDLE=$ca", &fetch);
}

#[test]
fn pip() {
    let Some((python, rules)) = python() else { return };
    let publish = |world: &World| {
        let info = "$SITE/world/greetings-1.dist-info";
        world.site.write(&format!("{info}/METADATA"), "Metadata-Version: 2.1\nName: greetings\nVersion: 1\n");
        world.site.write(&format!("{info}/WHEEL"), "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n");
        world.site.make(&format!("{info}/RECORD= $SITE/world/www/simple/greetings/"));
        let wheel = "www/simple/greetings/greetings-1-py3-none-any.whl";
        must_succeed(&mut world.command(&["python3", "-m", "zipfile", "-c", wheel, info]));
    };
    let options = "-q --retries 0 --no-cache-dir --disable-pip-version-check --target /tmp/$host";
    let install =
        format!("{python} -m pip install {options} -i https://$host/simple greetings && ls /tmp/$host");
    reaches_only_the_allowed_name(&rules, publish, "export PIP_CERT=$ca", &install);
}

#[test]
fn the_mcp_sdk_calls_an_allowed_tool_and_no_other() {
    const URL: &str = "https://allowed.example.com:8443/mcp";
    let Some((python, rules)) = python() else { return };
    on_each_backend(|site| {
        let mut world = World::new(site);
        site.write("peer.py", include_str!("mcp_peer.py"));
        world.serve(&[&python, "$WORK/peer.py", "serve"]);
        wait_until("the MCP server listens", || world.is_listening(8443));
        let rules = format!(
            "proxy inspect
             proxy ports 8443
             allow host allowed.example.com:8443
             allow mcp {URL} tools/call search
             allow mcp {URL} tools/call confer
             allow mcp {URL} rpc.response
             deny mcp {URL} tools/call
             allow mcp {URL} *
             allow request GET {URL}
             allow request DELETE {URL}
             {rules}"
        );
        let run = world.run(&rules).output(&[&python, "peer.py", "call", URL, "search", "erase", "search"]);
        let run = world.audited(run).said("search done").said("erase error -32000");
        assert_eq!(world.log("tools.log"), "search\nsearch\n");
        let stream = run.stream();
        assert!(stream.find("net.mcp", "#search").allowed() && !stream.find("net.mcp", "#erase").allowed());

        let run = world.run(&rules).output(&[&python, "peer.py", "call", URL, "confer"]);
        assert!(world.audited(run).said("confer done").stream().find("net.mcp", "#rpc.response#").allowed());
    });
}
