//! Git's binary patches: the new content, then the old, each deflated and written in base 85.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;

const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// A line's first letter gives its length: `A` is 1 and `z` is 52.
const LENGTHS: &[u8] = DIGITS.split_at(62).0.split_at(10).1;

pub fn write(out: &mut Vec<u8>, old: &[u8], new: &[u8]) -> io::Result<()> {
    writeln!(out, "GIT binary patch")?;
    for content in [new, old] {
        writeln!(out, "literal {}", content.len())?;
        let mut deflated = ZlibEncoder::new(Vec::new(), Compression::fast());
        deflated.write_all(content)?;
        for line in deflated.finish()?.chunks(LENGTHS.len()) {
            out.push(LENGTHS[line.len() - 1]);
            for group in line.chunks(4) {
                let mut padded = [0; 4];
                padded[..group.len()].copy_from_slice(group);
                let value = u32::from_be_bytes(padded);
                out.extend([4, 3, 2, 1, 0].map(|place| DIGITS[(value / 85u32.pow(place) % 85) as usize]));
            }
            out.push(b'\n');
        }
        out.push(b'\n');
    }
    Ok(())
}
