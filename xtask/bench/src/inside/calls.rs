//! Single calls, timed in short batches so that the median leaves out interrupts.

use std::ffi::{CStr, CString};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::ffi::OsStringExt;
use std::process::Command;
use std::{fs, io, thread};

use anyhow::{Result, ensure};
use nix::errno::Errno;
use nix::fcntl::{self, OFlag};
use nix::sys::stat::{self, Mode};

use super::{Args, RENAME_REQUEST, cost};
use crate::site::{FILES_PER_FOLDER, Site};
use crate::workload::Workload;

/// A batch of distinct files then holds exactly one new folder.
const BATCH: usize = FILES_PER_FOLDER;
const THREADS: usize = 8;
const OPENS_PER_THREAD: usize = 250;
const OPENS_PER_RENAME: usize = 10;

/// Each batch's cost per call, and the number of calls in all.
pub fn measure(args: &Args, site: &Site, workload: Workload) -> Result<(Vec<f64>, usize)> {
    let paths = site.files(workload);
    let files = paths.iter().map(|path| CString::new(path.clone().into_os_string().into_vec()));
    let files = files.collect::<Result<Vec<_>, _>>()?;
    let file = files[0].as_c_str();
    let usual = site.size(101, 21);

    let batches = |count: usize, size: usize, call: &dyn Fn(usize) -> Result<()>| {
        let mut costs = Vec::new();
        for batch in 0..count {
            if workload == Workload::OpenAmidRenames {
                println!("{RENAME_REQUEST}");
                io::stdin().read_line(&mut String::new())?;
            }
            costs.push(
                cost(args.place, || (batch * size..(batch + 1) * size).try_for_each(call))? / size as f64,
            );
        }
        anyhow::Ok((costs, count * size))
    };

    match workload {
        Workload::OpenDistinct | Workload::OpenCold => {
            batches(files.len() / BATCH, BATCH, &|n| Ok(open(&files[n])?))
        }
        Workload::OpenAmidRenames => batches(usual, OPENS_PER_RENAME, &|_| Ok(open(file)?)),
        Workload::OpenRefused => {
            let expected = if args.confined { Err(Errno::EACCES) } else { Ok(()) };
            batches(usual, BATCH, &|_| {
                let result = open(file);
                ensure!(result == expected, "opening the secret gave {result:?}, not {expected:?}");
                Ok(())
            })
        }
        Workload::OpenThreads => {
            let opens = THREADS * OPENS_PER_THREAD;
            let (costs, bursts) = batches(usual / 7, 1, &|_| open_from_threads(file))?;
            Ok((costs.into_iter().map(|cost| cost / opens as f64).collect(), bursts * opens))
        }
        Workload::Stat => batches(usual, BATCH, &|_| Ok(stat::stat(file).map(drop)?)),
        Workload::Rename => {
            let names = [paths[0].clone(), paths[0].with_extension("old")];
            batches(usual, 20, &|n| Ok(fs::rename(&names[n % 2], &names[(n + 1) % 2])?))
        }
        Workload::Launch => batches(usual, 1, &|_| {
            ensure!(Command::new("/usr/bin/true").status()?.success(), "`true` failed");
            Ok(())
        }),
        Workload::Connect => {
            batches(usual, 5, &|_| Ok(TcpStream::connect((Ipv4Addr::LOCALHOST, args.port)).map(drop)?))
        }
        _ => batches(usual, BATCH, &|_| Ok(open(file)?)),
    }
}

/// And closes.
fn open(file: &CStr) -> nix::Result<()> {
    fcntl::open(file, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty()).map(drop)
}

fn open_from_threads(file: &CStr) -> Result<()> {
    thread::scope(|scope| {
        let burst = || (0..OPENS_PER_THREAD).try_for_each(|_| open(file));
        let threads: Vec<_> = (0..THREADS).map(|_| scope.spawn(burst)).collect();
        Ok(threads.into_iter().try_for_each(|thread| thread.join().expect("opening does not panic"))?)
    })
}
