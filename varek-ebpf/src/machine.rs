//! What Rust cannot yet say on the BPF target: atomics, loops that the verifier accepts, and hints to it.

use core::arch::asm;
use core::ffi::c_void;
use core::ptr;

use aya_ebpf::helpers::bpf_loop;

/// A word in a map, which other CPUs and the daemon may change at any time.
#[derive(Clone, Copy)]
pub struct Word(*mut u64);

/// A field of a map's value, given a pointer to that value.
macro_rules! word {
    ($value:expr, $($field:tt)+) => {{
        let value = $value;
        // SAFETY: callers pass what a map lookup returned.
        unsafe { $crate::machine::Word::new(&raw mut (*value).$($field)+) }
    }};
}
pub(crate) use word;

impl Word {
    /// # Safety
    /// `word` must lie in a map value.
    #[inline(always)]
    pub unsafe fn new(word: *mut u64) -> Self {
        Self(word)
    }

    #[inline(always)]
    pub fn get(self) -> u64 {
        // SAFETY: a map value outlives the program that looked it up.
        unsafe { self.0.read_volatile() }
    }

    #[inline(always)]
    pub fn set(self, value: u64) {
        // SAFETY: as in `get`.
        unsafe { self.0.write_volatile(value) }
    }

    /// Sets it after every earlier write. x86-64 keeps stores in order, so only the compiler must be told.
    #[inline(always)]
    pub fn publish(self, value: u64) {
        // SAFETY: as in `get`; the instruction touches that word alone.
        unsafe { asm!("*(u64 *)({0} + 0) = {1}", in(reg) self.0, in(reg) value) }
    }

    /// Returns the value before. A full memory barrier.
    #[inline(always)]
    pub fn fetch_add(self, mut amount: u64) -> u64 {
        // SAFETY: as in `get`; the instruction touches that word alone.
        unsafe { asm!("{0} = atomic_fetch_add((u64 *)({1} + 0), {0})", inout(reg) amount, in(reg) self.0) };
        amount
    }

    /// Whether the word held `old`, and now holds `new`. A full memory barrier.
    #[inline(always)]
    pub fn replace(self, old: u64, new: u64) -> bool {
        let found: u64;
        // SAFETY: as in `fetch_add`.
        unsafe {
            asm!("r0 = cmpxchg_64({0} + 0, r0, {1})", in(reg) self.0, in(reg) new, inout("r0") old => found);
        }
        found == old
    }
}

/// A pointer as a plain number. The verifier allows no arithmetic on a pointer but negation, which forgets its type.
#[inline(always)]
pub fn address_of<T>(pointer: *const T) -> u64 {
    let address: u64;
    // SAFETY: touches one register.
    unsafe {
        asm!("{0} = -{0}", "{0} = -{0}", inout(reg) pointer as u64 => address, options(pure, nomem, nostack))
    };
    address
}

/// Hides a value from the optimiser, which would otherwise drop or move the bounds checks that the verifier needs.
#[inline(always)]
pub fn opaque(mut value: u64) -> u64 {
    // SAFETY: touches one register. An empty statement would get a line record, which the kernel refuses.
    unsafe { asm!("{0} = {0}", inout(reg) value, options(nomem, nostack)) };
    value
}

/// A load from a program's context that the optimiser cannot merge with one at another offset.
#[inline(always)]
pub fn load_word<const OFFSET: usize>(context: *mut c_void) -> *const u8 {
    let word;
    // SAFETY: the verifier checks the offset against the hook's arguments.
    unsafe {
        asm!("{0} = *(u64 *)({1} + {2})", lateout(reg) word, in(reg) context, const OFFSET, options(nostack))
    };
    word
}

static mut ZERO: u64 = 0;

/// A zero that the verifier takes for any number.
///
/// Linux 6.1 checks a loop's body only for its first turn, and removes the branches that turn cannot take. So every
/// field that a [`Step`] changes must start from this.
#[inline(always)]
pub fn unknown_zero() -> u64 {
    // SAFETY: nothing writes the static.
    unsafe { (&raw const ZERO).read_volatile() }
}

/// The body of a loop, and its variables.
pub trait Step: Sized {
    /// Returns whether to go on.
    fn step(&mut self, index: u64) -> bool;

    #[inline(always)]
    fn repeat(&mut self, times: u64) {
        extern "C" fn body<S: Step>(index: u32, state: &mut S) -> u64 {
            opaque(u64::from(!state.step(index.into()))) & 1
        }
        // SAFETY: the helper passes `self`, which outlives the call, back to a function of the type it expects.
        unsafe { bpf_loop(times as u32, body::<Self> as *mut c_void, ptr::from_mut(self).cast(), 0) };
    }
}
