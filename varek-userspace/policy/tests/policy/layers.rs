use std::fs;

use varek_policy::{Config, Limits, Lookups, Network, Record, Request, Settings, assemble};

use crate::{Host, refused};

#[test]
fn the_keystone_holds_under_a_policy_that_allows_everything() {
    let host = Host::new();
    host.write("@/home/work/real", "include more\nuse everything");
    host.write("@/home/work/more", "");
    host.link("@/home/work/policy", "@/home/work/real");
    let protect = vec![host.path("@/home/work/run.log"), "/dev/null".into()];
    host.expect(
        &Request { policy: Some(host.path("@/home/work/policy")), protect, ..host.request() },
        "yes write @/home/work/file \n yes write @/state2 \n yes write /dev/null \n yes read /proc/self/maps
         yes read /dev/random \n yes read /proc/10 \n yes connect unix:/run/other \n yes write @/home/work/run.log.txt
         no read @/state/log.key \n no lookup @/state/log.key \n no write @/state \n no write @/config/varek.conf
         no write @/config/packs/a.policy \n no read /etc/varek/log.key \n no read @/home/.local/state/varek/log/a
         no connect unix:/run/varek/daemon.sock \n no read @/home/work/real \n no write @/home/work/more
         yes lookup @/home/work/real \n no write @/home/work/policy \n no write @/home/work/run.log
         no read @/home/work/run.log.1.gz \n no write /proc/sys/kernel/core_pattern \n no read /proc/self/mem
         no read /proc/1/environ \n no write /sys/fs/cgroup/cgroup.procs \n no read /dev/sda1 \n no read /dev/mem",
    );
}

#[test]
fn an_allow_follows_only_links_that_no_agent_could_have_made() {
    let host = Host::new();
    for folder in ["disk/a", "secret/a", "other/a", "home/elsewhere/a"] {
        host.write(&format!("@/{folder}"), "");
    }
    host.link("@/home/data", "@/disk");
    host.link("@/home/work/planted", "@/secret");
    host.link("@/home/elsewhere/planted", "@/secret");
    host.link("@/home/writable", "@/other");
    let rules =
        "allow path ~/data readonly\nallow path ${WORKSPACE}/planted/\nallow path ~/elsewhere/planted/
                 allow path exact ~/writable\nallow path ~/writable/ readonly";
    let policy = host.expect(
        &host.with_policy(rules),
        "yes read @/disk/a \n yes read @/disk \n no read @/disk2 \n yes lookup @/home/data \n yes lookup @
         no read @/secret/a \n no lookup @/secret \n no read @/other/a \n no read @/home",
    );
    assert!(policy.notices[0].contains("policy:2: the link"), "{:?}", policy.notices);
    host.expect(
        &host.with_policy("deny path ${WORKSPACE}/planted/not/yet/\nallow path /"),
        "no read @/secret/not/yet/a \n yes read @/secret/a",
    );
}

#[test]
fn a_program_is_allowed_through_the_systems_links() {
    let (host, shell) = (Host::new(), fs::canonicalize("/bin/sh").unwrap());
    let lines =
        format!("yes exec {0} \n yes lookup {0} \n no read {0} \n no exec /usr/bin/env", shell.display());
    host.expect(&host.with_policy("allow exec /bin/sh"), &lines);
}

#[test]
fn includes_are_relative_and_bounded() {
    let host = Host::new();
    host.write("@/parts/a", "include b");
    host.write("@/parts/b", "allow path /b");
    host.expect(&host.with_policy("include parts/a\ninclude parts/b"), "yes read /b");
    refused(&host.with_policy("\ninclude absent"), "policy:2: cannot read");
    host.write("@/parts/b", "include a");
    refused(&host.with_policy("include parts/a"), "b:1: an include loop");
    for (copies, depth) in [(1, 20), (8, 12)] {
        (0..depth).for_each(|level| {
            host.write(&format!("@/{level}"), &format!("include {}\n", level + 1).repeat(copies))
        });
        host.write(&format!("@/{depth}"), "");
        refused(&host.with_policy("include 0"), "too many includes");
    }
    refused(&host.with_policy("include /dev/zero"), "too large");
}

#[test]
fn a_ceiling_bounds_rules_and_settings() {
    let host = Host::new();
    host.write("@/ceiling", "deny path /a/\nuse everything\nlimit memory 1G\nlimit pids 100\nlimit time 2h");
    let text = "use everything\nlookups pass\nrecord refusals\nnetwork shared\nlimit memory 1.5GB\nlimit pids 9\nlimit cpu 50%";
    let mut request = Request { rules: vec!["allow path /a/".into()], ..host.with_policy(text) };
    let limits = Limits { memory: Some(3 << 29), pids: Some(9), cpu: Some(500), ..Limits::default() };
    let asked = Settings {
        record: Record::Refusals,
        lookups: Lookups::Pass,
        network: Network::Shared,
        limits,
        ..Settings::default()
    };
    assert_eq!(host.expect(&request, "yes read /a/b").settings, asked);

    (request.ceiling, request.dry_run) = (Some(host.path("@/ceiling")), true);
    let policy = host.expect(&request, "no read /a/b \n yes read /b \n no write @/ceiling");
    let limits = Limits { memory: Some(1 << 30), time: Some(7_200_000), ..limits };
    assert_eq!(policy.settings, Settings { limits, ..Settings::default() });
    assert_eq!(policy.notices.len(), 4);
}

#[test]
fn only_what_a_rule_names_beneath_tmp_is_the_hosts() {
    let (host, shared) = (Host::new(), tempfile::tempdir_in("/tmp").unwrap());
    let named = |text: String| assemble(&host.with_policy(&text)).unwrap().host_tmp;
    let folder = shared.path().display();
    assert_eq!(named(format!("allow path /tmp/\nallow path glob {folder}/*.txt")), [shared.path()]);
    assert!(named(format!("allow path /tmp/\ndeny path {folder}/\nallow path {folder}-absent/")).is_empty());
}

#[test]
fn a_bare_name_is_a_pack_before_it_is_a_file() {
    let host = Host::new();
    host.write("@/config/packs/Cargo.toml.policy", "allow path /pack");
    host.expect(&Request { policy: Some("Cargo.toml".into()), ..host.request() }, "yes read /pack");
    refused(&Request { policy: Some("reviw".into()), ..host.request() }, "did you mean `review`");
}

#[test]
fn the_configuration_is_read_as_people_save_it() {
    let host = Host::new();
    let read = |text: &str| {
        host.write("@/varek.conf", text);
        Config::read(&host.path("@/varek.conf")).map_err(|error| error.to_string())
    };
    let wanted =
        Config { log_dir: Some("/é logs#1".into()), policy: Some(host.path("@/p")), ..Config::default() };
    assert_eq!(
        read("\u{feff}; note\r\n[VAREK]\r\n\tLog_Dir : \"/é logs#1\" # here\r\npolicy=p\r\nanchor ="),
        Ok(wanted.clone())
    );
    let edited = Config::edited(&host.path("@/varek.conf"), &[("policy", "ci".as_ref())]).unwrap();
    assert_eq!(read(str::from_utf8(&edited).unwrap()), Ok(Config { policy: Some("ci".into()), ..wanted }));
    for (text, words) in [
        ("logdir = /a", "`log_dir`"),
        ("[other]", "[varek]"),
        ("policy=a\npolicy=b", "twice"),
        ("policy = ~/a", "`~`"),
    ] {
        assert!(read(text).unwrap_err().contains(words), "{text}");
    }
}

#[test]
fn with_texts_at_hand_no_file_is_read() {
    let host = crate::Host::new();
    let on_disk = host.with_policy("allow path /on-disk/");
    let file = on_disk.policy.clone().unwrap();
    let texts =
        [(file, "include /staged/a/../more.policy"), ("/staged/more.policy".into(), "allow path /staged/")];
    let with = |count| {
        let held = texts.iter().take(count).map(|(name, text)| (name.clone(), text.as_bytes().to_vec()));
        let texts = Some(varek_policy::Texts(std::sync::Arc::new(held.collect())));
        varek_policy::assemble(&varek_policy::Request { texts, ..on_disk.clone() })
    };
    let rules = Vec::from_iter(with(2).unwrap().enforced.rules().map(|rule| rule.origin.text.clone()));
    assert!(rules.contains(&"allow path /staged/".into()) && !rules.contains(&"allow path /on-disk/".into()));
    assert!(with(1).is_err() && with(0).is_err());
}
