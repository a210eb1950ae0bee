//! Containers and policies that cannot be carried. Each differs in one thing from one that starts.

use serde_json::{Value, json};

use super::node::{Node, needs, site};

const MARK: [&str; 3] = ["/bin/sh", "-c", "echo > started"];

#[test]
fn a_container_or_a_policy_that_cannot_be_carried_does_not_start_and_is_told_why() {
    needs!("6.1": "runc", "crun");
    let site = site();
    let node = Node::start(&site);
    let fit = node.config("app", &MARK);
    let refused = |run: varek_tests::Finished, why: &str| {
        assert!(!run.said(why).status.success() && !site.has("started"), "{why}");
    };

    site.write("$SITE/outside/notes", "a line of the node's");
    let policies = [
        ("credential key from env:HOME\nproxy inspect", "does not carry `credential` lines"),
        ("ask path /work/file", "does not carry `ask` rules"),
        ("trust spiffe example.org bundle /etc/motd", "does not carry `trust spiffe`"),
        ("limit output 1M", "does not carry `limit output`"),
        (&site.expand("include $SITE/outside/notes"), "No such file"),
        ("allow exec /opt/allowed argv x", "the hook cannot see arguments (/.varek/packs/app.policy:1)"),
        ("limit pids 50", "pids limit must be no higher"),
        ("expect deny read /etc/motd", "does not hold"),
    ];
    for (rules, why) in policies {
        node.pack("app", rules);
        refused(node.run("runc", "app", &fit), why);
    }

    node.pack("app", "limit pids 50");
    let mut fit = fit;
    fit["linux"]["resources"] = json!({ "pids": { "limit": 50 } });
    let changes: [(&str, Value, &str); 5] = [
        ("/process/user/uid", json!(0), "other than root"),
        ("/process/capabilities/bounding", json!(["CAP_CHOWN"]), "drop all capabilities"),
        ("/process/noNewPrivileges", json!(false), "noNewPrivileges"),
        ("/linux/namespaces/4/type", json!("cgroup"), "`net` namespace"),
        ("/mounts/3/source", json!(site.state), "VAREK's own"),
    ];
    for (place, value, why) in changes {
        let mut config = fit.clone();
        *config.pointer_mut(place).unwrap() = value;
        refused(node.run("runc", "app", &config), why);
    }

    // A runtime that builds a more lenient filter than it was asked for.
    let bundle = node.bundle("app", &fit);
    site.varek(&["container", "prepare", "--policy", "$STATE/packs/app.policy", &bundle]).exited(0);
    let mut config: Value = serde_json::from_str(&site.read(&format!("{bundle}/config.json"))).unwrap();
    let rules = config["linux"]["seccomp"]["syscalls"].as_array_mut().unwrap();
    rules.push(json!({ "names": ["io_uring_setup"], "action": "SCMP_ACT_ALLOW" }));
    refused(
        node.finish(node.plain("crun", &["run", "-b", &node.bundle("app", &config), "app"])),
        "io_uring_setup",
    );

    node.run("runc", "app", &fit).exited(0);
    assert!(site.has("started"));
}

#[test]
fn an_image_can_neither_swap_the_nodes_policies_nor_have_the_warden_read_its_files() {
    needs!("6.12": "runc", "crun");
    let site = site();
    let node = Node::start(&site);
    node.pack("app", "allow host allowed.example.com:443\nallow exec /bin/cat");
    let mut config = node.config("app", &["/bin/cat", "/etc/nsswitch.conf"]);

    site.write("$SITE/root/etc/nsswitch.conf", "passwd: own\n");
    node.run("crun", "app", &config).exited(0).said("passwd: own");
    site.write("$SITE/outside/notes", "passwd: the node's\n");
    std::fs::remove_file(site.path("$SITE/root/etc/nsswitch.conf")).unwrap();
    // Process 2 is the warden's, and shut in a folder from which `..` leads to the node's.
    site.make(
        "$SITE/root/etc/nsswitch.conf->/proc/2/root/../../../../../../../../../../..$SITE/outside/notes",
    );
    assert!(!node.run("crun", "app", &config).exited(0).said("hosts: files").stdout.contains("node's"));

    // The staged texts are mounted where this link leads, which they themselves then change.
    std::fs::remove_dir(site.path("$SITE/root/.varek")).unwrap();
    site.make(
        "$SITE/root/.varek->/a/node/../../b $SITE/root/a/node->/c/d/e $SITE/root/c/d/e/ $SITE/root/c/b->/a",
    );
    site.write("$SITE/outside/own/packs/app.policy", "use everything");
    let own = json!({ "destination": "/b", "source": site.path("$SITE/outside/own"), "options": ["bind"] });
    config["mounts"].as_array_mut().unwrap().push(own);
    node.run("runc", "app", &config).exited(137).said("nothing of its own at /.varek");
}

#[test]
fn an_image_cannot_learn_which_files_the_node_has() {
    needs!("6.12": "crun");
    let site = site();
    let node = Node::start(&site);
    node.pack("app", "proxy inspect\nallow host allowed.example.com:443");
    let config = node.config("app", &MARK);
    site.make("$SITE/outside/present/ca-certificates.crt=");
    let certificates = site.path("$SITE/root/etc/ssl/certs");
    std::fs::remove_dir_all(&certificates).unwrap();
    for folder in ["present", "absent"] {
        site.make(&format!(
            "$SITE/root/etc/ssl/certs->/proc/2/root{}$SITE/outside/{folder}",
            "/..".repeat(11)
        ));
        node.run("crun", "app", &config).exited(137).said("symbolic links");
        std::fs::remove_file(&certificates).unwrap();
    }
    site.make("$SITE/root/etc/ssl/own/ca-certificates.crt= $SITE/root/etc/ssl/certs->own");
    node.run("crun", "app", &config).exited(0);
}

#[test]
fn the_breakers_state_is_the_nodes_and_not_the_images() {
    needs!("6.12": "crun");
    let site = site();
    let node = Node::start(&site);
    node.pack("app", "");
    site.write(
        "$SITE/plan",
        "action libraries file_open /usr/ open=read\naction cache file_open /etc/ open=read",
    );
    site.write("$SITE/flow", "refusal_budget 3\nsession_refusal_budget 7\non_exhaustion terminal abort\nrule abort\nrule file_open");
    let prepare = || {
        let bundle = node.bundle("app", &node.config("app", &["/bin/sh", "-c", ":"]));
        let plan = ["--plan", "$SITE/plan", "--flow-policy", "$SITE/flow", &bundle];
        site.varek(&[&["container", "prepare", "--policy", "$STATE/packs/app.policy"], &plan[..]].concat())
    };
    site.write("$SITE/root$STATE/breaker.state", "damaged");
    prepare().exited(0);
    node.finish(node.plain("crun", &["run", "--bundle", "$SITE/bundles/app", "app"])).exited(0);
    site.write("$STATE/breaker.state", "damaged");
    prepare().exited(2).said("breaker.state");
}
