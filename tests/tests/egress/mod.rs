//! Host names, the proxy and credentials, with real clients and the tests' own servers.

mod clients;
mod credentials;
mod live;
mod names;
pub mod world;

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
