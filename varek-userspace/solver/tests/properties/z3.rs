//! The solver and `diff` against z3, which is given the rules as regular expressions.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Arc;

use varek_common::flags;
use varek_policy::{Kind, Layer, Layers, Question, Role, Rule, Token, Verb, Verdict};
use varek_solver::{Solver, diff};

use crate::{for_seeds, naive, random};

/// One line of output for each `check-sat`, or `None` without z3.
fn z3(script: &str) -> Option<Vec<String>> {
    let mut command = Command::new("z3");
    let Ok(mut child) = command.args(["-in", "-T:60"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()
    else {
        // Past the test harness, which hides what a passing test prints.
        varek_tests::skip("z3 is not installed");
        return None;
    };
    child.stdin.take().unwrap().write_all(script.as_bytes()).unwrap();
    Some(
        String::from_utf8(child.wait_with_output().unwrap().stdout)
            .unwrap()
            .lines()
            .map(Into::into)
            .collect(),
    )
}

fn string(bytes: &[u8]) -> String {
    format!("\"{}\"", bytes.iter().map(|byte| format!("\\u{{{byte:x}}}")).collect::<String>())
}

fn join(operator: &str, unit: &str, terms: impl Iterator<Item = String>) -> String {
    terms.reduce(|a, b| format!("({operator} {a} {b})")).unwrap_or(unit.into())
}

/// A set with the highest byte is written by what it lacks, so that the alphabet's size does not matter.
fn set(contains: impl Fn(u8) -> bool) -> String {
    let listed = (0..=255).filter(|&byte| contains(byte) != contains(255));
    let listed = join("re.union", "re.none", listed.map(|byte| format!("(str.to_re {})", string(&[byte]))));
    if contains(255) { format!("(re.inter re.allchar (re.comp {listed}))") } else { listed }
}

fn regex(rule: &Rule) -> String {
    let token = |token: &Token| match token {
        Token::Literal(bytes) => format!("(str.to_re {})", string(bytes)),
        Token::Set(bytes) => set(|byte| bytes.contains(byte)),
        Token::Name => format!("(re.* {})", set(|byte| byte != b'/')),
        Token::Any => "re.all".into(),
        Token::Folders => "(re.opt (re.++ re.all (str.to_re \"/\")))".into(),
    };
    join(
        "re.union",
        "re.none",
        rule.patterns.iter().map(|pattern| join("re.++", "", pattern.0.iter().map(token))),
    )
}

/// Whether the first rule of the kind that holds for `path` is `wanted`, or `otherwise` if there is none.
fn first(
    layer: &Layer,
    kind: Kind,
    holds: impl Fn(&Rule) -> bool,
    wanted: impl Fn(&Rule) -> bool,
    otherwise: bool,
) -> String {
    let rules = layer.rules.iter().rev().filter(|rule| rule.kind == kind && holds(rule));
    rules.fold(otherwise.to_string(), |later, rule| {
        format!("(ite (str.in_re path {}) {} {later})", regex(rule), wanted(rule))
    })
}

/// Whether the question is SATISFIED with the constant `path` for its own. Rules with `argv` are not encoded.
fn allows(layers: &Layers, question: Question) -> String {
    let allow = |rule: &Rule| rule.verb == Verb::Allow;
    let opens = |words: Vec<u32>| {
        join(
            "or",
            "false",
            words.into_iter().map(|flags| allows(layers, Question::Open { path: b"", flags })),
        )
    };
    let in_layer = |layer: &Layer| match question {
        Question::Open { flags, .. } => first(
            layer,
            Kind::Path,
            |rule| flags::decidable(flags) && rule.flags.holds_for_open(flags),
            allow,
            false,
        ),
        Question::Lookup { .. } => {
            let holds = |rule: &Rule| rule.flags.holds_for_lookup();
            let hidden = first(layer, Kind::Path, holds, |rule| !allow(rule) && rule.flags.lookup, false);
            format!(
                "(or {} (and (not {hidden}) {}))",
                first(layer, Kind::Path, holds, allow, false),
                opens(naive::words().collect())
            )
        }
        Question::Exec { first: exempt, .. } => first(
            layer,
            Kind::Exec,
            |_| true,
            allow,
            exempt && matches!(layer.role, Role::Policy | Role::Plan),
        ),
        Question::Map { .. } => {
            let [allowed, undenied] =
                [false, true].map(|otherwise| first(layer, Kind::Exec, |_| true, allow, otherwise));
            let writable = opens(naive::words().filter(|word| word & flags::WRITING != 0).collect());
            format!("(or {allowed} (and {undenied} (not {writable})))")
        }
        _ => first(layer, Kind::Unix, |_| true, allow, false),
    };
    join("and", "false", layers.0.iter().map(in_layer))
}

/// Without the rules that [`allows`] does not encode.
fn encodable(mut layers: Layers) -> Layers {
    for layer in &mut layers.0 {
        layer
            .rules
            .retain(|rule| rule.argv.is_empty() && matches!(rule.kind, Kind::Path | Kind::Exec | Kind::Unix));
    }
    layers
}

#[test]
fn the_solver_agrees_with_z3() {
    for_seeds(12, |rng| {
        let solver = Solver::new(Arc::new(encodable(random::layers(rng))));
        let (mut script, mut expected) = (String::new(), Vec::new());
        for _ in 0..6 {
            let path = random::path(rng, solver.layers());
            for question in &crate::agreement::questions(rng, &path, &[])[..5] {
                script += &format!(
                    "(simplify (let ((path {})) {}))\n",
                    string(&path),
                    allows(solver.layers(), *question)
                );
                expected.push((solver.decide(question).verdict == Verdict::Satisfied).to_string());
            }
        }
        if let Some(answers) = z3(&script) {
            assert_eq!(answers, expected, "{:?}", solver.layers());
        }
    });
}

#[test]
fn diff_agrees_with_z3() {
    let (mut asked, mut wider, mut not_wider) = (0, 0, 0);
    for_seeds(25, |rng| {
        let old = encodable(random::layers(rng));
        let new = encodable(random::edited(rng, &old));
        let path = &b""[..];
        let questions = naive::words().map(|flags| Question::Open { path, flags }).chain([
            Question::Lookup { path },
            Question::Exec { path, argv: &[], first: false },
            Question::Exec { path, argv: &[], first: true },
            Question::Unix { path },
        ]);
        let gains = questions
            .map(|question| format!("(and {} (not {}))", allows(&new, question), allows(&old, question)));
        let denies = |layer| first(layer, Kind::Exec, |_| true, |rule| rule.verb == Verb::Deny, false);
        let maps = format!(
            "(and {} {})",
            allows(&new, Question::Map { path }),
            join("or", "", old.0.iter().map(denies))
        );
        let (other, plain, dot) =
            (set(|byte| byte != b'/'), set(|byte| !b"/.".contains(&byte)), "(str.to_re \".\")");
        let name = format!(
            "(re.++ (re.union {plain} (re.++ {dot} {plain}) (re.++ {dot} {dot} {other})) (re.* {other}))"
        );
        let script = format!(
            "(set-option :timeout 500) (declare-const path String)
             (assert (str.in_re path (re.union (str.to_re \"/\") (re.+ (re.++ (str.to_re \"/\") {name})))))
             (assert {}) (check-sat)",
            join("or", "", gains.chain([maps]))
        );
        let Some(answer) = z3(&script) else { return };
        asked += 1;
        match (answer[0].as_str(), diff(&old, &new).unwrap()) {
            ("sat", Some(_)) => wider += 1,
            ("unsat", None) => not_wider += 1,
            ("unknown" | "timeout", _) => {}
            (answer, found) => panic!("z3 says {answer}, diff {found:?}: {old:?} {new:?}"),
        }
    });
    println!("of {asked} pairs z3 found {wider} wider and {not_wider} not");
    assert!(asked == 0 || (wider > 0 && not_wider > 0), "z3 settled too few pairs");
}
