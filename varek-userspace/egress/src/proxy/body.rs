//! A request's body on its way out, held to its limit and hashed for the record, and a reply's on its way in.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use ring::digest;
use varek_evidence::Reason;

use super::head::ambiguous;
use super::request::Underway;
use super::screen::Findings;
use super::visit::{Draft, Visit};
use crate::refusal::Refusal;
use crate::{Event, lock};

/// A body's limit, and how to say that it was passed.
#[derive(Clone)]
pub struct Limit {
    pub bytes: u64,
    pub source: String,
}

impl Limit {
    pub fn check(&self, length: u64) -> Result<(), Refusal> {
        match length <= self.bytes {
            true => Ok(()),
            false => Err(Refusal::new(
                Reason::MaxBody,
                format!("{} allows a body of {} bytes", self.source, self.bytes),
            )),
        }
    }
}

pub struct Upload {
    pub incoming: Incoming,
    /// What the body has claimed on the wire, framing included. It is never behind what `incoming` has given.
    pub claimed: Arc<AtomicU64>,
    pub limit: Option<Limit>,
    pub findings: Arc<Findings>,
    pub had_trailers: bool,
    pub tally: Option<Tally>,
}

/// The record of a decided request's body, which is sent when this is dropped.
pub struct Tally {
    visit: Arc<Visit>,
    /// For a refusal that comes once the head has gone.
    draft: Draft,
    digest: digest::Context,
    length: u64,
    complete: bool,
    _underway: Underway,
}

impl Tally {
    pub fn new(visit: Arc<Visit>, draft: Draft, _underway: Underway) -> Self {
        Self {
            visit,
            draft,
            digest: digest::Context::new(&digest::SHA256),
            length: 0,
            complete: false,
            _underway,
        }
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.visit.shared.reporter.note(Event::RequestBody {
            proxy_conn: self.visit.id,
            request_seq: self.draft.decision.request_seq.unwrap_or_default(),
            body_len: self.length,
            body_sha256: hex::encode(self.digest.clone().finish()),
            complete: self.complete,
        });
    }
}

impl Upload {
    /// Trailers are dropped: no rule has seen them.
    fn poll_data(&mut self, context: &mut Context) -> Poll<Result<Option<Bytes>, Refusal>> {
        loop {
            let frame = ready!(Pin::new(&mut self.incoming).poll_frame(context)).transpose();
            self.limit.iter().try_for_each(|limit| limit.check(self.claimed.load(Ordering::Relaxed)))?;
            let fault = || {
                lock(&self.findings.fault).take().unwrap_or_else(|| ambiguous("its body is cut or malformed"))
            };
            match frame.map_err(|_| fault())?.map(Frame::into_data).transpose() {
                Ok(data) => return Poll::Ready(Ok(data)),
                Err(_) => self.had_trailers = true,
            }
        }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        let this = self.get_mut();
        let data = ready!(this.poll_data(context));
        match (&data, &mut this.tally) {
            (Ok(data), Some(tally)) => {
                tally.digest.update(data.as_deref().unwrap_or_default());
                tally.length += data.as_ref().map_or(0, Bytes::len) as u64;
                tally.complete = data.is_none() || this.incoming.is_end_stream();
            }
            (Err(refusal), Some(tally)) => _ = tally.visit.refuse(tally.draft.clone(), refusal.clone()),
            (_, None) => {}
        }
        Poll::Ready(data.map(|data| data.map(Frame::data)).transpose())
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.size_hint()
    }
}

pub struct Download {
    pub incoming: Incoming,
    pub _underway: Option<Underway>,
}

impl Body for Download {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        Pin::new(&mut self.incoming).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.size_hint()
    }
}
