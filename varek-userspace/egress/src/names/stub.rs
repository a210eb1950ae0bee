//! The resolver inside the run. It answers for allowed names, and asks nobody about the rest.

use std::net::IpAddr;
use std::sync::Arc;

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use tokio::net::UdpSocket;
use tokio::sync::Semaphore;
use varek_evidence::Reason;
use varek_policy::Question;

use super::entry::is_ordinary;
use super::lookup::of_family;
use super::{AskerKey, Cost, charge, host_name, resolve, synthetic};
use crate::refusal::Refusal;
use crate::rules::Permit;
use crate::shared::Shared;
use crate::{Caller, DnsQuestion, Event};

const TTL: u32 = 30;
/// Questions that wait for a server. Further ones are dropped, as a busy resolver would.
const MAX_WAITING: usize = 4096;

pub async fn serve(shared: Arc<Shared>, socket: UdpSocket, key: AskerKey) {
    let (socket, room) = (Arc::new(socket), Arc::new(Semaphore::new(MAX_WAITING)));
    let mut buffer = [0; 1500];
    loop {
        let Ok((length, from, caller)) = key.receive(&socket, &mut buffer).await else { continue };
        let (Ok(message), Ok(place)) =
            (Message::from_vec(&buffer[..length]), room.clone().try_acquire_owned())
        else {
            continue;
        };
        if message.message_type() == MessageType::Query {
            let (shared, socket) = (shared.clone(), socket.clone());
            tokio::spawn(async move {
                if let Ok(bytes) = reply(&shared, &message, caller).await.to_vec() {
                    let _ = socket.send_to(&bytes, from).await;
                }
                drop(place);
            });
        }
    }
}

async fn reply(shared: &Shared, message: &Message, caller: Option<Caller>) -> Message {
    let mut reply = Message::error_msg(message.id(), message.op_code(), ResponseCode::FormErr);
    reply.set_recursion_desired(message.recursion_desired()).set_recursion_available(true);
    let ([query], OpCode::Query) = (message.queries(), message.op_code()) else { return reply };
    let name = query.name().to_lowercase().to_ascii();
    let asked = DnsQuestion {
        name: name.strip_suffix('.').unwrap_or(&name).into(),
        caller,
        kind: query.query_type().to_string(),
        mono_ms: shared.started.elapsed().as_millis() as u64,
        ..DnsQuestion::default()
    };
    let (rules, mut waiting) = (shared.rules(), Waiting { shared, asked });
    let mut answer = answer(shared, query, &mut waiting.asked).await;
    let mut asked = std::mem::take(&mut waiting.asked);
    // The run may have been revoked, or its rules replaced, while the answer waited.
    if shared.is_revoked() || !Arc::ptr_eq(&rules, &shared.rules()) {
        asked.rule = None;
        answer = reach(shared, &asked.name.clone(), &mut asked).and(answer);
    }
    asked.reason = answer.as_ref().map_or_else(|refusal| refusal.reason, |_| Reason::DnsStub).name().into();
    asked.why = answer.as_ref().err().map(|refusal| refusal.detail.clone());
    let (word, mut code, addresses) = match answer {
        Ok(Answer::Synthetic(address)) => ("synthetic", ResponseCode::NoError, vec![address]),
        Ok(Answer::Addresses(none)) if none.is_empty() => ("nodata", ResponseCode::NoError, none),
        Ok(Answer::Addresses(addresses)) => ("addresses", ResponseCode::NoError, addresses),
        Ok(Answer::Failed) => ("servfail", ResponseCode::ServFail, Vec::new()),
        Ok(Answer::NoSuchName) | Err(_) => ("nxdomain", ResponseCode::NXDomain, Vec::new()),
    };
    asked.answer = word.into();
    if shared.reporter.record(Event::DnsQuestion(asked)).is_ok() {
        let record = |address| Record::from_rdata(query.name().clone(), TTL, RData::from(address));
        reply.add_answers(addresses.into_iter().map(record));
    } else {
        code = ResponseCode::ServFail;
    }
    reply.add_query(query.clone()).set_response_code(code);
    reply
}

/// Records a question whose name has left the host, if the run ends before the answer comes.
struct Waiting<'a> {
    shared: &'a Shared,
    asked: DnsQuestion,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if self.asked.upstream {
            let (reason, answer) = (Reason::DnsStub.name().into(), "servfail".into());
            let asked = DnsQuestion { reason, answer, ..std::mem::take(&mut self.asked) };
            self.shared.reporter.note(Event::DnsQuestion(asked));
        }
    }
}

enum Answer {
    Synthetic(IpAddr),
    Addresses(Vec<IpAddr>),
    NoSuchName,
    Failed,
}

async fn answer(shared: &Shared, query: &Query, asked: &mut DnsQuestion) -> Result<Answer, Refusal> {
    let name = host_name(&asked.name).filter(|_| query.query_class() == DNSClass::IN).ok_or_else(refused)?;
    let (permit, proxied) = reach(shared, &name, asked)?;
    let proxied = proxied || shared.settings.proxy.as_ref().is_some_and(|proxy| proxy.keyed.contains(&name));
    let rules: Vec<_> = permit.rules().map(|(_, rule)| rule).collect();
    let mut note = |cost: Cost| (asked.new, asked.upstream) = (cost.new, cost.upstream);
    let v4 = match query.query_type() {
        RecordType::A => true,
        RecordType::AAAA if !proxied => false,
        _ => {
            note(charge(shared, &name, &rules, false)?);
            return Ok(Answer::Addresses(Vec::new()));
        }
    };
    if proxied {
        note(charge(shared, &name, &rules, false)?);
        let (address, generation) = synthetic(shared, &name)?;
        shared.names.until_seen(generation).await;
        return Ok(Answer::Synthetic(address.into()));
    }
    let record = |cost| {
        note(cost);
        Ok(())
    };
    let mut resolved = resolve(shared, &name, &rules, record).await?;
    shared.names.until_seen(resolved.generation).await;
    if resolved.addresses.is_empty() {
        return Ok(if resolved.failure.is_some() { Answer::Failed } else { Answer::NoSuchName });
    }
    resolved.addresses.retain(is_ordinary);
    if resolved.addresses.is_empty() {
        return Err(Refusal::new(Reason::DnsRefused, "the name has only special addresses"));
    }
    Ok(Answer::Addresses(of_family(&resolved.addresses, v4).collect()))
}

/// The asker's permit for the name on some port, and whether all such ports are proxied.
fn reach<'a>(
    shared: &Shared,
    name: &'a str,
    asked: &mut DnsQuestion,
) -> Result<(Permit<Question<'a>>, bool), Refusal> {
    if shared.is_revoked() {
        return Err(Refusal::revoked());
    }
    let (rules, asker) = (shared.rules(), asked.caller);
    let subjects = asker.map_or(rules.subjects(), |asker| asker.subject..asker.subject + 1);
    let (mut best, mut everyone, mut refusal) = (None::<(Permit<_>, bool)>, true, refused());
    for subject in subjects {
        let mut reaches = false;
        for &port in &rules.ports {
            let (judgement, proxied) =
                (rules.judge(subject, Question::Host { name, port }), shared.is_proxied(port));
            if judgement.permit.as_ref().is_err_and(|refusal| refusal.reason == Reason::OutsidePlan) {
                refusal = Refusal::new(Reason::OutsidePlan, "no step of the plan covers the name");
            }
            let Ok(permit) = judgement.permit else {
                if best.is_none() && asked.rule.is_none() {
                    (asked.subject, asked.rule) = (subject, judgement.rule);
                }
                continue;
            };
            reaches = true;
            // A port that the rules allow counts for more than one that a dry run lets through.
            let rank = |permit: &Permit<_>, proxied: bool| (permit.waived.is_none(), !proxied);
            if best.as_ref().is_none_or(|best| rank(&permit, proxied) > rank(&best.0, best.1)) {
                (asked.subject, asked.rule, best) = (subject, judgement.rule, Some((permit, proxied)));
            }
        }
        everyone &= reaches;
    }
    // A lookup carries the name outside, so it needs the right of whoever may have asked.
    best.filter(|(_, proxied)| everyone || *proxied || rules.exact_names.contains(name)).ok_or(refusal)
}

fn refused() -> Refusal {
    Refusal::new(Reason::DnsRefused, "no rule allows the name")
}
