//! Deciding a connection by its name, and making it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use varek_checker::{Call, Certified};
use varek_evidence::Reason;
use varek_policy::{Question, is_special};

use super::visit::{Draft, Visit};
use crate::names::{self, Cost};
use crate::refusal::Refusal;
use crate::rules::Permit;
use crate::{DnsQuestion, Event, Stream, tunnel};

const DIALING: Duration = Duration::from_secs(30);
/// How long one address has before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_TRIED: usize = 16;

/// A name and port, and the address at which it is dialed, if the proxy itself does that.
#[derive(Clone)]
pub struct Reach {
    pub name: String,
    pub port: u16,
    address: Option<SocketAddr>,
}

impl Reach {
    pub fn new(name: String, port: u16) -> Self {
        Self { name, port, address: None }
    }
}

impl std::fmt::Display for Reach {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}:{}", self.name, self.port)
    }
}

impl Call for Reach {
    fn questions(&self) -> impl Iterator<Item = Question<'_>> {
        let names = std::slice::from_ref(&self.name);
        let dial = self.address.map(|address| Question::Dial { address, names });
        [Question::Host { name: &self.name, port: self.port }].into_iter().chain(dial)
    }
}

/// A connection to a server. There is none without a certificate and a record.
pub struct Server<S = TcpStream> {
    pub stream: S,
    _certified: Certified<Reach>,
}

impl Server {
    pub fn plain(self) -> Server<Box<dyn Stream>> {
        Server { stream: Box::new(self.stream), _certified: self._certified }
    }

    /// Shakes hands with the server and verifies it. A failure is recorded.
    pub async fn secure(self, visit: &Visit) -> Result<Server<Box<dyn Stream>>, Refusal> {
        let Self { stream, _certified } = self;
        let reach = _certified.call();
        let shaken = within_time(async {
            let inspector = visit.shared.inspector.as_ref().ok_or(io::ErrorKind::Unsupported)?;
            let name = reach.name.clone().try_into().map_err(io::Error::other)?;
            inspector.trust.connector.connect(name, stream).await
        });
        match shaken.await {
            Ok(stream) => Ok(Server { stream: Box::new(stream), _certified }),
            Err(error) => {
                let refusal =
                    Refusal::bad_gateway(Reason::ServerUnverified, format!("cannot verify {reach}: {error}"));
                Err(visit.refuse(visit.connection_draft(reach.to_string()), refusal))
            }
        }
    }
}

/// Whatever comes of it is recorded.
pub async fn dial(visit: &Visit, reach: &Reach) -> Result<Server, Refusal> {
    let mut draft = visit.connection_draft(reach.to_string());
    let upstream = visit.shared.settings.proxy.as_ref().and_then(|proxy| proxy.upstream.as_ref());
    let dialed = match upstream {
        Some(upstream) => to_upstream(visit, &mut draft, reach, upstream).await,
        None => to_server(visit, &mut draft, reach).await,
    };
    // Asked again, since the rules may have changed while the dial waited.
    let decided = dialed.and_then(|dialed| {
        draft.decision.dialed = dialed.as_ref().ok().map(|(_, address)| *address);
        let address = draft.decision.dialed.filter(|_| upstream.is_none());
        let permit = visit.judge(&mut draft, Reach { address, ..reach.clone() })?;
        draft.approval_for(&permit).map(|_| (dialed, permit))
    });
    let unreachable =
        |error| Refusal::bad_gateway(Reason::DialFailed, format!("cannot reach {reach}: {error}"));
    match decided {
        Ok((Ok((stream, _)), permit)) => {
            let certified = visit.allow(draft, permit, Reason::ProxyDialed)?;
            visit.shared.connections.allow(visit.id, visit.caller.subject, certified.call().clone());
            let stream = match upstream {
                Some(_) => within_time(tunnel::open(stream, &certified.call().to_string()))
                    .await
                    .map_err(unreachable)?,
                None => stream,
            };
            Ok(Server { stream, _certified: certified })
        }
        Ok((Err(error), permit)) => {
            let refusal = unreachable(error);
            draft.decision.detail = Some(refusal.detail.clone());
            visit.allow(draft, permit, Reason::DialFailed)?;
            Err(refusal)
        }
        Err(refusal) => Err(visit.refuse(draft, refusal)),
    }
}

type Dialed = io::Result<(TcpStream, SocketAddr)>;

async fn to_server(visit: &Visit, draft: &mut Draft, reach: &Reach) -> Result<Dialed, Refusal> {
    let permit = visit.judge(draft, reach.clone())?;
    let rules: Vec<_> = permit.rules().map(|(_, rule)| rule).collect();
    let record = |cost| record_cost(visit, draft, reach, cost);
    let resolved = names::resolve(&visit.shared, &reach.name, &rules, record).await?;
    if resolved.addresses.is_empty() {
        ask_for_name(visit, draft, reach).await?;
        return Ok(Err(io::Error::other(resolved.failure.unwrap_or("the name has no address".into()))));
    }
    loop {
        let permits = judge_addresses(visit, draft, reach, &resolved.addresses, permit.waived.is_some())?;
        let addresses = Vec::from_iter(permits.iter().filter_map(|permit| permit.certified.call().address));
        let first = visit.judge(draft, permits[0].certified.call().clone())?;
        draft.decision.dialed = addresses.first().copied();
        let has_waited = visit.ask(draft, &first).await;
        draft.decision.dialed = None;
        if !has_waited? {
            return Ok(first_to_answer(addresses).await);
        }
    }
}

/// `is_waived` if only a dry run lets the name through.
///
/// Returns at least one: those that need no approval, or else those that one approval covers.
fn judge_addresses(
    visit: &Visit,
    draft: &mut Draft,
    reach: &Reach,
    addresses: &[IpAddr],
    is_waived: bool,
) -> Result<Vec<Permit<Reach>>, Refusal> {
    let (mut permits, mut refused) =
        (Vec::new(), Refusal::new(Reason::DnsRefused, "the name has no address"));
    for address in addresses.iter().map(|address| SocketAddr::new(*address, reach.port)) {
        match visit.judge(draft, Reach { address: Some(address), ..reach.clone() }) {
            Ok(Permit { waived: Some(refusal), .. }) | Err(refusal) if is_special(address.ip()) => {
                let why = format!("{} is at {}, which only a numeric rule reaches", reach.name, address.ip());
                let by_rule = refusal.reason != Reason::DefaultDenyUnknown && !is_waived;
                refused = if by_rule { refusal } else { Refusal::new(Reason::DnsRefused, why) };
            }
            Ok(permit) => permits.push(permit),
            Err(refusal) => refused = refusal,
        }
    }
    let asking = |permit: &Permit<Reach>| permit.asks.as_ref().map(|_| permit.certificates.clone());
    let chosen = permits.iter().min_by_key(|permit| permit.asks.is_some()).map(asking).ok_or(refused)?;
    permits.retain(|permit| asking(permit) == chosen);
    if permits[0].asks_by_address() {
        permits.truncate(1);
    }
    Ok(permits)
}

async fn ask_for_name(visit: &Visit, draft: &mut Draft, reach: &Reach) -> Result<Permit<Reach>, Refusal> {
    loop {
        let permit = visit.judge(draft, reach.clone())?;
        if !visit.ask(draft, &permit).await? {
            return Ok(permit);
        }
    }
}

/// The upstream proxy resolves the name. Its own address is the policy's word, so it needs no rule.
async fn to_upstream(
    visit: &Visit,
    draft: &mut Draft,
    reach: &Reach,
    (host, port): &(String, u16),
) -> Result<Dialed, Refusal> {
    let permit = ask_for_name(visit, draft, reach).await?;
    let rules: Vec<_> = permit.rules().map(|(_, rule)| rule).collect();
    record_cost(visit, draft, reach, names::charge(&visit.shared, &reach.name, &rules, false)?)?;
    Ok(match visit.shared.names.lookup.find(host).await {
        Ok(found) => {
            first_to_answer(found.addresses.iter().map(|address| (*address, *port).into()).collect()).await
        }
        Err(error) => Err(error),
    })
}

/// What the proxy spends of a wildcard's budget is recorded as the stub's spending is.
fn record_cost(visit: &Visit, draft: &Draft, reach: &Reach, cost: Cost) -> Result<(), Refusal> {
    if !cost.new && !cost.upstream {
        return Ok(());
    }
    visit.shared.reporter.record(Event::DnsQuestion(DnsQuestion {
        name: reach.name.clone(),
        kind: "A".into(),
        caller: Some(visit.caller),
        subject: visit.caller.subject,
        rule: draft.decision.rule,
        reason: Reason::DnsStub.name().into(),
        why: None,
        answer: "proxy".into(),
        new: cost.new,
        upstream: cost.upstream,
        mono_ms: visit.shared.started.elapsed().as_millis() as u64,
    }))
}

async fn first_to_answer(addresses: Vec<SocketAddr>) -> Dialed {
    let (mut waiting, mut attempts) = (addresses.into_iter().take(MAX_TRIED), JoinSet::new());
    let mut failure = io::Error::other("the name has no address");
    within_time(async {
        loop {
            if let Some(address) = waiting.next() {
                attempts.spawn(async move { Ok((TcpStream::connect(address).await?, address)) });
            }
            let ended: Dialed = tokio::select! {
                ended = attempts.join_next() => match ended {
                    Some(ended) => ended?,
                    None => return Err(failure),
                },
                () = sleep(HEAD_START), if waiting.len() > 0 => continue,
            };
            match ended {
                Ok((stream, address)) => return tune(&stream).map(|()| (stream, address)),
                Err(error) => failure = error,
            }
        }
    })
    .await
}

/// The agent's own keep-alive probes stop at the proxy, and a model can think for longer than a router remembers.
fn tune(stream: &TcpStream) -> io::Result<()> {
    setsockopt(stream, sockopt::KeepAlive, &true)?;
    setsockopt(stream, sockopt::TcpKeepIdle, &60)?;
    stream.set_nodelay(true)
}

async fn within_time<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(DIALING, step).await?
}
