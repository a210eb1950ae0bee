//! Base64 copies of secrets, in either alphabet and at any offset.

use std::ops::Range;

use super::{find_plain, span};

/// The shortest decoded text worth searching.
const LEAST_TEXT: usize = 12;

const LINE_BREAK: u8 = 64;
const OTHER: u8 = 65;

static SEXTETS: [u8; 256] = {
    let alphabet = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let (mut table, mut value) = ([OTHER; 256], 0);
    while value < alphabet.len() {
        table[alphabet[value] as usize] = value as u8;
        value += 1;
    }
    (table[b'-' as usize], table[b'_' as usize]) = (62, 63);
    (table[b'\n' as usize], table[b'\r' as usize]) = (LINE_BREAK, LINE_BREAK);
    table
};

pub fn find(text: &[u8], secrets: &mut Vec<Range<usize>>) {
    // Most paths are all base64 characters, but encoded text is rich in capitals and they are not.
    let has_capitals = |text: &[u8]| text.iter().filter(|byte| byte.is_ascii_uppercase()).count() >= 3;
    if !has_capitals(text) {
        return;
    }
    let mut start = 0;
    while start < text.len() {
        let run = &text[start..start + span(&text[start..], |byte| SEXTETS[usize::from(byte)] != OTHER)];
        if run.len() >= LEAST_TEXT * 4 / 3 && has_capitals(run) {
            for skip in (0..4).filter(|&skip| holds_text(&run[skip..])) {
                find_in_run(&run[skip..], start + skip, secrets);
            }
        }
        start += run.len() + 1;
    }
}

fn find_in_run(run: &[u8], offset: usize, secrets: &mut Vec<Range<usize>>) {
    let (ends, decoded): (Vec<usize>, Vec<u8>) = decode(run).unzip();
    let mut found = Vec::new();
    find_plain(&decoded, &mut found);
    let encoded = |secret: Range<usize>| offset + ends[secret.start] - 1..offset + ends[secret.end - 1] + 1;
    secrets.extend(found.into_iter().map(encoded));
}

fn holds_text(run: &[u8]) -> bool {
    let mut streak = 0;
    decode(run).any(|(_, byte)| {
        streak = (streak + 1) * usize::from(matches!(byte, b' '..=b'~'));
        streak >= LEAST_TEXT
    })
}

/// Each decoded byte, after the position of the character that completes it.
fn decode(run: &[u8]) -> impl Iterator<Item = (usize, u8)> {
    let (mut bits, mut count) = (0u32, 0);
    run.iter().enumerate().filter_map(move |(at, &character)| {
        let sextet = Some(SEXTETS[usize::from(character)]).filter(|&sextet| sextet != LINE_BREAK)?;
        (bits, count) = (bits << 6 | u32::from(sextet), count + 6);
        (count >= 8).then(|| {
            count -= 8;
            (at, (bits >> count) as u8)
        })
    })
}
