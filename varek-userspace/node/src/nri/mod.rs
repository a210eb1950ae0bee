//! The NRI plugin: the runtime asks it about every container that it creates.
//!
//! A runtime drops a plugin that is late or gone, and creates the container regardless. The pod's own profile then
//! keeps it from running, but gives no reason, so the plugin always answers in time.

mod adjustment;
mod create;
mod messages;
mod session;
mod wire;

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use varek_evidence::display_path;

use crate::node::Node;

/// Short, since no annotated container starts in the meantime.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// Serves the runtime whenever it is there.
pub fn serve(node: &Arc<Node>, socket: &Path) -> ! {
    let mut last_trouble = String::new();
    loop {
        let trouble = match UnixStream::connect(socket) {
            Ok(runtime) => format!("the runtime has let go ({})", session::run(node, &runtime)),
            Err(error) => format!("no runtime is at {} ({error})", display_path(socket)),
        };
        if node.is_attached.swap(false, Relaxed) || trouble != last_trouble {
            (node.options.say)(format!("NRI: {trouble}; trying again"));
        }
        last_trouble = trouble;
        std::thread::sleep(RETRY_PAUSE);
    }
}
