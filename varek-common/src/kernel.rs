//! The kernel fields that the hooks read. rustc emits no CO-RE relocations, so the daemon looks each offset up in
//! the running kernel's BTF and hands the programs the list.

/// The offset of an optional field that this kernel lacks.
pub const ABSENT: u32 = u32::MAX;

/// Where a [`Field`] lies.
#[derive(Clone, Copy, Debug)]
pub struct Location {
    pub structure: &'static str,
    /// Member names joined by dots: one path for each spelling that kernels have used.
    pub paths: &'static [&'static str],
}

macro_rules! fields {
    ($($name:ident: $structure:literal $($path:literal)|+,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Field {
            $($name,)*
        }

        impl Field {
            /// Every field, indexed by its discriminant.
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub const fn location(self) -> Location {
                match self {
                    $(Self::$name => Location { structure: $structure, paths: &[$($path),+] },)*
                }
            }
        }
    };
}

fields! {
    BackingFilePath: "backing_file" "user_path",
    BinprmFile: "linux_binprm" "file",
    CgroupNode: "cgroup" "kn",
    CgroupsUnified: "css_set" "dfl_cgrp",
    CredGroup: "cred" "egid",
    CredPermitted: "cred" "cap_permitted",
    CredUser: "cred" "euid",
    DentryHashed: "dentry" "d_hash.pprev",
    DentryInlineName: "dentry" "d_iname" | "d_shortname",
    DentryInode: "dentry" "d_inode",
    DentryName: "dentry" "d_name.name",
    DentryNameLen: "dentry" "d_name.len",
    DentryParent: "dentry" "d_parent",
    DentrySeq: "dentry" "d_seq",
    DentrySuperblock: "dentry" "d_sb",
    FdTableFiles: "fdtable" "fd",
    FdTableSize: "fdtable" "max_fds",
    FileCred: "file" "f_cred",
    FileFlags: "file" "f_flags",
    FileInode: "file" "f_inode",
    FileMode: "file" "f_mode",
    FilePath: "file" "f_path",
    FilesTable: "files_struct" "fdt",
    FilterProgram: "seccomp_filter" "prog",
    FsRoot: "fs_struct" "root",
    IattrValid: "iattr" "ia_valid",
    InodeFlags: "inode" "i_flags",
    InodeLinks: "inode" "i_nlink",
    InodeMode: "inode" "i_mode",
    InodeNumber: "inode" "i_ino",
    MessageControl: "msghdr" "msg_control",
    MessageControlLen: "msghdr" "msg_controllen",
    MessageFlags: "msghdr" "msg_flags",
    MessageName: "msghdr" "msg_name",
    MessageNameLen: "msghdr" "msg_namelen",
    MmProgram: "mm_struct" "exe_file",
    MountChildren: "mount" "mnt_mounts",
    MountNamespace: "mount" "mnt_ns",
    MountParent: "mount" "mnt_parent",
    MountPoint: "mount" "mnt_mountpoint",
    MountSibling: "mount" "mnt_child",
    MountVfsmount: "mount" "mnt",
    NodeId: "kernfs_node" "id",
    NsproxyNet: "nsproxy" "net_ns",
    PathDentry: "path" "dentry",
    PathMount: "path" "mnt",
    ProgramSource: "bpf_prog" "orig_prog",
    RegsSyscall: "pt_regs" "orig_ax",
    SockAddress4: "sock" "__sk_common.skc_rcv_saddr",
    SockAddress6: "sock" "__sk_common.skc_v6_rcv_saddr",
    SockCgroup: "sock" "sk_cgrp_data.cgroup",
    SockDevice: "sock" "__sk_common.skc_bound_dev_if",
    SockFamily: "sock" "__sk_common.skc_family",
    SockNet: "sock" "__sk_common.skc_net.net",
    SockPort: "sock" "__sk_common.skc_num",
    SockType: "sock" "sk_type",
    SocketSock: "socket" "sk",
    SourceCode: "sock_fprog_kern" "filter",
    SourceLen: "sock_fprog_kern" "len",
    SuperblockMagic: "super_block" "s_magic",
    SuperblockRoot: "super_block" "s_root",
    TaskCgroups: "task_struct" "cgroups",
    TaskCred: "task_struct" "cred",
    TaskFiles: "task_struct" "files",
    TaskFilter: "task_struct" "seccomp.filter",
    TaskFlags: "task_struct" "atomic_flags",
    TaskFs: "task_struct" "fs",
    TaskMm: "task_struct" "mm",
    TaskNsproxy: "task_struct" "nsproxy",
    TaskRealCred: "task_struct" "real_cred",
    UnixPath: "unix_sock" "path",
    UnixPeer: "unix_sock" "peer",
    VfsmountFlags: "vfsmount" "mnt_flags",
    VfsmountRoot: "vfsmount" "mnt_root",
    VfsmountSuperblock: "vfsmount" "mnt_sb",
    VmaFile: "vm_area_struct" "vm_file",
}

impl Field {
    /// Whether the hooks can do without it.
    pub const fn is_optional(self) -> bool {
        matches!(self, Self::BackingFilePath)
    }
}

pub type Offsets = [u32; Field::ALL.len()];

/// The hooks whose dentry is their first argument on some kernels and their second on others, in the order of the
/// list of positions that the programs are given.
pub const SHIFTING_HOOKS: [&str; 3] = ["inode_setattr", "inode_setxattr", "inode_removexattr"];
