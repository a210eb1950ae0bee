//! Names, requests and MCP calls, against a loop over what each line says in words.

use std::net::SocketAddr;
use std::sync::Arc;

use fastrand::Rng;
use varek_checker::Checker;
use varek_policy::{
    Kind, Layer, Layers, Origin, Pattern, Question, Role, Rule, Token, Verb, Verdict, is_special, mcp_object,
    parse_layer, request_object,
};
use varek_solver::{Solver, diff, shadowed};

use crate::for_seeds;

const NAMES: &[&str] = &["a.com", "x.a.com", "y.x.a.com", "xa.com", "b.org"];
const HOSTS: &[&str] = &["a.com", "x.a.com", "*.a.com", "b.org"];
/// With whether only a numeric rule reaches each.
const ADDRESSES: &[(&str, bool)] = &[
    ("192.0.2.1", false),
    ("10.0.0.1", false),
    ("[2001:db8::1]", false),
    ("[64:ff9b::c000:201]", false),
    ("100.100.100.201", false),
    ("223.255.255.255", false),
    ("[fec0::1]", false),
    ("127.0.0.2", true),
    ("0.1.2.3", true),
    ("169.254.169.254", true),
    ("100.100.100.200", true),
    ("168.63.129.16", true),
    ("192.0.0.192", true),
    ("[fd00:c1::a9fe:a9fe]", true),
    ("[fd00:ec2::23]", true),
    ("[fd20:ce::254]", true),
    ("255.255.255.255", true),
    ("224.0.0.1", true),
    ("[::1]", true),
    ("[::ffff:127.0.0.9]", true),
    ("[febf::1]", true),
    ("[ff02::1]", true),
    ("[fd00:ec2::254]", true),
    ("[64:ff9b::a9fe:a9fe]", true),
    ("[64:ff9b:1::7f00:1]", true),
];
const PATH_GLOBS: &[&str] = &["/a", "/a/*", "/**", "/**/b", "/a?q=*", "/**?**"];
const TARGETS: &[&str] = &["/a", "/a/b", "/a/c/b", "/c", "/a?q=1", "/a?r=/b", "/a/c?", "/c?q=1/b"];
const TOOLS: &[&str] = &["", "read", "read_all", "rm", "x#read", "file:///a/b"];

/// A rule in its words. An empty part is left out.
enum Line {
    Address(&'static str),
    Name(&'static str, &'static str),
    Request { method: &'static str, host: &'static str, target: &'static str },
    Mcp { host: &'static str, method: &'static str, name: &'static str },
}

#[derive(Clone, Copy)]
enum Call<'a> {
    Dial(Option<(&'static str, bool)>, &'a [String], u16),
    Request(&'static str, &'static str, &'static str),
    Mcp(&'static str, &'static str, &'static str),
}

type Lines = Vec<(Verb, Line)>;

fn pick<T: Copy>(rng: &mut Rng, from: &[T]) -> T {
    from[rng.usize(..from.len())]
}

fn lines(rng: &mut Rng) -> Lines {
    let line = |rng: &mut Rng| match rng.u8(..7) {
        0 => Line::Address(pick(rng, ADDRESSES).0),
        1 | 2 => Line::Name(pick(rng, HOSTS), pick(rng, &["", ":443", ":80"])),
        3 | 4 => Line::Request {
            method: pick(rng, &["*", "GET", "POST"]),
            host: pick(rng, &HOSTS[..3]),
            target: pick(rng, PATH_GLOBS),
        },
        _ => Line::Mcp {
            host: pick(rng, &NAMES[..2]),
            method: pick(rng, &["*", "*", "tools/call", "tools/*"]),
            name: pick(rng, &["", "", "read", "read*", "file:///**"]),
        },
    };
    (0..rng.usize(..14)).map(|_| (pick(rng, &[Verb::Allow, Verb::Allow, Verb::Deny]), line(rng))).collect()
}

fn layer(role: Role, lines: &Lines) -> Layer {
    let mut text = String::from("proxy inspect\n");
    for (verb, line) in lines {
        let words = match line {
            Line::Address(address) => format!("host {address}"),
            Line::Name(host, port) if host.starts_with('*') && *verb == Verb::Allow => {
                format!("host {host}{port} acknowledge=dns-channel")
            }
            Line::Name(host, port) => format!("host {host}{port}"),
            Line::Request { method, host, target } => format!("request {method} https://{host}{target}"),
            Line::Mcp { host, method, name } => format!("mcp https://{host}/a {method} {name}"),
        };
        text += &format!("{verb:?} {words}\n");
    }
    parse_layer(role, "p", text.as_bytes()).unwrap_or_else(|error| panic!("{error}"))
}

fn glob(pattern: &str, text: &str) -> bool {
    let splits = || (0..=text.len()).map(|at| text.split_at(at));
    if let Some(rest) = pattern.strip_prefix("/**/") {
        text.starts_with('/') && splits().any(|(taken, left)| taken.ends_with('/') && glob(rest, left))
    } else if let Some(rest) = pattern.strip_prefix("**") {
        splits().any(|(_, left)| glob(rest, left))
    } else if let Some(rest) = pattern.strip_prefix('*') {
        splits().any(|(taken, left)| !taken.contains('/') && glob(rest, left))
    } else {
        pattern.get(..1) == text.get(..1) && (pattern.is_empty() || glob(&pattern[1..], &text[1..]))
    }
}

fn holds(verb: Verb, line: &Line, call: Call) -> bool {
    let covers =
        |host: &str, name: &str| host.strip_prefix('*').map_or(host == name, |tail| name.ends_with(tail));
    match (line, call) {
        (Line::Address(own), Call::Dial(address, ..)) => address.is_some_and(|(address, _)| address == *own),
        (Line::Name(host, own), Call::Dial(address, names, port)) => {
            (verb == Verb::Deny || address.is_none_or(|(_, special)| !special))
                && (own.is_empty() || *own == format!(":{port}"))
                && names.iter().any(|name| covers(host, name))
        }
        (Line::Request { method, host, target }, Call::Request(asked, name, sent)) => {
            let fits = match (target.split_once('?'), sent.split_once('?')) {
                (Some((path, query)), Some(sent)) => glob(path, sent.0) && glob(query, sent.1),
                (None, Some((path, _))) => verb == Verb::Deny && glob(target, path),
                (None, None) => glob(target, sent),
                (Some(_), None) => false,
            };
            fits && covers(host, name) && ["*", asked].contains(method)
        }
        (Line::Mcp { host, method, name }, Call::Mcp(server, asked, tool)) => {
            *host == server
                && (*method == "*" || glob(method, asked))
                && (name.is_empty() || glob(name, tool))
        }
        _ => false,
    }
}

fn naive(role: Role, lines: &Lines, call: Call) -> Verdict {
    let first = |call| lines.iter().position(|(verb, line)| holds(*verb, line, call));
    let has_requests = lines.iter().any(|(_, line)| matches!(line, Line::Request { .. }));
    let has_mcp = lines.iter().any(|(_, line)| matches!(line, Line::Mcp { .. }));
    let deciding = match (role, call) {
        (Role::Ceiling, Call::Request(..) | Call::Mcp(..)) if !has_requests && !has_mcp => {
            return Verdict::Satisfied;
        }
        (Role::Plan, Call::Request(..)) if !has_requests => return Verdict::Satisfied,
        (Role::Ceiling, Call::Mcp(host, ..)) => {
            let post =
                first(Call::Request("POST", host, "/a")).filter(|&at| !has_mcp || lines[at].0 == Verb::Deny);
            post.into_iter().chain(first(call)).min()
        }
        _ => first(call),
    };
    match deciding.map(|at| lines[at].0) {
        Some(Verb::Allow) => Verdict::Satisfied,
        Some(Verb::Deny) => Verdict::Unsatisfied,
        None => Verdict::Unknown,
    }
}

/// One random call of each kind.
fn calls(rng: &mut Rng, mut each: impl FnMut(Call, Question)) {
    let (port, known) = (pick(rng, &[80, 443]), pick(rng, ADDRESSES));
    let names = Vec::from_iter((0..rng.usize(1..4)).map(|_| pick(rng, NAMES).to_owned()));
    let address: SocketAddr = format!("{}:{port}", known.0).parse().unwrap();
    assert_eq!(is_special(address.ip()), known.1, "{address}");
    each(Call::Dial(Some(known), &names, port), Question::Dial { address, names: &names });
    each(Call::Dial(None, &names[..1], port), Question::Host { name: &names[0], port });

    let (method, host, target) = (pick(rng, &["GET", "POST"]), pick(rng, &NAMES[..4]), pick(rng, TARGETS));
    let object = request_object(method, "https", host, 443, target);
    each(Call::Request(method, host, target), Question::Request { object: object.as_bytes() });

    let (host, tool) = (pick(rng, &NAMES[..2]), pick(rng, TOOLS));
    let method = pick(rng, &["tools/call", "tools/list", "resources/read", "ping"]);
    let object = mcp_object(&format!("https://{host}:443/a"), method, tool);
    each(Call::Mcp(host, method, tool), Question::Mcp { object: object.as_bytes() });
}

#[test]
fn solver_and_checker_agree_with_the_words() {
    let mut allowed = 0;
    for_seeds(300, |rng| {
        let roles =
            pick(rng, &[&[Role::Policy][..], &[Role::Ceiling, Role::Policy], &[Role::Policy, Role::Plan]]);
        let written = Vec::from_iter(roles.iter().map(|&role| (role, lines(rng))));
        let layers = Arc::new(Layers(written.iter().map(|(role, lines)| layer(*role, lines)).collect()));
        let (solver, checker) = (Solver::new(layers.clone()), Checker::new(layers.clone()));
        let mut proofs = Vec::new();
        for _ in 0..25 {
            calls(rng, |call, question| {
                let wanted = written.iter().map(|(role, lines)| naive(*role, lines, call)).max().unwrap();
                let ruling = solver.decide(&question);
                let rules =
                    || Vec::from_iter(layers.rules().map(|rule| (rule.origin.line, &rule.origin.text)));
                assert_eq!(
                    (ruling.verdict, checker.verdict(&question)),
                    (wanted, wanted),
                    "{question:?} {:#?}",
                    rules()
                );
                if wanted == Verdict::Satisfied {
                    assert_eq!(checker.check(&question, &ruling.certificate), Ok(()), "{question:?}");
                    proofs.push(ruling.certificate);
                    allowed += 1;
                } else {
                    assert!(
                        proofs.iter().all(|proof| checker.check(&question, proof).is_err()),
                        "{question:?}"
                    );
                }
            });
        }
    });
    assert!(allowed > 2000, "only {allowed} calls were allowed");
}

#[test]
fn diff_and_shadows_miss_no_call() {
    let (mut proved, mut dead) = (0, 0);
    for_seeds(100, |rng| {
        let old = layer(Role::Policy, &lines(rng));
        let mut new = old.clone();
        if !new.rules.is_empty() {
            let moved = new.rules.remove(rng.usize(..new.rules.len()));
            new.rules.extend(rng.bool().then_some(moved));
        }
        let shadows = shadowed(&old);
        let [old, new] = [old, new].map(|layer| Solver::new(Arc::new(Layers(vec![layer]))));
        let allows =
            |solver: &Solver, question: &Question| solver.decide(question).verdict == Verdict::Satisfied;
        let widens = |question: &Question| allows(&new, question) && !allows(&old, question);
        let found = diff(old.layers(), new.layers()).unwrap();
        assert!(found.as_ref().is_none_or(|found| widens(&found.question())));
        (proved, dead) = (proved + usize::from(found.is_none()), dead + shadows.len());
        for _ in 0..100 {
            calls(rng, |_, question| {
                // Which names share an address is not the policy's to say.
                if !matches!(question, Question::Dial { .. }) {
                    assert!(found.is_some() || !widens(&question), "{question:?}");
                    let rule = old.decide(&question).rule.map(|id| id.index);
                    assert!(shadows.iter().all(|shadow| Some(shadow.rule) != rule), "{question:?}");
                }
            });
        }
    });
    assert!(proved > 20 && dead > 20, "{proved} proofs, {dead} shadowed rules");
}

#[test]
fn a_plan_holds_credentials() {
    let text = "proxy inspect\ncredential key from file:/key\nallow request GET https://a.com/open
                allow request * https://a.com/** credential=key header=X-Key";
    let own = parse_layer(Role::Policy, "p", text.as_bytes()).unwrap();
    let verdicts = |planned: &str, object: &str| {
        let pattern = Pattern(vec![Token::Literal(planned.into())]);
        let rules = vec![Rule::new(Verb::Allow, Kind::Credential, vec![pattern], Origin::default())];
        let layers = Arc::new(Layers(vec![own.clone(), Layer { role: Role::Plan, rules }]));
        let question = Question::Request { object: object.as_bytes() };
        [Solver::new(layers.clone()).decide(&question).verdict, Checker::new(layers).verdict(&question)]
    };
    assert_eq!(verdicts("key", "GET https://a.com:443/x"), [Verdict::Satisfied; 2]);
    assert_eq!(verdicts("other", "GET https://a.com:443/x"), [Verdict::Unknown; 2]);
    assert_eq!(verdicts("other", "GET https://a.com:443/open"), [Verdict::Satisfied; 2]);
    assert_eq!(verdicts("key", "GET https://a.com:443/x?a?b"), [Verdict::Unknown; 2]);
}
