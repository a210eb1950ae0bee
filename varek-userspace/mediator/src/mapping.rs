//! Executable mappings. Nobody can map for another process either, and nothing stops it afterwards: a second thread
//! can swap the descriptor once we have answered. Only `noexec` mounts and the kernel's hooks hold against that.

use std::ops::Range;
use std::os::fd::{AsFd, RawFd};

use nix::Result;
use nix::fcntl::OFlag;
use varek_common::Action;
use varek_policy::Question;
use varek_sys::mediate::files::Inode;

use crate::claim::Claim;
use crate::request::{Reply, Request};
use crate::resolve::Operand;
use crate::view::{DELETED, Name};

/// A line of `/proc/PID/maps` that has a file behind it.
#[derive(Debug, PartialEq, Eq)]
pub struct Mapped<'a> {
    addresses: Range<u64>,
    device: (u32, u32),
    inode: u64,
    pub path: &'a [u8],
}

impl<'a> Mapped<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut field = |skipped| str::from_utf8(fields.nth(skipped)?).ok();
        let ((start, end), (major, minor)) = (field(0)?.split_once('-')?, field(2)?.split_once(':')?);
        Some(Self {
            inode: field(0)?.parse().ok().filter(|&inode| inode != 0)?,
            addresses: u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?,
            device: (u32::from_str_radix(major, 16).ok()?, u32::from_str_radix(minor, 16).ok()?),
            path: fields.next()?.trim_ascii_start(),
        })
    }

    /// Btrfs and overlayfs show other numbers here than to `stat`, so the path counts too.
    pub fn is(&self, inode: &Inode, path: &[u8]) -> bool {
        (self.device, self.inode) == (inode.device, inode.number)
            || self.path.strip_suffix(DELETED).unwrap_or(self.path) == path
    }

    /// Shared memory is a file only inside the kernel.
    fn is_anonymous(&self) -> bool {
        let hidden =
            |name: &[u8]| name == b"/dev/zero" || name == b"/anon_hugepage" || name.starts_with(b"/SYSV");
        self.path.starts_with(b"[") || self.path.strip_suffix(DELETED).is_some_and(hidden)
    }
}

pub fn mapped_files(maps: &[u8]) -> impl Iterator<Item = Mapped<'_>> {
    maps.split(|&byte| byte == b'\n').filter_map(Mapped::parse)
}

impl Request<'_> {
    pub fn map(&self, fd: RawFd) -> Result<Reply> {
        let (file, _) = self.operand(Operand::Opened(fd))?;
        self.permit(&[self.map_claim(&file.name)?], ())?.act(|()| Ok(Reply::PassOn))
    }

    pub fn make_executable(&self, start: u64, length: u64) -> Result<Reply> {
        let end = start.saturating_add(length);
        let maps = self.caller.contents("maps")?;
        for file in
            mapped_files(&maps).filter(|file| file.addresses.start < end && start < file.addresses.end)
        {
            // The program itself was decided when it was launched.
            let program = || self.run.view.kernel_text(self.caller.open("exe", OFlag::O_PATH)?.as_fd());
            if !file.is_anonymous() && program()? != file.path {
                self.permit(&[self.map_claim(&self.name_of_mapped(&file))?], ())?.act(Ok)?;
            }
        }
        Ok(Reply::PassOn)
    }

    /// Names a file that is mapped already, of which we have only the kernel's description.
    pub fn name_of_mapped(&self, file: &Mapped) -> Name {
        let is_in_place = self.run.view.inode_at(file.path).is_ok_and(|inode| inode.number == file.inode);
        match file.path.strip_suffix(DELETED) {
            _ if is_in_place => Name::Path(file.path.to_vec()),
            Some(_) if file.path.starts_with(b"/memfd:") => Name::Nameless(file.path[1..].to_vec()),
            Some(last) => Name::Path(last.to_vec()),
            None => Name::Foreign(file.path.to_vec()),
        }
    }

    pub fn map_claim<'c>(&self, name: &'c Name) -> Result<Claim<'c>> {
        let path = name.text();
        self.named(Claim::new(Action::Map, path, path, Question::Map { path }), name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lines_with_files_are_listed() {
        let maps = b"1000-2000 r-xp 00000000 fe:01 77     /a b/c\n2000-3000 rw-p 00000000 00:00 0 \n";
        let file = Mapped { addresses: 0x1000..0x2000, device: (0xfe, 1), inode: 77, path: b"/a b/c" };
        assert_eq!(mapped_files(maps).collect::<Vec<_>>(), [file]);
    }
}
