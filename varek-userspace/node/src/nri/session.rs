//! One connection to the runtime: registration, and then its requests.

use std::convert::Infallible;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use prost::Message;
use varek_evidence::display_safe;

use super::create;
use super::messages::*;
use super::wire::{Connection, Kind, Packet, Reader};
use crate::node::Node;

const NAME: &str = "varek";
/// Plugins are asked in this order. Late, so as to see the variables that others set.
const INDEX: &str = "90";
const PLUGIN_SERVICE: &str = "nri.pkg.api.v1alpha1.Plugin";
const RUNTIME_SERVICE: &str = "nri.pkg.api.v1alpha1.Runtime";
const CREATE_CONTAINER_EVENT: i32 = 1 << 3;
/// gRPC's codes. The runtime hands these to the kubelet, whereas a missed deadline would only drop the plugin.
const FAILED_PRECONDITION: i32 = 9;
const UNIMPLEMENTED: i32 = 12;
const REGISTRATION_PATIENCE: Duration = Duration::from_secs(30);

struct Session<'a> {
    node: &'a Arc<Node>,
    socket: &'a UnixStream,
    /// Keeps answers from different threads apart.
    turn: Mutex<()>,
}

/// Returns why the session ended.
pub fn run(node: &Arc<Node>, socket: &UnixStream) -> String {
    let session = Session { node, socket, turn: Mutex::new(()) };
    let Err(error) = thread::scope(|scope| {
        let ended = session.listen(scope);
        // Frees any thread that is still writing.
        let _ = socket.shutdown(Shutdown::Both);
        ended
    });
    match error.kind() {
        io::ErrorKind::UnexpectedEof => "it closed the connection".into(),
        _ => display_safe(error.to_string()),
    }
}

impl Session<'_> {
    fn listen<'scope>(&'scope self, scope: &'scope thread::Scope<'scope, '_>) -> io::Result<Infallible> {
        self.register()?;
        let mut reader = Reader::new(io::BufReader::new(self.socket));
        loop {
            let Packet { connection, stream, kind, body } = reader.read()?;
            match (connection, kind) {
                (Connection::Runtime, Kind::Response) => match Response::decode(&*body)?.status {
                    Some(Status { code: 1.., message }) => return Err(io::Error::other(message)),
                    _ => self.socket.set_read_timeout(None)?,
                },
                (Connection::Plugin, Kind::Request) => {
                    let request = Request::decode(&*body)?;
                    thread::Builder::new().spawn_scoped(scope, move || self.answer(stream, &request))?;
                }
                _ => return Err(io::Error::other("it sent a message on the wrong connection")),
            }
        }
    }

    fn register(&self) -> io::Result<()> {
        self.socket.set_read_timeout(Some(REGISTRATION_PATIENCE))?;
        let payload =
            RegisterPluginRequest { plugin_name: NAME.into(), plugin_idx: INDEX.into() }.encode_to_vec();
        let request = Request {
            service: RUNTIME_SERVICE.into(),
            method: "RegisterPlugin".into(),
            payload,
            timeout_nano: 0,
        };
        self.send(Connection::Runtime, 1, Kind::Request, &request)
    }

    fn answer(&self, stream: u32, request: &Request) {
        let response = match self.handle(request) {
            Ok(payload) => Response { status: Some(Status::default()), payload },
            Err(status) => Response { status: Some(status), payload: Vec::new() },
        };
        if self.send(Connection::Plugin, stream, Kind::Response, &response).is_err() {
            let _ = self.socket.shutdown(Shutdown::Both);
        }
    }

    fn handle(&self, request: &Request) -> Result<Vec<u8>, Status> {
        Ok(match (request.service.as_str(), request.method.as_str()) {
            (PLUGIN_SERVICE, "Configure") => {
                let ConfigureRequest { runtime_name, runtime_version } = payload(request)?;
                (self.node.options.say)(display_safe(format!(
                    "NRI: registered with {runtime_name} {runtime_version}"
                )));
                ConfigureResponse { events: CREATE_CONTAINER_EVENT }.encode_to_vec()
            }
            // Containers that already run have their wardens, which do not depend on this process.
            (PLUGIN_SERVICE, "Synchronize") => {
                let SynchronizeRequest { more } = payload(request)?;
                if !more {
                    self.node.is_attached.store(true, Relaxed);
                    (self.node.options.say)("NRI: attached".into());
                }
                SynchronizeResponse { more }.encode_to_vec()
            }
            (PLUGIN_SERVICE, "CreateContainer") => {
                let adjust =
                    create::adjust(self.node, payload(request)?, request.timeout_nano).map_err(refusal)?;
                CreateContainerResponse { adjust }.encode_to_vec()
            }
            (PLUGIN_SERVICE, "Shutdown") => Vec::new(),
            (service, method) => {
                return Err(Status { code: UNIMPLEMENTED, message: format!("{service}/{method}") });
            }
        })
    }

    fn send(
        &self,
        connection: Connection,
        stream: u32,
        kind: Kind,
        message: &impl Message,
    ) -> io::Result<()> {
        let _turn = varek_sys::lock(&self.turn);
        Packet { connection, stream, kind, body: message.encode_to_vec() }.write(&mut { self.socket })
    }
}

fn payload<M: Message + Default>(request: &Request) -> Result<M, Status> {
    M::decode(&*request.payload)
        .map_err(|error| refusal(format!("cannot read the runtime's request: {error}")))
}

fn refusal(why: String) -> Status {
    Status { code: FAILED_PRECONDITION, message: format!("varek: {why}") }
}
