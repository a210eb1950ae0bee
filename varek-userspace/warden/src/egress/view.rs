//! The files and variables that lead a run's programs to its resolver and its certificate authority.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustls_pki_types::CertificateDer;
use rustls_pki_types::pem::PemObject;
use varek_egress::{HOSTS, RESOLV_CONF, Ready, STUB};
use varek_policy::Network;
use varek_sandbox::{Egress, GENERATED_FOLDER, Generated, Spec};

const BUNDLE: &str = "ca-bundle.crt";
const JAVA_STORE: &str = "cacerts";
const JAVA_STORE_PASSWORD: &str = "changeit";

/// Where distributions keep their bundles.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
    "/etc/ssl/ca-bundle.pem",
];

/// For the clients that bring their own authorities, or look for the system's elsewhere.
const BUNDLE_VARIABLES: [&str; 8] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
];

pub fn furnish(spec: &mut Spec, ready: &Ready) {
    let is_shared = spec.network == Network::Shared;
    let mut files = name_service(is_shared);
    let mut env: BTreeMap<OsString, OsString> = spec.env.drain(..).collect();
    if let Some(authority) = &ready.authority {
        let covers = SYSTEM_BUNDLES.map(PathBuf::from).into();
        files.push(Generated {
            name: BUNDLE,
            contents: authority.bundle_pem.clone().into(),
            covers,
            is_live: false,
        });
        files.push(Generated {
            name: JAVA_STORE,
            contents: java_store(&authority.bundle_pem),
            covers: vec![],
            is_live: false,
        });
        point_at_authority(&mut env);
    }
    for placeholder in &ready.placeholders {
        let names = [&placeholder.variable].into_iter().chain(&placeholder.replaces);
        env.extend(names.map(|name| (name.into(), placeholder.text.clone().into())));
    }
    spec.env = env.into_iter().collect();
    let resolver = match STUB.ip() {
        std::net::IpAddr::V4(stub) if Path::new("/etc/resolv.conf").symlink_metadata().is_ok() => stub,
        // There is no file to cover, and without one every resolver asks this address.
        _ => Ipv4Addr::LOCALHOST,
    };
    spec.egress = Some(Egress { resolver: (!is_shared).then_some(resolver), files });
}

pub fn point_at_authority(env: &mut BTreeMap<OsString, OsString>) {
    env.extend(BUNDLE_VARIABLES.map(|name| (name.into(), format!("{GENERATED_FOLDER}/{BUNDLE}").into())));
    let options = env.entry("JAVA_TOOL_OPTIONS".into()).and_modify(|given| given.push(" ")).or_default();
    options.push(format!("-Djavax.net.ssl.trustStore={GENERATED_FOLDER}/{JAVA_STORE}"));
}

fn name_service(is_shared: bool) -> Vec<Generated> {
    // Java and Python look up the machine's own name as they start.
    let own_name = nix::unistd::gethostname().unwrap_or_default();
    let hosts = format!("{HOSTS}127.0.1.1 {}\n", own_name.to_string_lossy());
    let switch = varek_policy::read_text(Path::new("/etc/nsswitch.conf")).unwrap_or_default();
    let switch = String::from_utf8_lossy(&switch);
    let others = switch.lines().filter(|line| !line.trim_start().starts_with("hosts"));
    let switch = others.chain(["hosts: files dns\n"]).collect::<Vec<_>>().join("\n");
    let files = [
        ("hosts", &*hosts),
        ("resolv.conf", RESOLV_CONF),
        ("nsswitch.conf", &switch),
        ("host.conf", "multi on\n"),
    ];
    let generated = |(name, text): (_, &str)| Generated {
        name,
        contents: text.into(),
        covers: vec![Path::new("/etc").join(name)],
        is_live: is_shared && name == "hosts",
    };
    files.map(generated).into()
}

/// A JKS key store of trusted certificates, which every Java reads without a password.
fn java_store(bundle_pem: &str) -> Vec<u8> {
    const MAGIC_AND_VERSION: [u32; 2] = [0xfeed_feed, 2];
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(bundle_pem.as_bytes()).flatten().collect();
    let mut store = MAGIC_AND_VERSION.map(u32::to_be_bytes).concat();
    store.extend((certificates.len() as u32).to_be_bytes());
    for (index, certificate) in certificates.iter().enumerate() {
        let (alias, made_at) = (text(&format!("authority-{index}")), [0; 8]);
        let (tag, length) = (TRUSTED_CERTIFICATE.to_be_bytes(), (certificate.len() as u32).to_be_bytes());
        store.extend([&tag[..], &alias, &made_at, &text("X.509"), &length, certificate].concat());
    }
    let password: Vec<u8> = JAVA_STORE_PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    // The format prescribes this phrase.
    let sealed = [&password[..], b"Mighty Aphrodite", &store].concat();
    store.extend(digest(&SHA1_FOR_LEGACY_USE_ONLY, &sealed).as_ref());
    store
}
