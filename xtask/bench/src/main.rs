//! The measuring programs behind `cargo xtask bench`. One binary directs, confines as a peer, and is confined.

mod egress;
mod figures;
mod inside;
mod measure;
mod peers;
mod site;
mod targets;
mod workload;

use std::ffi::OsString;

use anyhow::Result;
use clap::Parser;

use crate::workload::{Place, Workload};

#[derive(Parser)]
enum Role {
    /// Print the name of every benchmark
    List,
    /// Take the measurements and print them
    Measure(measure::Args),
    /// Do workloads in this process, and print what each cost
    Inside(inside::Args),
    /// Compare the proxy with a direct connection and with mitmproxy
    Egress(egress::Args),
    /// Make HTTPS requests in this process, and print what one cost
    Fetch(egress::client::Args),
    /// Run a command under Landlock and a seccomp filter
    Landlock {
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Run a command under a mediator that decides nothing
    Floor {
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
}

fn main() -> Result<()> {
    match Role::parse() {
        Role::List => {
            for place in [Place::Host, Place::Guest] {
                Workload::at(place).for_each(|workload| println!("{}", place.name(workload)));
            }
            egress::client::Traffic::all().for_each(|traffic| println!("{}", traffic.name()));
            Ok(())
        }
        Role::Measure(args) => measure::main(args),
        Role::Inside(args) => inside::main(&args),
        Role::Egress(args) => egress::main(&args),
        Role::Fetch(args) => egress::client::main(&args),
        Role::Landlock { command } => peers::landlock::exec(&command),
        Role::Floor { command } => peers::floor::run(command),
    }
}
