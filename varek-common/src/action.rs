//! The kinds of call that are decided.

macro_rules! actions {
    ($($variant:ident => $name:literal,)*) => {
        /// What a call tried to do. Kernel records carry the discriminant, so new ones go at the end.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[repr(u8)]
        pub enum Action {
            $($variant,)*
        }

        impl Action {
            /// Every action, indexed by its discriminant.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The name in records and metrics.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

actions! {
    Open => "file.open",
    Stat => "file.stat",
    Readlink => "file.readlink",
    Access => "file.access",
    Statfs => "file.statfs",
    Watch => "file.watch",
    ReadXattr => "file.getxattr",
    Mknod => "file.mknod",
    Mkdir => "file.mkdir",
    Symlink => "file.symlink",
    Unlink => "file.unlink",
    Rmdir => "file.rmdir",
    Truncate => "file.truncate",
    RenameFrom => "file.rename_from",
    RenameTo => "file.rename_to",
    LinkFrom => "file.link_from",
    LinkTo => "file.link_to",
    Chmod => "file.chmod",
    Chown => "file.chown",
    Utime => "file.utime",
    WriteXattr => "file.setxattr",
    Map => "file.map",
    Exec => "process.exec",
    Connect => "net.connect",
    Send => "net.send",
    Bind => "net.bind",
    Proxy => "net.proxy",
    Request => "net.request",
    Mcp => "net.mcp",
    Signal => "process.signal",
}

impl Action {
    /// Whether the call only reads metadata.
    pub const fn is_lookup(self) -> bool {
        matches!(
            self,
            Self::Stat | Self::Readlink | Self::Access | Self::Statfs | Self::Watch | Self::ReadXattr
        )
    }

    /// Whether the call can change what every hard link to the object shares.
    pub const fn changes_inode(self) -> bool {
        matches!(
            self,
            Self::Open | Self::Truncate | Self::Chmod | Self::Chown | Self::Utime | Self::WriteXattr
        )
    }
}
