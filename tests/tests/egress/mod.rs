//! Host names, the proxy and credentials, with real clients and the tests' own servers.

mod asks;
mod clients;
mod credentials;
mod kernel;
mod live;
mod names;
mod routes;
pub mod world;

use varek_tests::{Site, is_brief, on_each_backend, skip};

/// For a test that costs much when emulated, and whose use of the hooks another test covers.
fn on_the_host(test: impl Fn(&Site)) {
    if is_brief() { skip("it is slow when emulated; set VAREK_TEST_FULL=1") } else { on_each_backend(test) }
}

/// Rules for each way of reaching `allowed.example.com`, with the action that decides a visit.
const MODES: [(&str, &str); 3] = [(NAMES, "net.connect"), (PROXY, "net.proxy"), (INSPECT, "net.request")];

const NAMES: &str = "allow host allowed.example.com:443";
const PROXY: &str = "proxy on\nallow host allowed.example.com:443";
const INSPECT: &str = "
proxy inspect
allow host allowed.example.com:443
deny request * https://allowed.example.com/private
allow request * https://allowed.example.com/**
allow request GET https://allowed.example.com/git/**?service=git-upload-pack
";

/// Shell functions. `get` must succeed, and `refused` must fail; both take curl's arguments.
const CURL: &str = r#"
get() { curl -sS --fail-with-body --max-time 50 "$@"; }
refused() { if curl -sS --fail-with-body --max-time 50 "$@"; then echo "reached $*"; exit 1; fi; }
"#;
