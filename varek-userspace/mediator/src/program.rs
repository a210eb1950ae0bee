//! What else the kernel opens in order to run a file.

use std::fs::File;
use std::os::unix::fs::FileExt;

/// The kernel looks at this much of a file to choose how to run it.
const HEAD: usize = 256;
const PROGRAM_HEADER: usize = 56;
const MAX_PROGRAM_HEADERS: usize = 65536 / PROGRAM_HEADER;

#[derive(Debug, PartialEq, Eq)]
pub enum Format {
    Script {
        interpreter: Vec<u8>,
        argument: Option<Vec<u8>>,
    },
    Dynamic {
        loader: Vec<u8>,
    },
    /// Static, or nothing that we know. Whatever the kernel makes of it is checked at the exec stop.
    Other,
}

impl Format {
    pub fn of(file: &File) -> Self {
        let mut head = [0; HEAD];
        let format = file.read_at(&mut head, 0).ok().and_then(|_| match head {
            [b'#', b'!', ..] => script(&head),
            [0x7f, b'E', b'L', b'F', libc::ELFCLASS64, ..] => dynamic(file, &head),
            _ => None,
        });
        format.unwrap_or(Self::Other)
    }
}

/// Follows the kernel's `load_script` to the byte, since the arguments must come out the same.
fn script(head: &[u8; HEAD]) -> Option<Format> {
    let is_blank = |byte: &u8| matches!(byte, b' ' | b'\t');
    let ends_name = |byte: &u8| is_blank(byte) || *byte == 0;
    let skip_blanks = |text: &[u8]| text.iter().position(|byte| !is_blank(byte));
    let line = match until_nul(head).iter().position(|&byte| byte == b'\n') {
        Some(end) => &head[2..end],
        None => {
            // A name that may have been cut short is not run.
            head[2 + skip_blanks(&head[2..])?..].iter().position(ends_name)?;
            &head[2..HEAD - 1]
        }
    };
    let line = line.get(skip_blanks(line)?..=line.iter().rposition(|byte| !is_blank(byte))?)?;
    let (interpreter, rest) = line.split_at(line.iter().position(ends_name).unwrap_or(line.len()));
    let argument = rest.first().filter(|byte| is_blank(byte)).and_then(|_| skip_blanks(rest));
    (!interpreter.is_empty()).then(|| Format::Script {
        interpreter: interpreter.to_vec(),
        argument: argument.map(|start| until_nul(&rest[start..]).to_vec()),
    })
}

fn dynamic(file: &File, head: &[u8; HEAD]) -> Option<Format> {
    let word = |bytes: &[u8], at: usize| bytes[at..].first_chunk().copied().map(u64::from_ne_bytes);
    let count = usize::from(u16::from_ne_bytes([head[56], head[57]])).min(MAX_PROGRAM_HEADERS);
    let mut headers = vec![0; count * PROGRAM_HEADER];
    file.read_exact_at(&mut headers, word(head, 32)?).ok()?;
    let header =
        headers.chunks(PROGRAM_HEADER).find(|header| header.starts_with(&libc::PT_INTERP.to_ne_bytes()))?;
    let mut path = vec![0; word(header, 32).filter(|&size| size <= libc::PATH_MAX as u64)? as usize];
    file.read_exact_at(&mut path, word(header, 8)?).ok()?;
    Some(Format::Dynamic { loader: until_nul(&path).to_vec() })
}

pub fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn first_lines_are_read_as_the_kernel_reads_them() {
        let parse = |text: &str| {
            let mut head = [0; HEAD];
            head.iter_mut().zip(text.bytes()).for_each(|(slot, byte)| *slot = byte);
            script(&head)
        };
        let runs = |interpreter: &str, argument: Option<&str>| {
            Some(Format::Script { interpreter: interpreter.into(), argument: argument.map(Vec::from) })
        };
        assert_eq!(parse("#!/bin/sh\necho"), runs("/bin/sh", None));
        assert_eq!(parse("#! \t/bin/env  a b \t\n"), runs("/bin/env", Some("a b")));
        assert_eq!(parse("#!/bin/sh\r\n"), runs("/bin/sh\r", None));
        assert_eq!(parse("#!/bin/sh"), runs("/bin/sh", None));
        assert_eq!(parse("#!/bin/sh "), runs("/bin/sh", Some("")));
        assert_eq!(parse(&format!("#!/a {}", "b".repeat(300))), runs("/a", Some(&"b".repeat(250))));
        assert_eq!(parse(&format!("#!/{}", "a".repeat(300))), None);
        assert_eq!(parse("#!  \n"), None);
    }
}
