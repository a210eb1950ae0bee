//! Deciding one request of an inspected connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use http_body_util::{BodyExt, Either, Full};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::header::{AUTHORIZATION, CONTENT_LENGTH, TRANSFER_ENCODING, UPGRADE};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use varek_checker::{Call, Certified};
use varek_evidence::Reason;
use varek_policy::{CredentialUse, Layers, MCP_RESPONSE, Question, Role, Rule, mcp_object, request_object};

use super::body::{Limit, Tally, Upload};
use super::dial::{Reach, Server};
use super::mcp;
use super::visit::{Draft, Visit};
use crate::refusal::Refusal;
use crate::rules::{Permit, Rules, cite};
use crate::secrets::alike;
use crate::{Action, Stream};

/// Of MCP calls that are being read, beyond the limit of the call at hand.
const MAX_HELD: u64 = 256 << 20;

/// Many servers obey these in place of the method or the target that was decided.
const OVERRIDES: [&str; 5] =
    ["x-http-method", "x-http-method-override", "x-method-override", "x-original-url", "x-rewrite-url"];

/// Held by whatever still carries a request's bytes, so that a reload can decide the request again.
pub type Underway = Arc<Certified<Asking>>;

type Outgoing = Request<Either<Upload, Full<Bytes>>>;

/// A request's object, or an MCP call's.
#[derive(Clone)]
pub struct Asking {
    object: String,
    mcp: bool,
}

impl Call for Asking {
    fn questions(&self) -> impl Iterator<Item = Question<'_>> {
        let object = self.object.as_bytes();
        std::iter::once(if self.mcp { Question::Mcp { object } } else { Question::Request { object } })
    }
}

/// A request that has been certified and recorded. Nothing else can be sent to a server.
pub struct Allowed {
    pub request: Outgoing,
    /// It also bounds what the client may send after an upgrade.
    pub limit: Option<Limit>,
    /// `None` for a host that is not inspected, whose connection's certificate covers every request.
    pub underway: Option<Underway>,
}

/// HTTP over a certified connection.
pub struct Link(SendRequest<Either<Upload, Full<Bytes>>>);

impl Link {
    /// The future drives the connection.
    pub async fn new(
        server: Server<Box<dyn Stream>>,
    ) -> hyper::Result<(Self, impl Future<Output = hyper::Result<()>>)> {
        let mut builder = hyper::client::conn::http1::Builder::new();
        // Clients forgive these, and the head that they get is written anew.
        builder
            .allow_obsolete_multiline_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true);
        builder.preserve_header_case(true);
        let (sender, connection) = builder.handshake(TokioIo::new(server.stream)).await?;
        Ok((Self(sender), connection.with_upgrades()))
    }

    pub async fn is_usable(&mut self) -> bool {
        self.0.ready().await.is_ok()
    }

    pub async fn send(&mut self, allowed: Allowed) -> hyper::Result<Response<Incoming>> {
        self.0.send_request(allowed.request).await
    }
}

pub struct Inspection<'a> {
    pub visit: &'a Arc<Visit>,
    pub reach: &'a Reach,
    pub scheme: &'a str,
    /// The path and query, as sent.
    pub target: &'a str,
}

impl Inspection<'_> {
    /// Records an allowed request; a refusal is the caller's to record, with `draft`.
    pub async fn decide(
        &self,
        draft: &mut Draft,
        mut head: Parts,
        mut upload: Upload,
    ) -> Result<Allowed, Refusal> {
        let Self { visit, reach, scheme, target } = *self;
        if visit.shared.settings.proxy.as_ref().is_some_and(|proxy| !proxy.inspects(&reach.name)) {
            let request = Request::from_parts(head, Either::Left(upload));
            return Ok(Allowed { request, limit: None, underway: None });
        }
        let method = head.method.as_str();
        if method.len() > 20 || !method.bytes().all(|byte| byte.is_ascii_uppercase()) {
            return Err(Refusal::new(Reason::MalformedRequest, "a method is 1 to 20 capital letters"));
        }
        varek_policy::check_target(target).map_err(|why| Refusal::new(Reason::MalformedRequest, why))?;
        draft.decision.resolved = request_object(method, scheme, &reach.name, reach.port, target);
        check_overrides(&head)?;
        let url = format!("{scheme}://{reach}{}", target.split('?').next().unwrap_or_default());
        let rules = visit.shared.rules();
        let layers = self.mcp_layers(&rules, &url);
        if layers.is_some() {
            // Calls inside a WebSocket could not be decided.
            head.headers.remove(UPGRADE);
            if head.method != Method::POST && !upload.is_end_stream() {
                return Err(mcp::malformed("only a POST may have a body"));
            }
        }
        let mut whole = None;
        if let Some(layers) = layers.filter(|_| head.method == Method::POST) {
            draft.decision.action = Action::Mcp;
            whole = Some(self.read_call(draft, layers, &url, &mut head, &mut upload).await?);
        }
        let asking = Asking { object: draft.decision.resolved.clone(), mcp: whole.is_some() };
        let tokens = &visit.shared.tokens;
        if tokens.trusts(&url)
            && let Ok(permit) = visit.judge(draft, asking.clone())
        {
            let held = permit.credential().and_then(|used| visit.shared.credentials.bound_token(used));
            Box::pin(tokens.prepare(&url, &head.headers, held)).await;
        }
        let (permit, limit) = loop {
            let permit = visit.judge(draft, asking.clone())?;
            let limit = limit(&permit, whole.is_some());
            limit.iter().try_for_each(|limit| limit.check(upload.claimed.load(Ordering::Relaxed)))?;
            if !visit.ask(draft, &permit).await? {
                break (permit, limit);
            }
        };
        let now = visit.shared.rules();
        if layers.is_none() && !Arc::ptr_eq(&rules, &now) && self.mcp_layers(&now, &url).is_some() {
            return Err(mcp::malformed(
                "a reload made this URL an MCP server's while it waited; send it again",
            ));
        }
        let carried = permit.credential();
        let used = Vec::from_iter(
            carried
                .into_iter()
                .flat_map(CredentialUse::with_stand_ins)
                .filter(|used| !used.optional || visit.shared.credentials.is_asked_for(used, &head.headers)),
        );
        if (layers.is_some() || tokens.trusts(&url))
            && !used.iter().any(|used| used.header.eq_ignore_ascii_case(AUTHORIZATION.as_str()))
        {
            tokens.check_own(&url, &head.headers)?;
        }
        if let Some((carried, first)) = carried.zip(used.first()) {
            draft.decision.credential = Some((carried.name.clone(), first.header.clone()));
            if !carried.stand_ins.is_empty() {
                let names = Vec::from_iter(used.iter().map(|used| &*used.name));
                draft.decision.detail = Some(format!("it carried {}", names.join(" and ")));
            }
            if head.method == Method::TRACE {
                return Err(Refusal::new(Reason::CredentialRefused, "TRACE would send the credential back"));
            }
            used.iter().try_for_each(|used| {
                visit.shared.credentials.substitute(used, &url, &mut head.headers, tokens)
            })?;
        }

        let reason = if whole.is_some() { Reason::McpAllowed } else { Reason::RequestAllowed };
        let underway = Arc::new(visit.allow(draft.clone(), permit, reason)?);
        visit.shared.connections.begin(visit.id, &underway);
        let body = match whole {
            Some(bytes) => Either::Right(Full::new(bytes)),
            None => {
                let has_body = !upload.is_end_stream();
                let tally = has_body.then(|| Tally::new(visit.clone(), draft.clone(), underway.clone()));
                Either::Left(Upload { limit: limit.clone(), tally, ..upload })
            }
        };
        Ok(Allowed { request: Request::from_parts(head, body), limit, underway: Some(underway) })
    }

    /// The caller's layers, if they have an MCP rule for this URL.
    fn mcp_layers<'r>(&self, rules: &'r Rules, url: &str) -> Option<&'r Layers> {
        rules
            .layers(self.visit.caller.subject)
            .filter(|layers| layers.mcp_urls().any(|ours| alike(ours, url)))
    }

    async fn read_call(
        &self,
        draft: &mut Draft,
        layers: &Layers,
        url: &str,
        head: &mut Parts,
        upload: &mut Upload,
    ) -> Result<Bytes, Refusal> {
        if self.target.contains('?') || !layers.mcp_urls().any(|ours| ours == url) {
            return Err(mcp::malformed("its URL must be spelt as in the rule, with no query"));
        }
        // Which rule's limit holds is not known until the call has been read.
        let own = layers.0.iter().filter(|layer| layer.role == Role::Policy).flat_map(|layer| &layer.rules);
        let bytes =
            own.clone().filter_map(|rule| rule.options.max_body).fold(mcp::DEFAULT_MAX_BODY, u64::max);
        let limit = Limit { bytes, source: "the policy".into() };
        limit.check(upload.claimed.load(Ordering::Relaxed))?;
        upload.limit = Some(limit);
        let mut held = Held(Vec::new());
        while let Some(frame) = upload.frame().await {
            held.add(&frame?.into_data().unwrap_or_default(), MAX_HELD + bytes)?;
        }
        if upload.had_trailers {
            return Err(mcp::malformed("it has trailers"));
        }
        let mut call = mcp::read(url, &head.headers, &held.0)?;
        // It is no call, so no wildcard was meant to cover it.
        let names_responses = |rule: &Rule| {
            rule.may_allow()
                && rule.options.url.as_deref() == Some(url)
                && rule.mcp_method() == Some(MCP_RESPONSE)
        };
        if call.method == MCP_RESPONSE && !own.clone().any(names_responses) {
            let why = format!("an answer to the server's own request needs `allow mcp {url} {MCP_RESPONSE}`");
            return Err(Refusal::new(Reason::MalformedRequest, why));
        }
        call.content_sha256 = self.visit.shared.rules().has_asks().then(|| mcp::content_sha256(&held.0));
        draft.decision.resolved = mcp_object(url, &call.method, &call.name);
        draft.decision.mcp = Some(call);
        head.headers.remove(TRANSFER_ENCODING);
        head.headers.insert(CONTENT_LENGTH, held.0.len().into());
        Ok(Bytes::from_owner(held))
    }
}

fn check_overrides(head: &Parts) -> Result<(), Refusal> {
    // Behind CGI and its heirs, `_` is the same as `-`.
    let fold = |byte: u8| if byte == b'_' { b'-' } else { byte };
    let overrides = |name: &str| OVERRIDES.iter().any(|known| known.bytes().eq(name.bytes().map(fold)));
    head.headers.keys().find(|name| overrides(name.as_str())).map_or(Ok(()), |name| {
        let why = format!("the header {name} asks for another method or target; send that request itself");
        Err(Refusal::new(Reason::MalformedRequest, why))
    })
}

/// The least that any layer's deciding rule allows.
fn limit(permit: &Permit<Asking>, mcp: bool) -> Option<Limit> {
    let limits = permit.rules().filter_map(|(role, rule)| {
        Some((
            rule.options.max_body.or((mcp && role == Role::Policy).then_some(mcp::DEFAULT_MAX_BODY))?,
            rule,
        ))
    });
    limits.min_by_key(|(bytes, _)| *bytes).map(|(bytes, rule)| Limit { bytes, source: cite(rule) })
}

/// An MCP call in memory, counted against what the process may hold.
struct Held(Vec<u8>);

static ALL_HELD: AtomicU64 = AtomicU64::new(0);

impl Held {
    fn add(&mut self, bytes: &[u8], most: u64) -> Result<(), Refusal> {
        self.0.extend_from_slice(bytes);
        match ALL_HELD.fetch_add(bytes.len() as u64, Ordering::Relaxed) <= most {
            true => Ok(()),
            false => Err(Refusal::new(Reason::ProxyLimit, "the run's unfinished MCP calls are over 256 MiB")),
        }
    }
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        ALL_HELD.fetch_sub(self.0.len() as u64, Ordering::Relaxed);
    }
}
