//! A connection whose requests the proxy reads and writes anew.

use std::error::Error;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::{Body, Incoming};
use hyper::header::{CONNECTION, CONTENT_TYPE, HeaderValue, UPGRADE};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode, Uri, Version};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use varek_evidence::Reason;

use super::body::{Download, Limit, Upload};
use super::dial::{Reach, Server, dial};
use super::head::{Head, ambiguous, authority};
use super::request::{Allowed, Inspection, Link, Underway};
use super::screen::{Findings, Screen};
use super::visit::{Draft, Visit};
use crate::refusal::Refusal;
use crate::{Action, Stream, lock};

/// For this hop only. `Connection` could otherwise have the server drop a header that was decided.
const NOT_FORWARDED: [&str; 7] =
    ["connection", "expect", "keep-alive", "proxy-authorization", "proxy-connection", "te", "trailer"];

/// A server may leave the body of these unread, and take it for the next request.
const USUALLY_BODILESS: [&str; 5] = ["DELETE", "GET", "HEAD", "OPTIONS", "TRACE"];

type Reply = Response<Either<Download, Full<Bytes>>>;

pub struct Session {
    visit: Arc<Visit>,
    reach: Reach,
    tls: bool,
    findings: Arc<Findings>,
    requests: AtomicU64,
    /// The idle connection to the server, or the recorded reason that there is none.
    server: Mutex<Option<Result<Link, Refusal>>>,
    /// Dropped with the session, which closes the server's side.
    drivers: Mutex<JoinSet<hyper::Result<()>>>,
    upgrade: Mutex<Option<Upgrade>>,
}

struct Upgrade {
    sides: [OnUpgrade; 2],
    limit: Option<Limit>,
    draft: Draft,
    _underway: Option<Underway>,
}

impl Session {
    pub async fn run(
        visit: Arc<Visit>,
        reach: Reach,
        tls: bool,
        client: Box<dyn Stream>,
        server: Result<Server<Box<dyn Stream>>, Refusal>,
    ) {
        let (findings, requests, drivers, upgrade) = Default::default();
        let session =
            Self { visit, reach, tls, findings, requests, server: Mutex::new(None), drivers, upgrade };
        let link = async { session.speak_to(server?).await }.await;
        *lock(&session.server) = Some(link);
        let limits = session.visit.shared.limits;
        let served = hyper::server::conn::http1::Builder::new()
            .preserve_header_case(true)
            .auto_date_header(false)
            .timer(TokioTimer::new())
            .header_read_timeout(limits.idle)
            .serve_connection(
                TokioIo::new(Screen::new(client, session.findings.clone(), limits)),
                hyper::service::service_fn(|request| session.answer(request)),
            )
            .with_upgrades()
            .await;
        let upgrade = lock(&session.upgrade).take();
        let why = match (served, upgrade) {
            (Ok(()), Some(upgrade)) => session.tunnel(upgrade).await.map_or("error", |()| "closed"),
            (Ok(()), None) => "closed",
            (Err(error), _) => {
                if error.is_timeout() {
                    "timeout"
                } else {
                    "error"
                }
            }
        };
        session.visit.shared.connections.explain(session.visit.id, why);
    }

    /// An error closes the connection without a reply, as the server did, so that the client's own retry works.
    async fn answer(&self, request: Request<Incoming>) -> hyper::Result<Reply> {
        let mut draft = self.visit.draft(Action::Request, String::new());
        draft.decision.request_seq = Some(self.requests.fetch_add(1, Ordering::Relaxed));
        let idle = lock(&self.server).take();
        let idle = match idle.transpose() {
            Ok(idle) => idle,
            Err(refusal) => return Ok(refusal_reply(&refusal, &draft)),
        };
        let mut allowed = match self.decide(&mut draft, request).await {
            Ok(allowed) => allowed,
            Err(refusal) => {
                self.name_server(&mut draft);
                return Ok(refusal_reply(&self.visit.refuse(draft.clone(), refusal), &draft));
            }
        };
        let (request, limit, _underway) =
            (&mut allowed.request, allowed.limit.take(), allowed.underway.clone());
        let is_last =
            USUALLY_BODILESS.contains(&request.method().as_str()) && !request.body().is_end_stream();
        if is_last {
            request.headers_mut().remove(UPGRADE);
            request.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        let client = request.headers().contains_key(UPGRADE).then(|| hyper::upgrade::on(&mut *request));
        if client.is_some() {
            request.headers_mut().insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        }
        let mut link = match self.ready_link(idle).await {
            Ok(link) => link,
            Err(refusal) => return Ok(refusal_reply(&refusal, &draft)),
        };
        let mut response = match link.send(allowed).await {
            Ok(response) => response,
            Err(error) if error.is_parse() => {
                let why = format!("the reply of {} cannot be read: {error}", self.reach);
                let refusal = Refusal::bad_gateway(Reason::UnsupportedCall, why);
                return Ok(refusal_reply(&self.visit.refuse(draft.clone(), refusal), &draft));
            }
            Err(error) => {
                let cut = error.source().and_then(|cause| cause.downcast_ref::<Refusal>());
                return cut.map(|refusal| refusal_reply(refusal, &draft)).ok_or(error);
            }
        };
        *lock(&self.server) = (!is_last).then_some(Ok(link));
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let Some(client) = client else {
                let refusal =
                    Refusal::bad_gateway(Reason::UnsupportedCall, "the server switched protocols unasked");
                return Ok(refusal_reply(&self.visit.refuse(draft.clone(), refusal), &draft));
            };
            self.findings.upgraded.store(true, Ordering::Relaxed);
            let sides = [client, hyper::upgrade::on(&mut response)];
            *lock(&self.upgrade) = Some(Upgrade { sides, limit, draft, _underway: _underway.clone() });
        }
        *response.version_mut() = Version::HTTP_11;
        Ok(response.map(|incoming| Either::Left(Download { incoming, _underway })))
    }

    /// A request that is refused before it has an object would otherwise not say where it was going.
    fn name_server(&self, Draft { decision, .. }: &mut Draft) {
        let start = decision.target.find(' ').map_or(0, |space| space + 1);
        if decision.resolved.is_empty() && matches!(decision.target[start..].chars().next(), None | Some('/'))
        {
            decision.target.insert_str(start, &format!("{}://{}", self.scheme(), self.reach));
        }
    }

    fn scheme(&self) -> &'static str {
        if self.tls { "https" } else { "http" }
    }

    async fn decide(&self, draft: &mut Draft, request: Request<Incoming>) -> Result<Allowed, Refusal> {
        let screened = lock(&self.findings.heads).pop_front();
        let (sent, claimed) = screened.ok_or_else(|| ambiguous("it lies inside another request"))??;
        draft.decision.target = format!("{} {}", sent.method, sent.target);
        let (mut head, incoming) = request.into_parts();
        let scheme = self.scheme();
        let target = self.own_target(&sent, &head, scheme)?;
        head.uri = Uri::try_from(target)
            .map_err(|_| Refusal::new(Reason::MalformedRequest, "the target is not a path"))?;
        head.version = Version::HTTP_11;
        NOT_FORWARDED.iter().for_each(|name| _ = head.headers.remove(*name));
        // Any other protocol, such as HTTP/2, would carry requests that nobody decides.
        let mut upgrades = head.headers.get_all(UPGRADE).iter();
        if head.method != "GET" || !upgrades.all(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket")) {
            head.headers.remove(UPGRADE);
        }
        let findings = self.findings.clone();
        let upload = Upload { incoming, claimed, limit: None, findings, had_trailers: false, tally: None };
        Inspection { visit: &self.visit, reach: &self.reach, scheme, target }
            .decide(draft, head, upload)
            .await
    }

    /// The path and query of a request that is for this connection's server.
    fn own_target<'a>(&self, sent: &'a Head, head: &Parts, scheme: &str) -> Result<&'a str, Refusal> {
        let default_port = if self.tls { 443 } else { 80 };
        let ours = |name: &str, port: Option<u16>| {
            name == self.reach.name && port.unwrap_or(default_port) == self.reach.port
        };
        let mismatch = || {
            Refusal::new(
                Reason::HostMismatch,
                format!("this connection is only for {scheme}://{}", self.reach),
            )
        };
        if sent.method != head.method.as_str() || Uri::try_from(&sent.target).ok().as_ref() != Some(&head.uri)
        {
            return Err(ambiguous("it lies inside another request"));
        }
        if sent.method == "CONNECT" || !ours(&sent.name, sent.port) {
            return Err(mismatch());
        }
        if sent.target.starts_with('/') {
            return Ok(&sent.target);
        }
        let rest = sent
            .target
            .strip_prefix(scheme)
            .and_then(|rest| rest.strip_prefix("://"))
            .ok_or_else(mismatch)?;
        let (host, path) = rest.split_at(rest.find('/').ok_or_else(mismatch)?);
        authority(host).is_some_and(|(name, port)| ours(&name, port)).then_some(path).ok_or_else(mismatch)
    }

    /// The idle connection, or a new one if the server has closed that.
    async fn ready_link(&self, idle: Option<Link>) -> Result<Link, Refusal> {
        if let Some(mut link) = idle
            && link.is_usable().await
        {
            return Ok(link);
        }
        // Boxed, since dialing is rare and would make every request's future large.
        Box::pin(async {
            let server = dial(&self.visit, &self.reach).await?;
            self.speak_to(if self.tls { server.secure(&self.visit).await? } else { server.plain() }).await
        })
        .await
    }

    async fn speak_to(&self, server: Server<Box<dyn Stream>>) -> Result<Link, Refusal> {
        let (link, driver) = Link::new(server)
            .await
            .map_err(|error| Refusal::bad_gateway(Reason::DialFailed, error.to_string()))?;
        let mut drivers = lock(&self.drivers);
        while drivers.try_join_next().is_some() {}
        drivers.spawn(driver);
        Ok(link)
    }

    async fn tunnel(
        &self,
        Upgrade { sides: [client, server], limit, draft, _underway }: Upgrade,
    ) -> Result<(), crate::Failure> {
        let (client, server) = tokio::try_join!(client, server)?;
        let (mut from_client, mut to_client) = tokio::io::split(TokioIo::new(client));
        let (mut from_server, mut to_server) = tokio::io::split(TokioIo::new(server));
        let outward = async {
            let most = limit.as_ref().map_or(u64::MAX, |limit| limit.bytes);
            tokio::io::copy(&mut (&mut from_client).take(most), &mut to_server).await?;
            if let Some(limit) = &limit
                && from_client.read_u8().await.is_ok()
            {
                limit.check(u64::MAX).map_err(|refusal| self.visit.refuse(draft, refusal))?;
            }
            Ok::<_, crate::Failure>(to_server.shutdown().await?)
        };
        let inward = async {
            tokio::io::copy(&mut from_server, &mut to_client).await?;
            Ok(to_client.shutdown().await?)
        };
        tokio::try_join!(outward, inward).map(drop)
    }
}

fn refusal_reply(refusal: &Refusal, draft: &Draft) -> Reply {
    let (media, text) = if draft.decision.action == Action::Mcp {
        let id = draft.decision.mcp.as_ref().and_then(|call| call.rpc_id.as_ref()?.parse::<Value>().ok());
        let error =
            json!({ "jsonrpc": "2.0", "id": id, "error": { "code": -32000, "message": refusal.message() } });
        ("application/json", error.to_string())
    } else {
        ("text/plain; charset=utf-8", refusal.message() + "\n")
    };
    let mut reply = Response::new(Either::Right(Full::from(text)));
    *reply.status_mut() = refusal.status;
    for (name, value) in
        [(CONTENT_TYPE.as_str(), media), ("connection", "close"), ("x-varek-reason", refusal.reason.name())]
    {
        reply.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    reply
}
