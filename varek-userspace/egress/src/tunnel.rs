//! Going through an upstream proxy.

use std::io;

use http_body_util::Empty;
use hyper::Request;
use hyper::header::HOST;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

/// Asks the proxy at the other end for a tunnel to `host:port`.
pub async fn open(stream: TcpStream, authority: &str) -> io::Result<TcpStream> {
    let asked = async {
        let request = Request::connect(authority).header(HOST, authority).body(Empty::<&[u8]>::new())?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let mut driver = JoinSet::new();
        driver.spawn(connection.with_upgrades());
        let response = sender.send_request(request).await?;
        if !response.status().is_success() {
            return Err(format!("the upstream proxy answered {}", response.status()).into());
        }
        match hyper::upgrade::on(response).await?.downcast::<TokioIo<TcpStream>>() {
            Ok(parts) if parts.read_buf.is_empty() => Ok(parts.io.into_inner()),
            _ => Err(crate::Failure::from("the upstream proxy spoke before the client")),
        }
    };
    asked.await.map_err(io::Error::other)
}
