//! `/metrics` and `/healthz`: one request per connection.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

const MAX_HEAD: usize = 8192;
const MAX_CONNECTIONS: usize = 256;
const PATIENCE: Duration = Duration::from_secs(5);

pub fn serve(listener: &TcpListener, metrics: impl Fn() -> String + Send + Sync + 'static) {
    let metrics = Arc::new(metrics);
    for stream in listener.incoming() {
        match stream {
            Ok(stream) if Arc::strong_count(&metrics) <= MAX_CONNECTIONS => {
                let metrics = metrics.clone();
                let _ = std::thread::Builder::new().spawn(move || answer(stream, &*metrics));
            }
            Ok(_) => {}
            Err(_) => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

fn answer(mut stream: TcpStream, metrics: &dyn Fn() -> String) -> io::Result<()> {
    let request = read_request(&mut stream)?;
    let (status, body) = match request.as_ref().map(|(method, path)| (method.as_str(), path.as_str())) {
        Some(("GET" | "HEAD", "/metrics")) => ("200 OK", metrics()),
        Some(("GET" | "HEAD", "/healthz")) => ("200 OK", "ok\n".into()),
        Some(("GET" | "HEAD", _)) => ("404 Not Found", "try /metrics or /healthz\n".into()),
        Some(_) => ("405 Method Not Allowed", "only GET and HEAD\n".into()),
        None => ("400 Bad Request", "not an HTTP request, or its head is over 8 KiB\n".into()),
    };
    let (format, len) = (prometheus::TEXT_FORMAT, body.len());
    let body = if request.is_some_and(|(method, _)| method == "HEAD") { "" } else { &body };
    let fields =
        format!("Content-Type: {format}\r\nContent-Length: {len}\r\nAllow: GET, HEAD\r\nConnection: close");
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.write_all(format!("HTTP/1.1 {status}\r\n{fields}\r\n\r\n{body}").as_bytes())
}

/// The method, and the path without its query.
fn read_request(stream: &mut TcpStream) -> io::Result<Option<(String, String)>> {
    let (mut head, mut len, deadline) = ([0; MAX_HEAD], 0, Instant::now() + PATIENCE);
    loop {
        // A timeout of zero is an error, which ends a connection that is past its deadline.
        stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        match stream.read(&mut head[len..])? {
            0 => return Ok(None),
            more => len += more,
        }
        let mut fields = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut fields);
        match request.parse(&head[..len]) {
            Ok(httparse::Status::Partial) => {}
            Ok(_) => {
                let path = request.path.and_then(|target| target.split('?').next());
                return Ok(request.method.map(str::to_owned).zip(path.map(str::to_owned)));
            }
            Err(_) => return Ok(None),
        }
    }
}
