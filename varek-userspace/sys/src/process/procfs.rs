//! The text files of `/proc/PID`. They are read as bytes, since a process's name may hold anything.

use nix::Result;
use nix::errno::Errno;

/// A file of `/proc` made of `Key: value` lines.
pub struct Fields(pub Vec<u8>);

impl Fields {
    pub fn words(&self, key: &str) -> impl Iterator<Item = &str> {
        let mut lines = self.0.split(|&byte| byte == b'\n');
        let value = lines.find_map(|line| line.strip_prefix(key.as_bytes())?.strip_prefix(b":"));
        value.and_then(|value| str::from_utf8(value).ok()).unwrap_or_default().split_ascii_whitespace()
    }

    /// The last number of a line: where there is one for each PID namespace, the run's.
    pub fn number(&self, key: &str, radix: u32) -> Result<u64> {
        self.words(key).last().and_then(|word| u64::from_str_radix(word, radix).ok()).ok_or(Errno::EIO)
    }
}

/// Fields of a process's `stat`, numbered as in proc(5), from the third on.
pub fn stat_fields<const N: usize>(stat: &[u8], numbers: [usize; N]) -> Option<[&str; N]> {
    let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    Some(numbers.map(|number| after_name.split_ascii_whitespace().nth(number - 3).unwrap_or_default()))
}
