//! Stands between the client and hyper. It keeps each head as it was sent, measures each body with its framing, and
//! holds the client to the time limits.
//!
//! hyper repairs some ambiguous requests and answers others itself; here they are refused and recorded. What goes to
//! the server is always written anew by hyper.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use httparse::Status;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use super::head::{Framing, Head, MAX_HEAD, MAX_HEADERS, ambiguous};
use crate::refusal::Refusal;
use crate::{Limits, Stream, lock};

/// What hyper gets in place of a refused head, so that the refusal is answered in its turn.
const STAND_IN: &[u8] = b"GET / HTTP/1.1\r\n\r\n";
/// How long a closing connection goes on reading, so that unread data does not reset it and lose the reply.
pub const LINGER: Duration = Duration::from_secs(2);
const CRLF: u64 = 2;

/// A head, and the bytes that its body has claimed so far.
type Screened = (Head, Arc<AtomicU64>);

/// What the screen has found, for the session to take.
#[derive(Default)]
pub struct Findings {
    /// One for each request that hyper will deliver.
    pub heads: Mutex<VecDeque<Result<Screened, Refusal>>>,
    /// Why a body was cut short.
    pub fault: Mutex<Option<Refusal>>,
    /// From now on the bytes are not HTTP.
    pub upgraded: AtomicBool,
}

pub struct Screen {
    client: Box<dyn Stream>,
    findings: Arc<Findings>,
    limits: Limits,
    buffer: BytesMut,
    /// Bytes that may go to hyper unexamined; then comes `next`.
    cleared: u64,
    next: Next,
    claimed: Arc<AtomicU64>,
    deadline: Option<Pin<Box<Sleep>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Next {
    Head,
    Chunk,
    Trailers,
    Nothing,
    Lingering,
}

impl Screen {
    pub fn new(client: Box<dyn Stream>, findings: Arc<Findings>, limits: Limits) -> Self {
        let (buffer, claimed) = (BytesMut::new(), Arc::default());
        Self { client, findings, limits, buffer, cleared: 0, next: Next::Head, claimed, deadline: None }
    }

    /// Clears the next piece of the message, if its start is whole.
    fn examine(&mut self) -> Result<(), Refusal> {
        let start = &self.buffer[..self.buffer.len().min(MAX_HEAD)];
        let piece = match self.next {
            Next::Head => {
                let Some(head) = Head::parse(start)? else { return Ok(()) };
                let (body, next) = match head.framing {
                    Framing::Length(length) => (length, Next::Head),
                    Framing::Chunked => (0, Next::Chunk),
                };
                (self.cleared, self.next, self.claimed) =
                    (head.length as u64 + body, next, Arc::new(body.into()));
                lock(&self.findings.heads).push_back(Ok((head, self.claimed.clone())));
                return Ok(());
            }
            Next::Chunk => match httparse::parse_chunk_size(start) {
                Ok(Status::Complete((line, 0))) => Some((line as u64, Next::Trailers)),
                Ok(Status::Complete((line, size))) => {
                    Some((size.saturating_add(line as u64 + CRLF), Next::Chunk))
                }
                Ok(Status::Partial) if start.len() < MAX_HEAD => None,
                _ => return Err(ambiguous("a chunk's size is malformed")),
            },
            Next::Trailers => {
                match httparse::parse_headers(start, &mut [httparse::EMPTY_HEADER; MAX_HEADERS]) {
                    Ok(Status::Complete((length, _))) => Some((length as u64, Next::Head)),
                    Ok(Status::Partial) if start.len() < MAX_HEAD => None,
                    _ => return Err(ambiguous("its trailers are malformed")),
                }
            }
            Next::Nothing | Next::Lingering => None,
        };
        if let Some((length, next)) = piece {
            (self.cleared, self.next) = (length, next);
            self.claimed
                .store(self.claimed.load(Ordering::Relaxed).saturating_add(length), Ordering::Relaxed);
        }
        Ok(())
    }

    fn in_body(&self) -> bool {
        self.cleared > 0 || self.next != Next::Head
    }

    fn fail(&mut self, refusal: Refusal) -> io::Result<()> {
        if self.in_body() {
            *lock(&self.findings.fault) = Some(refusal);
            return Err(io::ErrorKind::InvalidData.into());
        }
        lock(&self.findings.heads).push_back(Err(refusal));
        (self.buffer, self.cleared, self.next) = (STAND_IN.into(), STAND_IN.len() as u64, Next::Nothing);
        Ok(())
    }

    fn poll_fill(&mut self, context: &mut Context) -> Poll<io::Result<usize>> {
        self.buffer.reserve(MAX_HEAD);
        std::pin::pin!(self.client.read_buf(&mut self.buffer)).poll(context)
    }

    fn poll_deadline(&mut self, context: &mut Context, limit: Duration) -> Poll<()> {
        self.deadline.get_or_insert_with(|| Box::pin(sleep(limit))).as_mut().poll(context)
    }
}

impl AsyncRead for Screen {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, out: &mut ReadBuf) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let upgraded = this.findings.upgraded.load(Ordering::Relaxed);
        if upgraded {
            this.cleared = u64::MAX;
        }
        loop {
            if this.cleared == 0
                && !this.buffer.is_empty()
                && let Err(refusal) = this.examine()
            {
                this.fail(refusal)?;
            }
            let before = out.filled().len();
            let filled = if this.cleared > 0 && !this.buffer.is_empty() {
                let length =
                    this.buffer.len().min(out.remaining()).min(this.cleared.try_into().unwrap_or(usize::MAX));
                out.put_slice(&this.buffer[..length]);
                this.buffer.advance(length);
                Poll::Ready(None)
            } else if this.cleared >= out.remaining() as u64 {
                Pin::new(&mut this.client).poll_read(context, out)?.map(|()| None)
            } else if this.next == Next::Nothing {
                // hyper is answering the stand-in, and then closes.
                return Poll::Pending;
            } else {
                this.poll_fill(context)?.map(Some)
            };
            match filled {
                Poll::Ready(None | Some(0)) => {
                    this.cleared -= (out.filled().len() - before) as u64;
                    this.deadline = None;
                    return Poll::Ready(Ok(()));
                }
                Poll::Ready(Some(_)) => {}
                Poll::Pending if upgraded || (this.buffer.is_empty() && !this.in_body()) => {
                    return Poll::Pending;
                }
                Poll::Pending => {
                    let (limit, what) = match this.in_body() {
                        true => (this.limits.stall, "the request's body"),
                        false => (this.limits.head, "the request's head"),
                    };
                    ready!(this.poll_deadline(context, limit));
                    this.fail(Refusal::too_slow(what))?;
                }
            }
        }
    }
}

impl AsyncWrite for Screen {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.client).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.client).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.client.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.client).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        if self.next != Next::Lingering {
            ready!(Pin::new(&mut self.client).poll_shutdown(context))?;
            if self.findings.upgraded.load(Ordering::Relaxed) {
                return Poll::Ready(Ok(()));
            }
            (self.next, self.deadline) = (Next::Lingering, None);
        }
        while self.poll_deadline(context, LINGER).is_pending() {
            self.buffer.clear();
            if !matches!(ready!(self.poll_fill(context)), Ok(1..)) {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}
