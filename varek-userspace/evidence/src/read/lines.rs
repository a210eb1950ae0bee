//! The lines of a stream, across its segments, while they are rotated and compressed underfoot.

use std::fmt;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::read::MultiGzDecoder;

use crate::error::{Doing, Error};
use crate::files::{COMPRESSED, segment_path, with_suffix};

/// Room for the rules of the largest policy.
pub const MAX_LINE_BYTES: usize = 64 << 20;

/// A line of a file, from 1.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub file: Arc<Path>,
    pub line: u64,
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", crate::display_path(&self.file), self.line)
    }
}

impl Place {
    pub(crate) fn error(&self, problem: impl ToString) -> Error {
        Error::Record { place: self.clone(), problem: problem.to_string() }
    }
}

pub struct Lines {
    pub stream: PathBuf,
    pub place: Place,
    segment: Segment,
    rotates: bool,
    line: Vec<u8>,
    /// Whether `line` was handed out, as opposed to still lacking its end.
    whole: bool,
}

struct Segment {
    number: u32,
    path: PathBuf,
    identity: (u64, u64),
    /// Whether more may yet be appended.
    open: bool,
    source: BufReader<Box<dyn Read + Send>>,
}

impl Lines {
    pub fn open(stream: &Path) -> Result<Self, Error> {
        // Segments lie beside the file, not beside a link to it. A pipe has no such path.
        let stream = fs::canonicalize(stream).unwrap_or_else(|_| stream.into());
        Ok(Self::starting_with(Segment::open(&stream, 1)?, stream, true))
    }

    /// A file that has no segments, whatever lies beside it.
    pub fn single(path: &Path) -> Result<Self, Error> {
        let segment = Segment::new(File::open(path).doing("open", path)?, path.into(), 1, true)?;
        Ok(Self::starting_with(segment, path.into(), false))
    }

    fn starting_with(segment: Segment, stream: PathBuf, rotates: bool) -> Self {
        let place = Place { file: segment.path.as_path().into(), line: 0 };
        Self { stream, place, segment, rotates, line: Vec::new(), whole: false }
    }

    /// Moves to the next line, if there is one yet.
    pub fn advance(&mut self) -> Result<bool, Error> {
        if std::mem::take(&mut self.whole) {
            self.line.clear();
        }
        loop {
            let room = (MAX_LINE_BYTES - self.line.len()) as u64;
            let read = (&mut self.segment.source).take(room).read_until(b'\n', &mut self.line);
            let unread = |problem: &dyn fmt::Display| self.next_place().error(problem);
            read.map_err(|error| unread(&format_args!("cannot be read: {error}")))?;
            if self.line.ends_with(b"\n") {
                break;
            } else if self.line.len() >= MAX_LINE_BYTES {
                return Err(unread(&format_args!("the line is longer than {MAX_LINE_BYTES} bytes")));
            } else if self.line.ends_with(b"}")
                && serde_json::from_slice::<serde::de::IgnoredAny>(&self.line).is_ok()
            {
                break;
            } else if !self.rotates || self.is_newest() {
                return Ok(false);
            } else if self.segment.open {
                // It was rotated just now, and may have grown first.
                self.segment.open = false;
                continue;
            } else if !self.line.is_empty() {
                return Err(unread(&"the segment ends in the middle of a line"));
            }
            self.segment = Segment::open(&self.stream, self.segment.number + 1)?;
            self.place = Place { file: self.segment.path.as_path().into(), line: 0 };
        }
        self.place.line += 1;
        self.whole = true;
        Ok(true)
    }

    /// Without its line end, and without a byte-order mark.
    pub fn line(&self) -> &[u8] {
        let line = self.line.strip_suffix(b"\n").unwrap_or(&self.line);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        if self.place.line == 1 { varek_policy::without_mark(line) } else { line }
    }

    /// Where the stream stops in the middle of a line, if it does.
    pub fn torn_at(&self) -> Option<Place> {
        (!self.whole && !self.line.trim_ascii().is_empty()).then(|| self.next_place())
    }

    fn next_place(&self) -> Place {
        Place { file: self.place.file.clone(), line: self.place.line + 1 }
    }

    fn is_newest(&self) -> bool {
        fs::metadata(&self.stream)
            .ok()
            .is_none_or(|newest| (newest.dev(), newest.ino()) == self.segment.identity)
    }
}

impl Segment {
    /// The order of the three opens matters: a segment gets its next name before it loses the last.
    fn open(stream: &Path, number: u32) -> Result<Self, Error> {
        let newest = File::open(stream).doing("open the stream", stream)?;
        let plain = segment_path(stream, number);
        let packed = with_suffix(&plain, COMPRESSED);
        for path in [plain, packed] {
            match File::open(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                opened => return Self::new(opened.doing("open the segment", &path)?, path, number, false),
            }
        }
        Self::new(newest, stream.into(), number, true)
    }

    fn new(file: File, path: PathBuf, number: u32, open: bool) -> Result<Self, Error> {
        let metadata = file.metadata().doing("examine", &path)?;
        if metadata.is_dir() {
            return Err(Error::file(&path, "is a folder, not a file of records"));
        }
        let packed = path.as_os_str().as_encoded_bytes().ends_with(COMPRESSED.as_bytes());
        let source: Box<dyn Read + Send> =
            if packed { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
        let identity = (metadata.dev(), metadata.ino());
        Ok(Self { number, path, identity, open, source: BufReader::with_capacity(1 << 16, source) })
    }
}
