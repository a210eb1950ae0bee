//! Flow verdicts against a search over all paths.

use std::collections::BTreeMap;

use fastrand::Rng;
use varek_plan::{FlowPolicy, Plan};
use varek_policy::Verdict;

const LABELS: [(&str, u32); 3] = [("A", 0), ("B", 64), ("C", 127)];
const WAYS: [&str; 5] = ["origin", "declassify", "deny_in", "unknown_in", "permit_in"];

/// Step `n` has the kind `k{kinds[n]}`, and edges go from lower to higher.
struct Case {
    kinds: Vec<usize>,
    edges: Vec<(usize, usize)>,
    /// For each kind that has a rule, its lines.
    rules: BTreeMap<usize, Vec<(&'static str, &'static str)>>,
    sticky: Vec<&'static str>,
    strict: bool,
}

impl Case {
    fn new(rng: &mut Rng) -> Self {
        let steps = rng.usize(1..9);
        let mut pairs = Vec::from_iter((0..steps).flat_map(|to| (0..to).map(move |from| (from, to))));
        pairs.retain(|_| rng.usize(..3) == 0);
        let mut rules = BTreeMap::new();
        for kind in 0..rng.usize(3..6) {
            let lines = (0..rng.usize(..5)).map(|_| (WAYS[rng.usize(..5)], LABELS[rng.usize(..3)].0));
            rules.insert(kind, lines.collect());
        }
        Self {
            kinds: (0..steps).map(|_| rng.usize(..5)).collect(),
            edges: pairs,
            rules,
            sticky: LABELS.iter().map(|label| label.0).filter(|_| rng.usize(..4) == 0).collect(),
            strict: rng.usize(..8) == 0,
        }
    }

    fn policy(&self) -> FlowPolicy {
        let mut text = String::from_iter(LABELS.map(|(name, id)| format!("label {name} {id}\n")));
        text.extend(self.sticky.iter().map(|label| format!("sticky {label}\n")));
        text.extend(self.strict.then_some("strict\n"));
        for (kind, lines) in &self.rules {
            text += &format!("rule k{kind}\n");
            text.extend(lines.iter().map(|(way, label)| format!("  {way} {label}\n")));
        }
        FlowPolicy::parse("flow", text.as_bytes()).unwrap()
    }

    /// With its steps, fields and edges in any order.
    fn plan(&self, rng: &mut Rng, stem: &str) -> Plan {
        let mut steps = Vec::new();
        for (step, kind) in self.kinds.iter().enumerate() {
            let mut fields = ["a=1", "b=\"2\""];
            rng.shuffle(&mut fields);
            steps.push(format!("action {stem}{step} k{kind} t {}\n", fields.join(" ")));
        }
        let mut edges =
            Vec::from_iter(self.edges.iter().map(|(from, to)| format!("edge {stem}{from} {stem}{to}\n")));
        rng.shuffle(&mut steps);
        rng.shuffle(&mut edges);
        Plan::parse("plan", (steps.concat() + &edges.concat()).as_bytes()).unwrap()
    }

    fn has(&self, step: usize, way: &str, label: &str) -> bool {
        self.rules.get(&self.kinds[step]).is_some_and(|lines| lines.contains(&(way, label)))
    }

    fn paths_to(&self, end: usize) -> Vec<Vec<usize>> {
        let earlier = self.edges.iter().filter(|edge| edge.1 == end).flat_map(|edge| self.paths_to(edge.0));
        earlier.chain([Vec::new()]).map(|path| [path, vec![end]].concat()).collect()
    }

    fn carries(&self, path: &[usize], label: &str) -> bool {
        let [first, between @ .., _] = path else { return false };
        self.has(*first, "origin", label) && !between.iter().any(|&step| self.has(step, "declassify", label))
    }

    fn naive_verdict(&self, step: usize) -> Verdict {
        let arrives = |label: &&str| self.paths_to(step).iter().any(|path| self.carries(path, label));
        let arrived = Vec::from_iter(LABELS.iter().map(|label| label.0).filter(arrives));
        let is_doubtful = |label: &&str| {
            self.has(step, "unknown_in", label)
                || (self.sticky.contains(label) && !self.has(step, "permit_in", label))
        };
        if arrived.iter().any(|label| self.has(step, "deny_in", label)) {
            Verdict::Unsatisfied
        } else if arrived.iter().any(is_doubtful)
            || (self.strict && !self.rules.contains_key(&self.kinds[step]))
        {
            Verdict::Unknown
        } else {
            Verdict::Satisfied
        }
    }
}

#[test]
fn verdicts_and_routes_agree_with_a_search_over_all_paths_in_any_order() {
    let mut seen = BTreeMap::<Verdict, usize>::new();
    for seed in crate::seeds() {
        let rng = &mut Rng::with_seed(seed);
        let case = Case::new(rng);
        for plan in [case.plan(rng, "s"), case.plan(rng, "t")] {
            let number = |at: usize| plan.steps[at].label[1..].parse::<usize>().unwrap();
            let mut verdicts = vec![Verdict::Satisfied; plan.steps.len()];
            for refusal in case.policy().refusals(&plan) {
                let step = number(refusal.step);
                verdicts[step] = verdicts[step].max(refusal.verdict);
                if !refusal.why.contains("strict") {
                    let route = Vec::from_iter(refusal.route.iter().map(|&at| number(at)));
                    let is_real =
                        case.paths_to(step).contains(&route) && case.carries(&route, &refusal.why[..1]);
                    assert!(is_real, "seed {seed}: {}", refusal.why);
                }
            }
            for (step, &verdict) in verdicts.iter().enumerate() {
                assert_eq!(verdict, case.naive_verdict(step), "seed {seed}, step {step}");
                *seen.entry(verdict).or_default() += 1;
            }
        }
    }
    assert!(seen.len() == 3 && seen.values().all(|&count| count > 100), "{seen:?}");
}

#[test]
fn a_signature_ignores_order_and_labels_and_nothing_else() {
    for seed in crate::seeds() {
        let rng = &mut Rng::with_seed(seed);
        let mut case = Case::new(rng);
        let signature = case.plan(rng, "s").signature();
        assert_eq!(case.plan(rng, "t").signature(), signature, "seed {seed}");
        case.kinds[0] += 10;
        let other_kind = case.plan(rng, "s").signature();
        assert_ne!(other_kind, signature, "seed {seed}");
        // A step that loses its only edge in has another history.
        if let Some(&(_, to)) = case.edges.first() {
            case.edges.retain(|edge| edge.1 != to);
            assert_ne!(case.plan(rng, "s").signature(), other_kind, "seed {seed}");
        }
    }
}

#[test]
fn matches_see_canonical_targets_and_refuse_ambiguous_urls() {
    use Verdict::{Satisfied as Missed, Unknown as Ambiguous, Unsatisfied as Matched};
    for (pattern, step, wanted) in [
        ("target /secret/*", "file_open /srv/..//secret/./a/b", Matched),
        ("target /secret/*", "file_open /secret/../open", Missed),
        ("target /a?[b]", "file_open /a/[b]", Matched),
        ("target api.test:*", "net_connect API.Test:443", Matched),
        ("target.host 10.0.0.1", "net_connect [::ffff:10.0.0.1]:80", Matched),
        ("target https://m.test/*", "mcp_call https://M.test:443/mcp", Matched),
        ("target API.Test:*", "net_connect API.Test:443", Matched),
        ("target API.Test:*", "net_connect other.test:443", Missed),
        ("target HTTPS://M.test/Mcp", "mcp_call https://M.test/Mcp", Matched),
        ("target HTTPS://M.test/Mcp", "mcp_call https://M.test/mcp", Missed),
        ("target unix:/run/A.sock", "net_connect unix:/run/a.sock", Missed),
        ("target *A.sock", "net_connect unix:/run/A.sock", Matched),
        ("url *", "send x", Missed),
        ("url.host *.Acme.com", "send x url=HTTPS://a.ACME.com:8443/p", Matched),
        ("url.host *.acme.com", "send x url=https://evil.test/a.acme.com", Missed),
        ("url.port 443", "send x url=https://a.test?q", Matched),
        ("url.path /v1/*", "send x url=https://a.test/v1/x?y", Matched),
        ("url.host *.acme.com", "send x url=https://a.acme.com@evil.test/", Ambiguous),
        ("url.host *.acme.com", "send x url=https://evil.test\\.acme.com/", Ambiguous),
        ("url.path /v1/*", "send x url=https://a.test/v1/%2e%2e/admin", Ambiguous),
        ("url.scheme https", "send x url=a.test", Ambiguous),
    ] {
        let kind = step.split(' ').next().unwrap();
        let flow = format!("label S 0\nrule source\n origin S\nrule {kind}\n match {pattern}\n deny_in S");
        let plan = format!("plan 1.35\naction a source x\naction b {step}\nedge a b");
        let flow = FlowPolicy::parse("flow", flow.as_bytes()).unwrap();
        let refusal = flow.refusals(&Plan::parse("plan", plan.as_bytes()).unwrap()).pop();
        assert_eq!(refusal.map_or(Missed, |it| it.verdict), wanted, "{pattern} on {step}");
    }
}

#[test]
fn a_rule_for_a_kind_in_capitals_is_an_error() {
    let error = FlowPolicy::parse("f", b"rule Net_Connect").unwrap_err().to_string();
    assert!(error.contains("f:1:") && error.contains("write `net_connect`"), "{error}");
    assert!(FlowPolicy::parse("f", b"rule net_connect\nrule Page_Someone").is_ok());
}

#[test]
fn a_policy_is_progress_safe_only_if_its_refusals_end() {
    const START: &str = "label S 0\nsticky S\nrefusal_budget 2\nsession_refusal_budget 5\n";
    let safety = |text: &str| FlowPolicy::parse("f", text.as_bytes()).unwrap().progress_safety();
    assert!(safety(&format!("{START}on_exhaustion terminal stop\nrule stop\n permit_in S")).is_ok());
    for (text, wanted) in [
        ("session_refusal_budget 5".into(), "`refusal_budget N`"),
        ("refusal_budget 5".into(), "`session_refusal_budget N`"),
        (
            format!("{START}on_exhaustion terminal stop"),
            "f:5: not progress-safe: the terminal action has no rule",
        ),
        (format!("{START}unknown_disposition terminal stop\nrule stop\nrule stop\n unknown_in S"), "f:7: "),
        (
            format!("{START}strict\non_exhaustion terminal stop\nrule stop\n match target x"),
            "refused on its own",
        ),
    ] {
        let error = safety(&text).unwrap_err().to_string();
        assert!(error.contains(wanted), "{error}");
    }
}
