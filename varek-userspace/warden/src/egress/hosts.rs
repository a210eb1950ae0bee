//! The run's `/etc/hosts` on a shared network, where it has no resolver to ask.
//!
//! The file cannot be replaced under its mount, and programs read it at any time. So a line is written while it is a
//! comment, and one byte then brings it in or takes it out.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::FileExt;

/// Of an IPv6 address, so that any line of a name fits the place of another.
const ADDRESS_WIDTH: usize = 39;

pub struct Hosts {
    file: File,
    end: u64,
    /// Where each of a name's lines starts, and its address unless it is a comment.
    lines: HashMap<String, Vec<(u64, Option<IpAddr>)>>,
}

impl Hosts {
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { end: file.metadata()?.len(), file, lines: HashMap::new() })
    }

    /// New addresses come before the old ones go, so that no reader finds the name without any.
    pub fn set(&mut self, name: &str, addresses: &[IpAddr]) -> io::Result<()> {
        let lines = self.lines.entry(name.into()).or_default();
        for &address in addresses {
            if lines.iter().any(|(_, held)| *held == Some(address)) {
                continue;
            }
            let text = format!("#{address:<ADDRESS_WIDTH$} {name}\n");
            let index = lines.iter().position(|(_, held)| held.is_none()).unwrap_or_else(|| {
                lines.push((self.end, None));
                self.end += text.len() as u64;
                lines.len() - 1
            });
            let (start, held) = &mut lines[index];
            self.file.write_all_at(text.as_bytes(), *start)?;
            self.file.write_all_at(b" ", *start)?;
            *held = Some(address);
        }
        for (start, held) in lines {
            if held.take_if(|held| !addresses.contains(held)).is_some() {
                self.file.write_all_at(b"#", *start)?;
            }
        }
        Ok(())
    }
}

#[test]
fn a_name_that_keeps_moving_reuses_its_lines() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "127.0.0.1 localhost\n").unwrap();
    let mut hosts = Hosts::new(file.reopen().unwrap()).unwrap();
    let longest = IpAddr::from([0xfff0; 8]);
    hosts.set("b.test", &[longest]).unwrap();
    for last in 0..=255 {
        hosts.set("a.test", &[if last % 3 == 1 { longest } else { [192, 0, 2, last].into() }]).unwrap();
    }
    let text = std::fs::read_to_string(&file).unwrap();
    let words =
        Vec::from_iter(text.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace));
    assert_eq!(words.join(" "), format!("127.0.0.1 localhost {longest} b.test 192.0.2.255 a.test"));
    assert_eq!(text.lines().count(), 4);
}
