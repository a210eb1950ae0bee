//! Development tasks: `cargo xtask --help`.

mod arm64;
mod bench;
mod cache;
mod debian;
mod dist;
mod ebpf;
mod fresh;
mod library;
mod picture;
mod run;
mod test;
mod tools;
mod vm;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

/// Kept apart from the statuses of the commands that tasks run.
const OWN_FAILURE: u8 = 125;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Development tasks")]
enum Task {
    /// Run a command under VAREK, or with none, a short demonstration
    Run(run::Args),
    /// Run every test, on this host and in both VMs
    Test(test::Args),
    /// Keep a run busy while others come and go, and fail if memory or descriptors grow
    Soak(test::Soak),
    /// Measure VAREK beside its peers
    Bench(bench::Args),
    /// Run a command as root in a VM, or with none, the whole suite
    Vm(vm::Args),
    /// Build the BPF programs into the object that the daemon embeds
    BuildEbpf(ebpf::Args),
    /// Build the static binary, the .deb and the .rpm
    Dist(dist::Args),
    /// Build a cloud image from Debian's packages, for `--image`, and print its path
    Image,
    /// Run the README's commands in a fresh clone, on a Debian 12 that has only Rust, gcc and git
    Fresh(fresh::Args),
    /// Check that `varek` compiles for arm64
    CheckArm64,
}

fn main() -> ExitCode {
    let result = if ebpf::called_as_rustc() {
        ebpf::wrap_rustc()
    } else {
        match Task::parse() {
            Task::Run(args) => run::main(&args),
            Task::Test(args) => test::main(&args),
            Task::Soak(args) => args.main(),
            Task::Bench(args) => bench::main(&args),
            Task::Vm(args) => vm::main(args),
            Task::BuildEbpf(args) => ebpf::main(&args),
            Task::Dist(args) => dist::main(&args),
            Task::Image => debian::cloud_image().inspect(|disk| println!("{}", disk.display())).map(|_| 0),
            Task::Fresh(args) => fresh::main(&args),
            Task::CheckArm64 => arm64::main(),
        }
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        OWN_FAILURE
    }))
}
