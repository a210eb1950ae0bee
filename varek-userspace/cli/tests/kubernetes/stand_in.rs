//! A stand-in for a runtime that takes seccomp adjustments, which no packaged containerd does. It is written from
//! NRI's `api.proto` and multiplexer, and ttrpc's framing.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use varek_node::Subject;

use crate::protobuf::{Message, message};

const PLUGIN_CONNECTION: u32 = 1;
const RUNTIME_CONNECTION: u32 = 2;
const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;
/// The size of the buffers through which a runtime reads and writes.
const BUFFER: usize = 4096;

pub struct Runtime {
    socket: UnixStream,
    next_stream: u32,
    pub timeout: Duration,
}

impl Runtime {
    /// Waits for the plugin, and takes it through registration, configuration and a synchronisation in two parts.
    pub fn start(socket: &Path) -> Self {
        let _ = std::fs::remove_file(socket);
        let listener = UnixListener::bind(socket).unwrap();
        listener.set_nonblocking(true).unwrap();
        let mut plugin = None;
        varek_tests::wait_until("the plugin connects", || {
            plugin = listener.accept().ok();
            plugin.is_some()
        });
        let mut runtime =
            Self { socket: plugin.unwrap().0, next_stream: 1, timeout: varek_tests::patience() };
        let (stream, request) = runtime.receive(RUNTIME_CONNECTION, REQUEST);
        assert_eq!([request.text(1), request.text(2)], ["nri.pkg.api.v1alpha1.Runtime", "RegisterPlugin"]);
        assert_eq!([request.get(3).text(1), request.get(3).text(2)], ["varek", "90"]);
        runtime.send(RUNTIME_CONNECTION, stream, RESPONSE, &message().with(1, message()));
        let events = runtime.call("Configure", message().with(2, "stand-in").with(3, "1")).unwrap().number(2);
        assert_eq!(events, 1 << (4 - 1), "only CREATE_CONTAINER");
        for more in [1, 0] {
            let part = message().with(2, message().with(1, "x".repeat(1 << 20))).with_number(3, more);
            assert_eq!(runtime.call("Synchronize", part).unwrap().number(2), more);
        }
        runtime
    }

    /// Returns the adjustment, if there is one.
    pub fn create(&mut self, subject: &Subject, annotation: &str) -> Result<Option<Message>, String> {
        let Subject { namespace, pod, uid, container } = subject;
        let pod = message()
            .with(1, "id")
            .with(2, pod)
            .with(3, uid)
            .with(4, namespace)
            .with_pair(6, annotation, pod);
        let container = message().with(1, "id").with(3, container).with(8, "PATH=/bin").with(8, b"ODD=\xff");
        Ok(self.call("CreateContainer", message().with(1, pod).with(2, container))?.all(1).pop())
    }

    pub fn call(&mut self, method: &str, payload: Message) -> Result<Message, String> {
        let request = message().with(1, "nri.pkg.api.v1alpha1.Plugin").with(2, method).with(3, payload);
        let stream = self.next_stream;
        self.next_stream += 2;
        self.send(
            PLUGIN_CONNECTION,
            stream,
            REQUEST,
            &request.with_number(4, self.timeout.as_nanos() as u64),
        );
        let (answered, response) = self.receive(PLUGIN_CONNECTION, RESPONSE);
        assert_eq!(answered, stream);
        if response.get(1).number(1) == 0 { Ok(response.get(2)) } else { Err(response.get(1).text(2)) }
    }

    pub fn send(&mut self, connection: u32, stream: u32, kind: u8, body: &Message) {
        let whole =
            [&(body.0.len() as u32).to_be_bytes()[..], &stream.to_be_bytes(), &[kind, 0], &body.0].concat();
        let (first, rest) = whole.split_at(whole.len().min(BUFFER));
        for part in [first, rest].into_iter().filter(|part| !part.is_empty()) {
            let frame = [&connection.to_be_bytes()[..], &(part.len() as u32).to_be_bytes(), part].concat();
            self.socket.write_all(&frame).unwrap();
        }
    }

    fn receive(&mut self, connection: u32, kind: u8) -> (u32, Message) {
        self.socket.set_read_timeout(Some(varek_tests::patience())).unwrap();
        let word = |bytes: &[u8], at: usize| u32::from_be_bytes(bytes[at..at + 4].try_into().unwrap());
        let mut whole = Vec::new();
        while whole.len() < 10 || whole.len() < 10 + word(&whole, 0) as usize {
            let (mut head, mut buffer) = ([0; 8], [0; BUFFER]);
            self.socket.read_exact(&mut head).unwrap();
            assert_eq!(word(&head, 0), connection);
            let frame =
                buffer.get_mut(..word(&head, 4) as usize).expect("a frame must fit the runtime's buffer");
            self.socket.read_exact(frame).unwrap();
            whole.extend(&*frame);
        }
        assert_eq!(whole[8], kind);
        (word(&whole, 4), Message(whole[10..].into()))
    }
}
