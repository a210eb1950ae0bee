//! The BPF-LSM programs. They decide a run's calls from its table, and leave every other process alone.
//!
//! A function marked `no_mangle` and `inline(never)` is a global function to the verifier, which checks it once per
//! program instead of once per call.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod cache;
mod climb;
mod containers;
mod estate;
mod hooks;
mod kernel;
mod machine;
mod maps;
mod memo;
mod object;
mod ring;
mod run;
mod subjects;
mod table;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses an endless loop, so a program that can panic does not load.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
