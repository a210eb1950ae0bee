//! The proxy: it learns a connection's name from its first bytes, and then joins it to the server or reads it.

mod asks;
mod body;
mod connections;
mod dial;
mod head;
mod mcp;
mod opening;
mod request;
mod screen;
mod session;
mod splice;
mod visit;

use std::collections::BTreeSet;
use std::io::Cursor;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use varek_evidence::Reason;
use varek_sys::diag::Diag;

pub use self::asks::Asks;
pub use self::connections::Connections;
use self::dial::{Reach, Server, dial};
use self::opening::Opening;
use self::session::Session;
use self::visit::Visit;
use crate::refusal::Refusal;
use crate::shared::Shared;
use crate::tls::{Signer, Trust};
use crate::{Authority, Event, Failure, Ready, Stream};

/// A fatal `access_denied` alert, and an `internal_error` one.
const TLS_DENIED: &[u8] = &[21, 3, 3, 0, 2, 2, 49];
const TLS_FAILED: &[u8] = &[21, 3, 3, 0, 2, 2, 80];

/// What `proxy inspect` needs.
pub struct Inspector {
    pub trust: Trust,
    signer: Signer,
}

impl Inspector {
    pub fn new(
        bundle: Option<PathBuf>,
        names: Option<BTreeSet<String>>,
        ready: &mut Ready,
    ) -> Result<Self, Failure> {
        let (trust, signer) = (Trust::load(bundle.as_deref())?, Signer::new(names)?);
        let (certificate_pem, certificate_der) =
            (signer.certificate.pem(), signer.certificate.der().to_vec());
        let bundle_pem = format!("{certificate_pem}{}", trust.pem);
        ready.authority = Some(Authority { certificate_pem, certificate_der, bundle_pem });
        ready.trusted_files.push(trust.path.clone());
        Ok(Self { trust, signer })
    }
}

pub async fn serve(shared: Arc<Shared>, listener: TcpListener, diag: Diag) {
    static LAST_ID: AtomicU64 = AtomicU64::new(0);
    // Its connections stay on loopback, where the host's own choice, such as BBR, would only spend time on pacing.
    let _ = setsockopt(&listener, sockopt::TcpCongestion, &"reno".into());
    loop {
        let Ok((client, source)) = listener.accept().await else {
            // Out of descriptors, most likely; the connection waits in the backlog.
            tokio::time::sleep(Duration::from_millis(20)).await;
            continue;
        };
        let Some(cookie) = far_end(&diag, &client, source) else { continue };
        let place = Place { shared: shared.clone(), id: LAST_ID.fetch_add(1, Ordering::Relaxed) + 1 };
        let (id, full) = (place.id, shared.connections.count() >= shared.limits.connections);
        shared.connections.add(id, tokio::spawn(receive(place, client, cookie, full)).abort_handle());
    }
}

/// The cookie of the socket that made a connection.
fn far_end(diag: &Diag, client: &TcpStream, source: SocketAddr) -> Option<u64> {
    let cookie = diag.caller(source, client.local_addr().ok()?)?;
    // Another socket can connect from that port only once this connection has been reset.
    client.peer_addr().is_ok().then_some(cookie)
}

/// A place among the open connections, given up however the connection ends.
struct Place {
    shared: Arc<Shared>,
    id: u64,
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Some(why) = self.shared.connections.remove(self.id) {
            self.shared.reporter.note(Event::ProxyClose { proxy_conn: self.id, why: why.into() });
        }
    }
}

async fn receive(place: Place, mut client: TcpStream, cookie: u64, full: bool) {
    let shared = &place.shared;
    let Some((destination, caller)) = shared.connections.claim(cookie).await else { return };
    let socket = shared.rules().has_asks().then(|| client.as_fd().try_clone_to_owned().ok()).flatten();
    let visit = Arc::new(Visit { shared: shared.clone(), id: place.id, caller, destination, socket });
    if full {
        let why = format!("a run may have {} proxied connections at once", shared.limits.connections);
        visit.refuse(visit.connection_draft(String::new()), Refusal::new(Reason::ProxyLimit, why));
        return;
    }
    let (_, mut said) = (client.set_nodelay(true), Vec::new());
    let (reach, server) = match introduce(&visit, &mut client, &mut said).await {
        Ok(Some(introduced)) => introduced,
        Ok(None) => return,
        Err(refusal) => return turn_away(client, &said, refusal).await,
    };
    let inspected = shared.settings.proxy.as_ref().is_some_and(|proxy| proxy.inspects(&reach.name));
    match (opening::is_tls(&said), shared.inspector.as_ref().filter(|_| inspected), server) {
        (true, Some(inspector), server) => inspect(visit, inspector, reach, client, said, server).await,
        (_, _, Err(refusal)) => turn_away(client, &said, refusal).await,
        (true, None, Ok(Server { mut stream, .. })) => {
            if stream.write_all(&said).await.is_err() || splice::join(&mut client, &mut stream).await.is_err()
            {
                shared.connections.explain(visit.id, "error");
            }
        }
        // Read even where requests are not decided, since each may name another host.
        (false, _, Ok(server)) => {
            Session::run(visit, reach, false, Box::new(replay(said, client)), Ok(server.plain())).await
        }
    }
}

/// Reads the opening, through a `CONNECT` if there is one, and dials the server that it names.
async fn introduce(
    visit: &Visit,
    client: &mut TcpStream,
    said: &mut Vec<u8>,
) -> Result<Option<(Reach, Result<Server, Refusal>)>, Refusal> {
    let (mut port, mut tunnel) = (visit.destination.port(), None::<(Reach, Server)>);
    loop {
        let opening = timeout(visit.shared.limits.head, opening::read(client, said)).await;
        let refuse = |object, refusal| visit.refuse(visit.connection_draft(object), refusal);
        let opening = opening.unwrap_or_else(|_| Err(Refusal::too_slow("the connection's opening")));
        let (name, asked_port, connect) = match opening.map_err(|refusal| refuse(String::new(), refusal))? {
            None => return Ok(None),
            Some(Opening::Hello { name }) => (name, port, None),
            Some(Opening::Request(head)) => {
                (head.name, head.port.unwrap_or(80), (head.method == "CONNECT").then_some(head.length))
            }
        };
        let reach = Reach::new(name, asked_port);
        let agrees = match &tunnel {
            Some((to, _)) => connect.is_none() && reach.name == to.name && reach.port == port,
            None => visit.shared.is_proxied(reach.port) && (connect.is_some() || reach.port == port),
        };
        if !agrees {
            let to = tunnel.map_or(format!("port {port}"), |(to, _)| to.to_string());
            let why = format!("the connection is to {to}, but asks for {reach}");
            return Err(refuse(reach.to_string(), Refusal::new(Reason::HostMismatch, why)));
        }
        match (tunnel, connect) {
            (Some((reach, server)), _) => return Ok(Some((reach, Ok(server)))),
            (None, None) => return Ok(Some((reach.clone(), dial(visit, &reach).await))),
            (None, Some(length)) => {
                let server = dial(visit, &reach).await?;
                said.drain(..length);
                let _ = client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await;
                (port, tunnel) = (reach.port, Some((reach, server)));
            }
        }
    }
}

/// Shakes hands with both sides. A refusal waits for the first request, where the agent can read it.
async fn inspect(
    visit: Arc<Visit>,
    inspector: &Inspector,
    reach: Reach,
    client: TcpStream,
    said: Vec<u8>,
    server: Result<Server, Refusal>,
) {
    let refuse = |reason, why: String| {
        visit.refuse(visit.connection_draft(reach.to_string()), Refusal::new(reason, why))
    };
    let acceptor = match inspector.signer.acceptor(&reach.name) {
        Ok(acceptor) => acceptor,
        Err(error) => {
            let refusal = server.err().unwrap_or_else(|| refuse(Reason::UnsupportedCall, error.to_string()));
            return turn_away(client, &said, refusal).await;
        }
    };
    let server = async { server?.secure(&visit).await };
    let client = timeout(visit.shared.limits.head, acceptor.accept(replay(said, client)));
    match tokio::join!(server, client) {
        (server, Ok(Ok(client))) => Session::run(visit, reach, true, Box::new(client), server).await,
        (_, Ok(Err(error))) => {
            refuse(Reason::UnsupportedCall, format!("the client may not trust the run's authority: {error}"));
        }
        (_, Err(_)) => _ = refuse(Reason::ProxyLimit, "the TLS handshake came too slowly".into()),
    }
}

/// The client, from its first byte again.
fn replay(said: Vec<u8>, client: TcpStream) -> impl Stream {
    let (reading, writing) = client.into_split();
    tokio::io::join(Cursor::new(said).chain(reading), writing)
}

/// Tells the client in its own protocol, and lets it finish speaking, since unread bytes would reset the connection.
async fn turn_away(mut client: TcpStream, said: &[u8], refusal: Refusal) {
    let (status, text) = (refusal.status, refusal.message() + "\n");
    let reply = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; charset=utf-8\r\nX-Varek-Reason: {}\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{text}",
        refusal.reason.name(),
        text.len()
    );
    let alert = if status.is_server_error() { TLS_FAILED } else { TLS_DENIED };
    let told = async {
        client.write_all(if opening::is_tls(said) { alert } else { reply.as_bytes() }).await?;
        client.shutdown().await?;
        tokio::io::copy(&mut client, &mut tokio::io::sink()).await
    };
    let _ = timeout(screen::LINGER, told).await;
}
