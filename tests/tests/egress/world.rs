//! A network namespace of the test's own, with the servers of `world.py` in it. Runs enter it through `nsenter`.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use varek_tests::{Finished, Launch, Site, is_root, must_succeed, skip};

/// Every name that the servers' certificate vouches for.
const ZONE: &str = "
allowed.example.com 192.0.2.10
other.example.com 192.0.2.10
api.anthropic.com 192.0.2.10
refused.example.com 192.0.2.11
six.example.com 2001:db8::10
refused-six.example.com 2001:db8::11
one.wild.example.com 192.0.2.10
two.wild.example.com 192.0.2.10";

const CERTIFICATES: &str = "
new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
$new -subj /CN=world -keyout ca.key -out ca.crt -addext keyUsage=keyCertSign
$new -subj /CN=server -keyout server.key -out server.crt -CA ca.crt -CAkey ca.key \
    -addext basicConstraints=CA:FALSE -addext subjectAltName=$1
";

pub struct World<'a> {
    pub site: &'a Site,
    /// The first holds the namespace.
    servers: Vec<Child>,
}

impl<'a> World<'a> {
    pub fn new(site: &'a Site) -> Self {
        site.write("$SITE/world/zone", ZONE.trim());
        site.write("$SITE/world/world.py", include_str!("world.py"));
        site.make("$SITE/world/www/hello=greetings $SITE/world/web.log= $SITE/world/dns.log=");
        let mut world = Self { site, servers: Vec::new() };
        let names: Vec<_> = ZONE.split_whitespace().step_by(2).map(|name| format!("DNS:{name}")).collect();
        must_succeed(&mut world.command(&["sh", "-ec", CERTIFICATES, "sh", &names.join(",")]));

        // An ordinary user keeps their own id, so that VAREK takes the way that it does without root.
        let unshare = if is_root() { &["unshare", "-n"][..] } else { &["unshare", "-cn", "--keep-caps"] };
        let mut command = world.command(&[unshare, &["python3", "-IS", "world.py"]].concat());
        let mut server = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let greeting = BufReader::new(server.stdout.take().unwrap()).lines().next();
        world.servers.push(server);
        assert_eq!(greeting.and_then(Result::ok).as_deref(), Some("ready"), "the servers did not start");
        world
    }

    /// A run in this world, under these rules and then the usual ones.
    pub fn run(&self, rules: &str) -> Launch<'a> {
        self.enter(self.site.run(&Self::policy(rules)))
    }

    pub fn enter(&self, run: Launch<'a>) -> Launch<'a> {
        let options = ["--dns-server", "192.0.2.53", "--trust-bundle", "$SITE/world/ca.crt"];
        run.under(&words(&self.entrance())).options(&options)
    }

    /// The rules that [`Self::run`] puts before the usual ones.
    pub fn policy(rules: &str) -> String {
        let tools = "allow path exact $SITE/world/ca.crt readonly\nallow path exact /tmp\nallow path /tmp/";
        format!("require warden 1.35\n{rules}\n{tools}")
    }

    /// Starts one more server, which lasts as long as the world.
    pub fn serve(&mut self, argv: &[&str]) {
        let mut command = self.command(&[&words(&self.entrance()), argv].concat());
        self.servers.push(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    }

    /// The file of its network namespace.
    #[allow(dead_code, reason = "the tests of containers include this file, and use it")]
    pub fn network(&self) -> String {
        format!("/proc/{}/ns/net", self.servers[0].id())
    }

    pub fn is_listening(&self, port: u16) -> bool {
        let sockets = fs::read_to_string(format!("/proc/{}/net/tcp", self.servers[0].id())).unwrap();
        sockets.contains(&format!(":{port:04X} 00000000:0000 0A"))
    }

    /// A program of the host's, in the servers' folder.
    pub fn command(&self, argv: &[&str]) -> Command {
        let mut command = self.site.command(argv);
        command.current_dir(self.site.path("$SITE/world"));
        command
    }

    /// Points a name at another address.
    pub fn point(&self, name: &str, address: &str) {
        self.site.write("$SITE/world/zone.new", format!("{}\n{name} {address}", self.log("zone")));
        fs::rename(self.site.path("$SITE/world/zone.new"), self.site.path("$SITE/world/zone")).unwrap();
    }

    pub fn log(&self, name: &str) -> String {
        self.site.read(&format!("$SITE/world/{name}"))
    }

    /// The web servers must have seen nothing that holds any of these texts.
    #[track_caller]
    pub fn never_saw(&self, texts: &[&str]) {
        let log = self.log("web.log");
        assert!(!texts.iter().any(|text| log.contains(text)), "one of {texts:?} arrived:\n{log}");
    }

    /// The run must have exited with 0, and its stream must pass the audit.
    #[track_caller]
    pub fn audited(&self, run: Finished) -> Finished {
        let run = run.exited(0);
        self.site.varek(&["audit", run.log()]).exited(0);
        run
    }

    pub fn entrance(&self) -> Vec<String> {
        let user = if is_root() { "" } else { "--user --preserve-credentials" };
        let line = format!("nsenter --target {} --net {user}", self.servers[0].id());
        line.split_whitespace().map(String::from).collect()
    }
}

impl Drop for World<'_> {
    fn drop(&mut self) {
        for server in &mut self.servers {
            let _ = server.kill();
            let _ = server.wait();
        }
    }
}

fn words(owned: &[String]) -> Vec<&str> {
    owned.iter().map(String::as_str).collect()
}

/// The interpreter that has the packages of `requirements.txt`, and the rules that let a run use it.
pub fn python() -> Option<(String, String)> {
    python_with(&["mcp", "requests"])
}

pub fn python_with(packages: &[&str]) -> Option<(String, String)> {
    if varek_tests::is_brief() {
        skip("Python's packages take minutes to import under emulation; set VAREK_TEST_FULL=1");
        return None;
    }
    let has_packages = |python: &PathBuf| {
        let probe = format!("from importlib.metadata import version; [*map(version, {packages:?})]");
        Command::new(python).args(["-c", &probe]).output().is_ok_and(|output| output.status.success())
    };
    let Some(python) = env::var_os("VAREK_TEST_PYTHON").map(PathBuf::from).filter(has_packages) else {
        skip("VAREK_TEST_PYTHON does not name a Python with the packages of tests/requirements.txt");
        return None;
    };
    let venv = python.parent()?.parent()?.display();
    Some((python.display().to_string(), format!("allow path {venv}/ readonly\nallow exec prefix {venv}/")))
}
