//! Turning the egress process's reports into records.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};
use varek_checker::Certificate;
use varek_common::Action;
use varek_egress::{DnsQuestion, Event, Outcome};
use varek_evidence::approval::{Approval, Asked};
use varek_evidence::{Decision, Reason, Traffic, display_safe};
use varek_policy::{Question, Record, RuleId, Verdict};
use varek_solver::Ruling;

use crate::scribe::Desk;

/// `approval` is for a decision that names an ask.
pub fn write(desk: &mut Desk, event: &Event, approval: Option<Approval>) -> Result<(), String> {
    let is_routine = match event {
        Event::DnsQuestion(question) => question.reason == Reason::DnsStub.name(),
        Event::RequestBody { .. } | Event::ProxyClose { .. } => true,
        _ => false,
    };
    if is_routine && desk.rules.recorded.settings.record == Record::Refusals {
        return Ok(());
    }
    let (name, fields) = match event {
        Event::Decision(decision) => return write_decision(desk, decision, approval),
        Event::Reloaded | Event::Ask { .. } | Event::AskEnded(_) => return Ok(()),
        Event::DnsQuestion(question) => {
            write_refused_lookup(desk, question)?;
            ("dns_question", describe_question(desk, question))
        }
        Event::Resolution { name, addresses, grace, generation, dynamic } => {
            let (a, aaaa): (Vec<IpAddr>, Vec<_>) = addresses.iter().partition(|address| address.is_ipv4());
            let all = [&addresses[..], grace].concat();
            let fields = json!({
                "name": name, "a": a, "aaaa": aaaa, "addresses": all, "grace": grace,
                "generation": generation, "dynamic": dynamic,
            });
            ("resolution", fields)
        }
        Event::DeniedNameUnknown { name, why } => ("resolution_failed", json!({ "name": name, "why": why })),
        Event::SyntheticAddress { name, address, .. } => {
            ("synthetic_address", json!({ "name": name, "address": address }))
        }
        Event::RequestBody { proxy_conn, request_seq, body_len, body_sha256, complete } => {
            let fields = json!({
                "proxy_conn": proxy_conn, "request_seq": request_seq,
                "body_len": body_len, "body_sha256": body_sha256, "complete": complete,
            });
            ("request_body", fields)
        }
        Event::ProxyClose { proxy_conn, why } => {
            ("proxy_close", json!({ "proxy_conn": proxy_conn, "why": why }))
        }
        Event::Fetch { url } => ("metadata_fetch", json!({ "url": url })),
        Event::LeaseRenewed { credential, seconds } => {
            ("lease_renewed", json!({ "credential": credential, "seconds": seconds }))
        }
        Event::LeaseRenewalFailed { credential, why } => {
            ("lease_renewal_failed", json!({ "credential": credential, "why": why }))
        }
        Event::RevocationProxy { connections } => ("revocation_proxy", json!({ "connections": connections })),
        Event::RevocationLeases { revoked, failed } => {
            ("revocation_leases", json!({ "revoked": revoked, "failed": failed }))
        }
    };
    desk.stream.event(name, fields).map_err(|error| error.to_string())
}

/// A client that is refused a name never connects, so this record stands for the connect in summaries and metrics.
fn write_refused_lookup(desk: &mut Desk, question: &DnsQuestion) -> Result<(), String> {
    // Clients ask for both families at once.
    if question.kind != "A" || question.reason == Reason::DnsStub.name() {
        return Ok(());
    }
    let (subject, rule, policy) = (question.subject as u32, rule_id(question.rule), &desk.rules.recorded);
    let deciding = policy.layers_of(subject, policy.shadow.is_none()).zip(rule);
    let usual = |verdict| Decision::new(Action::Connect, question.name.as_bytes(), 0, verdict);
    let outright = |reason| Decision { reason, ..usual(Verdict::Unsatisfied) };
    let by_https = Question::Host { name: &question.name, port: 443 };
    let decision = match deciding.and_then(|(layers, id)| layers.rule(id)) {
        _ if question.reason == Reason::Revoked.name() => outright(Reason::Revoked),
        _ if policy.shadow.is_some() => outright(Reason::DnsRefused),
        Some(deciding) if !deciding.may_allow() => Decision { rule, ..usual(Verdict::Unsatisfied) },
        Some(_) => outright(Reason::DnsRefused),
        None if desk.solver(subject).is_outside_plan(&by_https) => {
            Decision { verdict: Verdict::Satisfied, ..outright(Reason::OutsidePlan) }
        }
        None => usual(Verdict::Unknown),
    };
    let traffic = Traffic { why: question.why.clone(), ..Traffic::default() };
    let actor = question.caller.and_then(|caller| desk.subjects.actor(caller.tag as u32));
    let (pid, obo) =
        (question.caller.map_or(0, |caller| caller.pid), actor.as_ref().map_or(&[][..], |it| &it.obo));
    desk.record(&Decision { subject, pid, obo, traffic: Some(&traffic), ..decision })
        .map_err(|error| error.to_string())
}

fn describe_question(desk: &Desk, question: &DnsQuestion) -> Value {
    let DnsQuestion { name, kind, caller, subject, rule, reason, answer, new, upstream, mono_ms, why } =
        question;
    let policy = &desk.rules.recorded;
    let layers = policy.layers_of(*subject as u32, policy.shadow.is_none());
    let line =
        layers.zip(rule_id(*rule)).and_then(|(layers, id)| layers.rule(id)).map(|rule| rule.origin.line);
    let actor = caller.map(|caller| desk.subjects.actor(caller.tag as u32));
    let obo = actor.map(|actor| desk.stream.obo(actor.as_ref().map_or(&[], |actor| &actor.obo)));
    json!({
        "name": name, "type": kind, "rule": reason, "policy_line": line.map_or(-1, i64::from), "answer": answer,
        "new": new, "upstream": upstream, "mono_ms": mono_ms, "why": why, "obo": obo,
    })
}

fn write_decision(
    desk: &mut Desk,
    told: &varek_egress::Decision,
    approval: Option<Approval>,
) -> Result<(), String> {
    let action = action_of(told);
    let verdict = match told.outcome {
        Outcome::Satisfied if told.allowed || told.reason == Reason::OutsidePlan.name() => Verdict::Satisfied,
        Outcome::Satisfied | Outcome::Unsatisfied => Verdict::Unsatisfied,
        Outcome::Unknown => Verdict::Unknown,
    };
    let unreadable = |what| format!("the egress process sent a {what} that this version cannot read");
    let reason = Reason::from_name(&told.reason).ok_or_else(|| unreadable("reason"))?;
    let certificate: Option<Certificate> =
        told.certificate.as_deref().map(str::parse).transpose().map_err(|_| unreadable("certificate"))?;
    let (mut dialed, mut candidates) = dialed(desk, told);
    // The record is of the question that needed the approval, if one did.
    let [by_name, by_address] = approval.as_ref().map(|_| asked(desk, told)).unwrap_or_default();
    let approval = approval.filter(|_| by_name.is_some() || by_address.is_some());
    if by_name.is_some() && by_address.is_none() {
        (dialed, candidates) = (None, Vec::new());
    }
    let traffic = traffic(told);
    let actor = desk.subjects.actor(told.caller.tag as u32);
    let usual = Decision::new(action, told.resolved.as_bytes(), 0, verdict);
    let decision = Decision {
        pid: told.caller.pid,
        target: told.target.as_bytes(),
        allowed: told.allowed,
        enforced: !told.allowed || usual.allowed,
        errno: if told.allowed { 0 } else { nix::libc::EACCES },
        reason,
        rule: rule_id(told.rule),
        certificate: certificate.as_ref().filter(|_| told.allowed),
        latency_us: told.latency_us.try_into().unwrap_or(u32::MAX),
        subject: told.caller.subject as u32,
        obo: actor.as_ref().map_or(&[], |actor| &actor.obo),
        candidates: &candidates,
        dialed,
        traffic: Some(&traffic),
        approval: approval.as_ref(),
        ..usual
    };
    // The certificate that was sent is for the name alone, and in a dry run for the policy that is not enforced.
    let is_other_question =
        told.allowed && (dialed.is_some() || told.ask.is_some() || desk.rules.shadow.is_some());
    let question = decision.question().filter(|_| is_other_question);
    let strict = desk.solver(decision.subject);
    let solver = strict.approved().filter(|_| approval.is_some()).unwrap_or(strict);
    let ruling = question.map(|question| solver.decide(&question));
    let decision = match &ruling {
        None => decision,
        Some(Ruling { verdict: Verdict::Satisfied, rule, certificate }) => {
            let rule = if decision.enforced { *rule } else { decision.rule };
            Decision { rule, certificate: Some(certificate), ..decision }
        }
        Some(_) => {
            let object = display_safe(decision.resolved);
            return Err(format!("the egress process allowed {object}, which the rules do not"));
        }
    };
    desk.record(&decision).map_err(|error| error.to_string())
}

fn action_of(told: &varek_egress::Decision) -> Action {
    match told.action {
        varek_egress::Action::Proxy => Action::Proxy,
        varek_egress::Action::Request => Action::Request,
        varek_egress::Action::Mcp => Action::Mcp,
    }
}

/// The server's address, and its name as a candidate. An upstream proxy's address is not the server's.
fn dialed(desk: &Desk, told: &varek_egress::Decision) -> (Option<SocketAddr>, Vec<String>) {
    let has_upstream = desk.rules.recorded.settings.proxy.as_ref().is_some_and(|it| it.upstream.is_some());
    let dialed = told.dialed.filter(|_| action_of(told) == Action::Proxy && !has_upstream);
    let name = told.resolved.rsplit_once(':').filter(|_| dialed.is_some());
    (dialed, name.iter().map(|(name, _)| name.to_string()).collect())
}

/// The parts of a call that `ask` rules stop. For a connection they can be its name, and then its address.
pub fn asked(desk: &Desk, told: &varek_egress::Decision) -> [Option<Asked>; 2] {
    let (subject, (dialed, candidates)) = (told.caller.subject, dialed(desk, told));
    let confined = subject.checked_sub(1).and_then(|index| desk.rules.confined.get(index));
    let checker = confined.map_or(&desk.rules.checker, |confined| &confined.checker);
    let by_name = Decision::new(action_of(told), told.resolved.as_bytes(), 0, Verdict::Unknown);
    let by_address = dialed.map(|_| Decision { dialed, candidates: &candidates, ..by_name });
    let ask = |decision: Decision| {
        let question = decision.question()?;
        let ruling = desk.solver(subject as u32).approved()?.decide(&question);
        checker.approved().check(&question, &ruling.certificate).ok()?;
        let asked =
            Asked::new((decision.action, decision.resolved), &question, &ruling.certificate, checker)?;
        // A reload can bring the first `ask` rule while a call is read, and then its whole body must do.
        let content = told.mcp.iter().map(|call| call.content_sha256.as_ref().unwrap_or(&call.body_sha256));
        Some(Asked { arguments: content.map(|digest| digest.clone().into()).collect(), ..asked })
    };
    [ask(by_name), by_address.and_then(ask)]
}

fn traffic(told: &varek_egress::Decision) -> Traffic {
    let (credential, credential_header) = told.credential.clone().unzip();
    let mcp = told.mcp.as_ref();
    Traffic {
        proxy_conn: Some(told.proxy_conn),
        request_seq: told.request_seq,
        rpc_id: mcp.and_then(|call| call.rpc_id.clone()),
        body_len: mcp.map(|call| call.body_len),
        body_sha256: mcp.map(|call| call.body_sha256.clone()),
        credential,
        credential_header,
        why: told.detail.clone(),
    }
}

fn rule_id(rule: Option<(u32, u32)>) -> Option<RuleId> {
    rule.map(|(layer, index)| RuleId { layer, index })
}
