//! A second copy of each signed hash, in a file or FIFO that the stream's owner need not control.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use nix::libc::{ENXIO, O_NOFOLLOW, O_NONBLOCK};

use crate::error::{Doing, Error};

/// How many lines may wait for a FIFO's reader, and for how many milliseconds they then may.
const BACKLOG: usize = 256;
const PATIENCE_MS: u32 = 2000;

pub struct Anchor {
    path: PathBuf,
    file: File,
    waiting: VecDeque<Vec<u8>>,
}

impl Anchor {
    pub fn open(path: &Path) -> Result<Self, Error> {
        match File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(O_NOFOLLOW | O_NONBLOCK)
            .open(path)
        {
            Err(error) if error.raw_os_error() == Some(ENXIO) => {
                Err(Error::file(path, "is an anchor that nobody reads; start its receiver first"))
            }
            file => {
                Ok(Self { file: file.doing("open the anchor", path)?, path: path.into(), waiting: [].into() })
            }
        }
    }

    pub fn add(&mut self, line: Vec<u8>) -> Result<(), Error> {
        self.waiting.push_back(line);
        self.send_all_but(BACKLOG)
    }

    pub fn send(&mut self) -> Result<(), Error> {
        self.send_all_but(BACKLOG)
    }

    /// One write a line, which keeps lines whole when many runs share the anchor.
    pub fn send_all_but(&mut self, may_wait: usize) -> Result<(), Error> {
        let mut patience = 0..PATIENCE_MS;
        while let Some(line) = self.waiting.front() {
            match self.file.write_all(line) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    if self.waiting.len() <= may_wait {
                        break;
                    }
                    patience
                        .next()
                        .ok_or_else(|| Error::file(&self.path, "is an anchor whose reader has stalled"))?;
                    sleep(Duration::from_millis(1));
                }
                written => {
                    written.doing("write the anchor", &self.path)?;
                    self.waiting.pop_front();
                }
            }
        }
        Ok(())
    }
}
