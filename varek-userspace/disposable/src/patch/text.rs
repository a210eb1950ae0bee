//! The hunks of a unified diff.

use std::io::{self, Write};
use std::ops::Range;
use std::time::{Duration, Instant};

use similar::{Algorithm, DiffTag, capture_diff_slices_deadline, group_diff_ops};

const CONTEXT: usize = 3;
/// After this the hunks are still right, but may be longer than they need be.
const PATIENCE: Duration = Duration::from_secs(2);

pub fn write(out: &mut Vec<u8>, old: &[u8], new: &[u8]) -> io::Result<()> {
    let [old, new] = [old, new].map(|text| text.split_inclusive(|&byte| byte == b'\n').collect::<Vec<_>>());
    let edits = capture_diff_slices_deadline(Algorithm::Myers, &old, &new, Some(Instant::now() + PATIENCE));
    for hunk in group_diff_ops(edits, CONTEXT) {
        let Some(first) = hunk.first() else { continue };
        let span = |side: fn(&similar::DiffOp) -> Range<usize>| {
            let length: usize = hunk.iter().map(|edit| side(edit).len()).sum();
            let start = hunk.iter().map(side).find(|lines| !lines.is_empty()).unwrap_or(side(first)).start;
            // An empty side is numbered by the line before it.
            format!("{},{length}", start + length.min(1))
        };
        writeln!(out, "@@ -{} +{} @@", span(|edit| edit.old_range()), span(|edit| edit.new_range()))?;
        for (tag, gone, come) in hunk.iter().map(|edit| edit.as_tag_tuple()) {
            if tag == DiffTag::Equal {
                lines(out, b' ', &old[gone]);
            } else {
                lines(out, b'-', &old[gone]);
                lines(out, b'+', &new[come]);
            }
        }
    }
    Ok(())
}

fn lines(out: &mut Vec<u8>, sign: u8, lines: &[&[u8]]) {
    for line in lines {
        out.push(sign);
        out.extend(*line);
        if !line.ends_with(b"\n") {
            out.extend(b"\n\\ No newline at end of file\n");
        }
    }
}
