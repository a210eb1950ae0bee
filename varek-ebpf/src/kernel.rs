//! Reading the kernel's structures at the offsets found in its BTF.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::bpf_get_current_task_btf;
use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use varek_common::kernel::Field;

use crate::machine::address_of;
use crate::maps::offset;

pub const S_IFMT: u16 = 0o170_000;
pub const S_IFDIR: u16 = 0o040_000;
pub const S_IFLNK: u16 = 0o120_000;
const PROC_SUPER_MAGIC: u64 = 0x9fa0;

/// Something in kernel memory. A read from a bad address gives zero.
pub trait Kernel: Copy {
    /// A structure embedded in this one.
    fn at(self, field: Field) -> Self;

    fn read<T: Copy>(self) -> T;

    fn address(self) -> u64;

    #[inline(always)]
    fn get<T: Copy>(self, field: Field) -> T {
        self.at(field).read()
    }

    /// The structure that a field points to.
    #[inline(always)]
    fn follow(self, field: Field) -> Self {
        self.get(field)
    }

    /// Of a dentry.
    #[inline(always)]
    fn is_in_procfs(self) -> bool {
        self.follow(Field::DentrySuperblock).get::<u64>(Field::SuperblockMagic) == PROC_SUPER_MAGIC
    }
}

/// A pointer whose type the verifier knows, so that a read is one instruction.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Typed(pub *const u8);

impl Typed {
    #[inline(always)]
    pub fn current_task() -> Self {
        // SAFETY: the helper takes nothing and cannot fail.
        Self(unsafe { bpf_get_current_task_btf() }.cast())
    }

    #[inline(always)]
    pub fn raw(self) -> Raw {
        Raw(self.address())
    }

    /// For the pointers that newer verifiers want tested before they are used: a dentry's inode, a socket's sock.
    #[inline(always)]
    pub fn present(self) -> Option<Self> {
        (!self.0.is_null()).then_some(self)
    }

    /// Of an inode: its `S_IFMT` bits, or 0 for no inode.
    #[inline(always)]
    pub fn file_type(self) -> u16 {
        self.present().map_or(0, |inode| inode.get::<u16>(Field::InodeMode) & S_IFMT)
    }

    /// Tests the address too: the verifier believes that a hook's arguments are never null, and drops the first test.
    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.0.is_null() || self.address() == 0
    }
}

impl Kernel for Typed {
    #[inline(always)]
    fn at(self, field: Field) -> Self {
        Self(self.0.wrapping_add(offset(field) as usize))
    }

    #[inline(always)]
    fn read<T: Copy>(self) -> T {
        // SAFETY: the verifier checks the access against the pointer's type, and the kernel catches its faults.
        unsafe { self.0.cast::<T>().read_volatile() }
    }

    #[inline(always)]
    fn address(self) -> u64 {
        address_of(self.0)
    }
}

/// A bare address, read through a helper. The verifier cannot follow `container_of`, which crossing a mount needs.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Raw(pub u64);

impl Raw {
    /// The structure that this is embedded in as `field`.
    #[inline(always)]
    pub fn container(self, field: Field) -> Self {
        Self(self.0.wrapping_sub(offset(field).into()))
    }

    /// # Safety
    /// `len` bytes at `target` must be the caller's to write.
    #[inline(always)]
    pub unsafe fn copy_to(self, target: *mut u8, len: u64) -> bool {
        // SAFETY: the helper survives a bad source, and the caller vouches for the target.
        unsafe { bpf_probe_read_kernel(target.cast(), len as u32, self.0 as *const _) == 0 }
    }
}

impl Kernel for Raw {
    #[inline(always)]
    fn at(self, field: Field) -> Self {
        Self(self.0.wrapping_add(offset(field).into()))
    }

    #[inline(always)]
    fn read<T: Copy>(self) -> T {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the helper fills the value, with zeros if it fails, and only numbers and arrays of them are read.
        unsafe {
            self.copy_to(value.as_mut_ptr().cast(), size_of::<T>() as u64);
            value.assume_init()
        }
    }

    #[inline(always)]
    fn address(self) -> u64 {
        self.0
    }
}

/// A dentry, and the mount through which it was reached.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Path<K> {
    pub mount: K,
    pub dentry: K,
}

impl<K: Kernel> Path<K> {
    /// Reads a `struct path`.
    #[inline(always)]
    pub fn new(path: K) -> Self {
        Self { mount: path.follow(Field::PathMount), dentry: path.follow(Field::PathDentry) }
    }

    #[inline(always)]
    pub fn of_file(file: K) -> Self {
        Self::new(file.at(Field::FilePath))
    }

    /// A name in the folder whose `struct path` is given.
    #[inline(always)]
    pub fn beneath(folder: K, dentry: K) -> Self {
        Self { mount: folder.follow(Field::PathMount), dentry }
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self { dentry: self.dentry.follow(Field::DentryParent), ..self }
    }

    #[inline(always)]
    pub fn raw(self) -> Path<Raw> {
        Path { mount: Raw(self.mount.address()), dentry: Raw(self.dentry.address()) }
    }

    #[inline(always)]
    pub fn inode(self) -> K {
        self.dentry.follow(Field::DentryInode)
    }
}

/// Whether the kernel is acting under credentials other than the caller's, as overlayfs does on its layers.
#[inline(always)]
pub fn credentials_overridden() -> bool {
    let task = Typed::current_task();
    task.get::<u64>(Field::TaskCred) != task.get::<u64>(Field::TaskRealCred)
}

/// Whether a mount belongs to no namespace, like those that overlayfs makes of its layers.
#[inline(always)]
pub fn is_private_clone(vfsmount: Raw) -> bool {
    const MNT_NS_INTERNAL: u64 = -22i64 as u64;
    vfsmount.container(Field::MountVfsmount).get::<u64>(Field::MountNamespace) == MNT_NS_INTERNAL
}

/// Whether a dentry is a character device in `/dev`. Writing to `/dev/null` has the flag words of changing or removing
/// it, so no rule can allow the one alone, and an agent that runs as root owns the node.
#[inline(always)]
pub fn is_host_device(dentry: Typed) -> bool {
    const S_IFCHR: u16 = 0o020_000;
    const TMPFS_MAGIC: u64 = 0x0102_1994;
    dentry.follow(Field::DentryInode).file_type() == S_IFCHR
        && dentry.follow(Field::DentrySuperblock).get::<u64>(Field::SuperblockMagic) == TMPFS_MAGIC
}

/// Whether a mount has been taken out of its namespace, as when the host removes its mount point. The cache would
/// still know its folders by their old names.
#[inline(always)]
pub fn is_detached(vfsmount: impl Kernel) -> bool {
    const MNT_UMOUNT: u32 = 0x800_0000;
    vfsmount.get::<u32>(Field::VfsmountFlags) & MNT_UMOUNT != 0
}

/// Whether a mount is one of the kernel's own, which hold pipes, sockets, memfds and the like.
#[inline(always)]
pub fn holds_nameless(vfsmount: Raw) -> bool {
    const MNT_INTERNAL: u32 = 0x4000;
    vfsmount.get::<u32>(Field::VfsmountFlags) & MNT_INTERNAL != 0
}
