//! `limit output`: the agent prints into pipes, and the warden counts what it passes on.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread::{self, JoinHandle};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::{dup2_stderr, dup2_stdout};

/// While this lives, the process's standard output and error are pipes, for the agent to inherit.
pub struct Diverted {
    stdout: File,
    stderr: File,
    /// One for each, or one for both if they were the same file, which keeps their order.
    pipes: Vec<PipeReader>,
    allowance: u64,
}

impl Diverted {
    pub fn new(allowance: u64) -> io::Result<Self> {
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let identity = |file: &File| file.metadata().map(|status| (status.dev(), status.ino()));
        let are_one = identity(&stdout)? == identity(&stderr)?;
        let (reader, mut writer) = io::pipe()?;
        let mut diverted = Self { stdout, stderr, pipes: vec![reader], allowance };
        dup2_stdout(&writer)?;
        if !are_one {
            let reader;
            (reader, writer) = io::pipe()?;
            diverted.pipes.push(reader);
        }
        dup2_stderr(&writer)?;
        Ok(diverted)
    }

    /// Passes the output on until the run's processes have all closed it, or until it exceeds the allowance.
    pub fn relay(mut self, exceeded: impl Fn() + Clone + Send + 'static) -> io::Result<Vec<JoinHandle<()>>> {
        let (printed, allowance) = (Arc::new(AtomicU64::new(0)), self.allowance);
        let start = |(mut pipe, target): (PipeReader, &File)| {
            let (mut target, printed, exceeded) =
                (Patient(target.try_clone()?), printed.clone(), exceeded.clone());
            thread::Builder::new().name("varek-output".into()).spawn(move || {
                let mut buffer = vec![0; 64 << 10];
                while let Ok(len @ 1..) = pipe.read(&mut buffer) {
                    let room = allowance.saturating_sub(printed.fetch_add(len as u64, SeqCst));
                    let is_over = len as u64 > room;
                    if is_over {
                        exceeded();
                    }
                    // Dropping the pipe gives the agent the broken pipe that it would have met itself.
                    if target.write_all(&buffer[..if is_over { room as usize } else { len }]).is_err()
                        || is_over
                    {
                        return;
                    }
                }
            })
        };
        std::mem::take(&mut self.pipes).into_iter().zip([&self.stdout, &self.stderr]).map(start).collect()
    }
}

impl Drop for Diverted {
    fn drop(&mut self) {
        let _ = dup2_stdout(&self.stdout).and(dup2_stderr(&self.stderr));
    }
}

/// Waits even if the caller left its pipe non-blocking.
struct Patient(File);

impl Write for Patient {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.0.write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE)?;
                }
                written => return written,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
