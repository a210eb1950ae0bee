//! The daemon, as Prometheus and careless clients meet it.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use serde_json::Value;
use varek_tests::{Backend, Daemon, Finished, Site, in_vm, must_succeed, skip, wait_until};

const ALERTS: &str = include_str!("../../deploy/prometheus/alerts.yml");
const DASHBOARD: &str = include_str!("../../deploy/grafana/dashboard.json");

/// Calls by verdict, action and route.
type Counts = BTreeMap<[String; 3], u64>;

fn counted_in(runs: &[Finished]) -> Counts {
    let mut counts = Counts::new();
    for stream in runs.iter().map(Finished::stream) {
        for record in stream.decisions() {
            let verdict = match record.text("decision_raw") {
                "ALLOW" => "SATISFIED",
                "DENY" => "UNSATISFIED",
                other => other,
            };
            *counts
                .entry([verdict, record.text("action"), record.text("via")].map(String::from))
                .or_default() += record.count() as u64;
        }
    }
    counts
}

struct Prometheus(std::process::Child, String);

impl Prometheus {
    fn scraping(site: &Site, daemon: &Daemon) -> Self {
        let job = format!(
            "{{job_name: varek, scrape_interval: 1s, static_configs: [{{targets: ['{}']}}]}}",
            daemon.metrics
        );
        site.write("alerts.yml", ALERTS);
        site.write("prometheus.yml", format!("rule_files: [alerts.yml]\nscrape_configs: [{job}]\n"));
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let mut command =
            site.command(&["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        command.arg(format!("--web.listen-address={address}")).stderr(Stdio::null());
        Self(command.spawn().unwrap(), address)
    }

    /// `None` while the server is starting, or if it rejects the query.
    fn query(&self, query: &str) -> Option<Vec<Value>> {
        let mut curl = Command::new("curl");
        curl.args([
            "-fs",
            "--data-urlencode",
            &format!("query={query}"),
            &format!("http://{}/api/v1/query", self.1),
        ]);
        serde_json::from_slice::<Value>(&curl.output().unwrap().stdout).ok()?["data"]["result"]
            .as_array()
            .cloned()
    }

    fn verdicts(&self) -> Counts {
        let series = |sample: &Value| {
            let labels =
                ["verdict", "action", "via"].map(|name| sample["metric"][name].as_str().unwrap().to_owned());
            (labels, sample["value"][1].as_str().unwrap().parse().unwrap())
        };
        self.query("varek_verdicts_total > 0").unwrap_or_default().iter().map(series).collect()
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn prometheus_counts_exactly_what_the_streams_hold() {
    if !std::path::Path::new("/usr/bin/prometheus").exists() {
        return skip("prometheus is not installed");
    }
    let home = Site::with_own_state(Backend::Notify);
    let daemon = Daemon::start(&home);
    let prometheus = Prometheus::scraping(&home, &daemon);
    assert_eq!(daemon.get("/healthz"), "ok\n");

    let mut runs = Vec::new();
    for backend in Backend::under_test() {
        let site = home.neighbour(backend);
        site.make("file=text closed=secret ../outside/other=secret");
        let mut agent = site.agent("deny path exact $WORK/closed");
        agent.tally("repeat 2 40 read file ; read closed ; read ../outside/other ; stat file");
        let active = format!("varek_runs_active{{backend=\"{backend}\"}} == 1");
        wait_until("Prometheus sees the run", || {
            prometheus.query(&active).is_some_and(|found| found.len() == 1)
        });
        agent.expect("write made x\nrun /usr/bin/true");
        runs.push(agent.finish());
    }
    let expected = counted_in(&runs);
    assert!(expected.keys().any(|[verdict, ..]| verdict == "UNKNOWN"), "{expected:?}");
    wait_until("Prometheus agrees with the streams", || prometheus.verdicts() == expected);
    let mediated: u64 =
        expected.iter().filter(|([.., via], _)| via == "mediator").map(|(_, count)| count).sum();
    assert_eq!(daemon.samples()["varek_escalation_seconds_count"], mediated as f64);

    let exposed = daemon.get("/metrics");
    assert!(!exposed.contains(home.root.to_str().unwrap()));
    // The tools below are slow under emulation, and what they check does not depend on the kernel.
    if !in_vm() {
        home.write("metrics.txt", &exposed);
        must_succeed(&mut home.command(&[
            "sh",
            "-ec",
            "promtool check metrics <metrics.txt; promtool check rules alerts.yml",
        ]));
        check_queries(&prometheus, &exposed);
    }
}

/// Every query of the dashboard parses, and every metric that it or an alert names exists.
fn check_queries(prometheus: &Prometheus, exposed: &str) {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    for target in
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let query =
            target["expr"].as_str().unwrap().replace("$instance", ".*").replace("$__rate_interval", "1m");
        assert!(prometheus.query(&query).is_some(), "{query}");
    }
    let words = [ALERTS, DASHBOARD]
        .into_iter()
        .flat_map(|text| text.split(|it: char| !it.is_alphabetic() && it != '_'));
    for name in words.filter(|word| word.starts_with("varek_")) {
        assert!(exposed.lines().any(|line| line.split(['{', ' ']).next() == Some(name)), "{name}");
    }
}

#[test]
fn bad_messages_get_an_error_and_harm_no_run() {
    let site = Site::with_own_state(Backend::under_test()[0]);
    let daemon = Daemon::start(&site);
    site.make("file=text closed=secret");
    let mut agent = site.agent("deny path exact $WORK/closed");
    let framed = |text: &str| [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
    let request = |body: &str| framed(&format!("{{\"version\":1,\"request\":{body}}}"));
    let send = |bytes: &[u8]| {
        let mut socket = UnixStream::connect(site.path("$STATE/run/daemon.sock")).unwrap();
        socket.write_all(bytes).unwrap();
        socket
    };
    let reply = |mut socket: UnixStream| {
        let mut bytes = Vec::new();
        // The daemon hangs up without reading the rest of a message that it has refused.
        let _ = socket.read_to_end(&mut bytes);
        String::from_utf8_lossy(bytes.get(4..).unwrap_or_default()).into_owned()
    };

    let slow = [send(b""), send(b"\x20\0"), send(b"\x20\0\0\0{")];
    let forged = r#"{"report":{"verdicts":[{"verdict":"SATISFIED","action":"/etc/passwd","via":"kernel","count":1}]}}"#;
    let cases = [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "over the limit"),
        (u32::MAX.to_le_bytes().to_vec(), "over the limit"),
        (framed("not JSON"), "cannot read the request"),
        (framed(&"[".repeat(100_000)), "cannot read the request"),
        (framed(r#"{"version":99,"request":"status"}"#), "version"),
        (request(r#""revoke""#), "has no run"),
        (request(r#""close""#), "has no run"),
        (request(&format!(r#"{{"adopt":{{"agent":{}}}}}"#, agent.pid())), "has no run"),
        (request(forged), "label"),
    ];
    for (bytes, complaint) in cases {
        let answer = reply(send(&bytes));
        assert!(answer.contains("refused") && answer.contains(complaint), "{answer}");
    }
    agent.expect("read file -> ok text\nread closed -> EACCES");
    site.agent("").expect("read closed -> ok secret");
    for socket in slow {
        assert!(reply(socket).contains("timed out"));
    }
    assert!(!daemon.get("/metrics").contains("passwd"));
    site.varek(&["daemon", "--no-metrics"]).exited(2).said("already serving");
}

#[test]
fn a_daemon_without_root_counts_no_clean_run_as_an_orphan() {
    if varek_tests::is_root() {
        return skip("needs a user other than root");
    }
    let site = Site::with_own_state(Backend::Notify);
    let daemon = Daemon::start(&site);
    site.run("").shell("true").exited(0);
    let mut killed = site.agent("");
    killed.expect("ping");
    let orphans = || {
        daemon
            .get("/metrics")
            .lines()
            .find_map(|it| it.strip_prefix("varek_runs_orphaned_total ")?.parse().ok())
    };
    wait_until("the second run has reported", || {
        daemon.get("/metrics").contains("varek_runs_active{backend=\"notify\"} 1")
    });
    assert_eq!(orphans(), Some(0));
    killed.signal(nix::sys::signal::Signal::SIGKILL);
    wait_until("it is counted", || orphans() == Some(1));
}
