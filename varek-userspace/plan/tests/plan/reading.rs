//! Plans and flow policies as text.

use fastrand::Rng;
use varek_plan::generate::merge;
use varek_plan::{FlowPolicy, MAX_EDGES, MAX_STEPS, Plan, Step};

const PLAN: &str = "# a comment\nplan 1.35\naction a file_open /in/ open=read\n\n\
    action b mcp_call https://m.test/mcp name=\"x \\\"y\\\"\\x01\"\nedge a b\n";
const FLOW: &str = "varek_policy 1\nlabel S 0\nsticky S\nrule file_open\n  match target /in/*\n  origin S\n";

fn plan(text: &str) -> Plan {
    Plan::parse("p", text.as_bytes()).unwrap()
}

fn steps(count: usize) -> String {
    (0..count).map(|step| format!("action s{step} file_open /{step}\n")).collect()
}

#[test]
fn files_as_people_save_them_read_the_same() {
    let forms: [fn(&str) -> String; 5] = [
        |text| text.replace('\n', "\r\n"),
        |text| format!("\u{feff}{text}"),
        |text| text.trim_end().into(),
        |text| text.replace("action ", "ACTION\t").replace("  ", "\t").replace("rule", "Rule"),
        |text| text.replace('\n', " \n"),
    ];
    assert_eq!(plan(PLAN).steps[1].fields["name"], b"x \"y\"\x01");
    for form in forms {
        let read = plan(&form(PLAN));
        assert_eq!((&read.steps, &read.edges), (&plan(PLAN).steps, &plan(PLAN).edges));
        let refusals = FlowPolicy::parse("f", form(FLOW).as_bytes()).unwrap().refusals(&read);
        assert_eq!(refusals[0].route, [0, 1]);
    }
}

#[test]
fn faults_in_a_plan_name_their_line() {
    let most = steps(MAX_STEPS) + &"edge s0 s1\n".repeat(MAX_EDGES);
    assert_eq!(plan(&most).edges.len(), MAX_EDGES);
    let fields = |count| String::from_iter((0..count).map(|key| format!(" k{key}=v")));
    assert_eq!(plan(&format!("action a k t{}", fields(16))).steps[0].fields.len(), 16);
    for (text, wanted) in [
        (steps(MAX_STEPS + 1), "p:257: a plan may have 256 actions"),
        (most + "edge s1 s2", "p:1281: a plan may have 1024 edges"),
        (steps(2) + "edge s0 t", "p:3: unknown label `t`"),
        (steps(2) + "edge s1 s1", "p:3: a step cannot follow itself"),
        (steps(2) + "action s0 k t", "p:3: line 1 has this label too"),
        (steps(1) + "plan 1.35", "p:2: `plan` comes once"),
        ("plan 1.36".into(), "p:1: this VAREK reads only"),
        ("action a credential c".into(), "p:1: this step needs `plan 1.35`"),
        ("action a k".into(), "p:1: the line ends where a target"),
        ("action 1a k t".into(), "p:1: this is not a name"),
        ("action a k t # why".into(), "p:1: a comment needs a line of its own"),
        ("action a k \"/a b\"".into(), "p:1: this is not a target"),
        (format!("action a k /{}", "x".repeat(4095)), "p:1: this is not a target"),
        (format!("action a k t v={}", "x".repeat(4097)), "p:1: a value may have"),
        (format!("action a k t v={}", "x".repeat(20_000)), "p:1: the line is longer"),
        (format!("action a k t{}", fields(17)), "p:1: a step may have 16 fields"),
        ("action a k t v=1 v=2".into(), "p:1: the step has this field already"),
        ("action a k t target=x".into(), "p:1: a field is KEY=VALUE"),
        ("action a k t v=\"x".into(), "p:1: this quote is never closed"),
        ("action a k t v=\"\\x00\"".into(), "p:1: this is not an escape"),
        (PLAN.replace('\n', "\r"), "p:1: a line ends in a bare carriage return"),
    ] {
        let error = Plan::parse("p", text.as_bytes()).unwrap_err().to_string();
        assert!(error.starts_with(wanted), "{wanted}: {error}");
    }
}

#[test]
fn faults_in_a_flow_policy_name_their_line() {
    for (more, wanted) in [
        ("  deny_in T", "f:7: unknown label `T`"),
        ("deny_in S", "f:7: this line belongs to a rule"),
        ("strict\n  deny_in S", "f:8: this line belongs to a rule"),
        ("label T 0", "f:7: S has this id already"),
        ("label S 1", "f:7: this label is declared already"),
        ("label T 128", "f:7: write a whole number from 0 to 127"),
        ("refusal_budget 0", "f:7: write a whole number"),
        ("refusal_budget 1\nrefusal_budget 9", "f:8: an earlier line sets this"),
        ("on_exhaustion ask", "f:7: unknown disposition"),
        ("  match url.user x", "f:7: this is not a key"),
        ("varek_policy 1", "f:7: `varek_policy` comes once"),
    ] {
        let error = FlowPolicy::parse("f", (FLOW.to_owned() + more).as_bytes()).unwrap_err().to_string();
        assert!(error.starts_with(wanted), "{wanted}: {error}");
    }
    let trust = |more| {
        FlowPolicy::parse("f", format!("{FLOW}  match url x\n{more}").as_bytes()).unwrap().check_trust()
    };
    assert!(
        trust("").unwrap_err().to_string().starts_with("f:7: ") && trust("trust_declared_fields").is_ok()
    );
}

#[test]
fn a_cycle_is_named_by_its_last_edge() {
    let chain = steps(5) + "edge s3 s0\nedge s2 s3\nedge s4 s1\nedge s1 s2\n";
    assert_eq!(plan(&chain).flaw(), None);
    assert_eq!(
        plan(&(chain + "edge s3 s1")).flaw().unwrap(),
        "p:10: this edge closes a cycle: s1 -> s2 -> s3 -> s1"
    );
}

#[test]
fn any_value_is_written_as_it_is_read_and_no_damage_panics() {
    for seed in crate::seeds() {
        let rng = &mut Rng::with_seed(seed);
        let byte = |rng: &mut Rng| if rng.bool() { rng.u8(1..) } else { b" \"\\'x=\n#"[rng.usize(..8)] };
        let step = Step::new("k", "t").with("v", Vec::from_iter((0..rng.usize(..6)).map(|_| byte(rng))));
        assert_eq!(plan(&format!("action a {step}")).steps[0].fields, step.fields, "seed {seed}");
        let [plan, flow] = [PLAN, FLOW].map(|text| {
            let (mut text, at) = (text.as_bytes().to_vec(), rng.usize(..text.len() - 3));
            text.splice(at..at + rng.usize(..3), [byte(rng)]);
            text
        });
        match (Plan::parse("file", &plan), FlowPolicy::parse("file", &flow)) {
            (Ok(plan), Ok(flow)) => assert!(flow.refusals(&plan).len() <= 1, "seed {seed}"),
            (Err(error), _) | (_, Err(error)) => {
                assert!(error.to_string().starts_with("file:"), "seed {seed}")
            }
        }
    }
}

#[test]
fn a_merge_drops_repeats_renames_clashes_and_keeps_every_edge() {
    let one = plan("action a file_open /in\naction b file_open /mid\nedge a b");
    let other = plan("action x file_open //mid\naction a file_open /out\naction y file_open /out\nedge x a");
    let merged = plan(&merge(&[one.clone(), other, one.clone()]).unwrap().finish("title").unwrap());
    assert_eq!(merged.route(0..merged.steps.len()), "a -> b -> a_2");
    assert_eq!(Vec::from_iter(merged.edges.iter().map(|edge| (edge.from, edge.to))), [(0, 1), (1, 2)]);

    let twice =
        plan("action a file_open /in\naction b file_open /mid\naction c file_open /in\nedge a b\nedge b c");
    let merged = plan(&merge(&[twice.clone(), twice.clone()]).unwrap().finish("title").unwrap());
    assert_eq!(merged.signature(), twice.signature());

    let backwards = plan("action a file_open /in\naction b file_open /mid\nedge b a");
    assert!(merge(&[one, backwards]).unwrap().finish("title").unwrap_err().to_string().contains("cycle"));
}
