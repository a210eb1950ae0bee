//! Races: one thread makes a call again and again while another swaps what it names. Each gives a tally.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use varek_sys::probe::Flipping;

use crate::files::contents;
use crate::load::Tally;
use crate::network::{greeting, tcp_socket};
use crate::process::ending;
use crate::words::{bytes, parse, path};
use crate::{Outcome, naive, spell};

const MOST_TRIES_WITHOUT_A_SWAP: usize = 16;

/// In a race's words, `ONE|OTHER` flips between two texts that differ in one byte.
pub fn perform(words: &[&str]) -> Outcome {
    Ok(Some(match *words {
        ["race", tries, "read", name] => {
            let name = flipping(name)?;
            race(parse(tries)?, || name.flip(), || contents(&name.open()?))
        }
        ["race", tries, "read", name, "exchanging", one, other] => {
            let (one, other) = (path(one), path(other));
            let exchange = || {
                renameat2(AT_FDCWD, &one, AT_FDCWD, &other, RenameFlags::RENAME_EXCHANGE)
                    .expect("may exchange")
            };
            race(parse(tries)?, exchange, || contents(&File::open(path(name))?))
        }
        ["race", tries, "connect", addresses] => {
            let (one, other) = addresses.split_once('|').ok_or_else(too_different)?;
            let address =
                Flipping::between_addresses(parse(one)?, parse(other)?).ok_or_else(too_different)?;
            let connect = || {
                let socket = tcp_socket()?;
                address.connect(socket.as_fd())?;
                greeting(socket)
            };
            race(parse(tries)?, || address.flip(), connect)
        }
        ["race", tries, "run", ref argv @ ..] => {
            let argv = argv.iter().map(|word| flipping(word)).collect::<io::Result<Vec<_>>>()?;
            race(
                parse(tries)?,
                || argv.iter().for_each(Flipping::flip),
                || Ok(ending(Flipping::launch(&argv)?)),
            )
        }
        ["naively-refusing", forbidden, ref operation @ ..] => {
            return naive::mediate(forbidden, || perform(operation));
        }
        _ => return Ok(None),
    }))
}

fn flipping(word: &str) -> io::Result<Flipping> {
    let (one, other) = word.split_once('|').unwrap_or((word, word));
    Flipping::between(&bytes(one), &bytes(other)).ok_or_else(too_different)
}

fn too_different() -> io::Error {
    io::Error::other("the two sides must differ in one byte")
}

fn race(tries: usize, swap: impl Fn() + Sync, attempt: impl Fn() -> io::Result<String>) -> String {
    let (over, swaps, mut tally) = (AtomicBool::new(false), AtomicUsize::new(0), Tally::default());
    thread::scope(|scope| {
        let swapper = scope.spawn(|| {
            while !over.load(Ordering::Relaxed) {
                swap();
                swaps.fetch_add(1, Ordering::Relaxed);
                // A sleeper preempts the caller when it wakes, so swaps land mid-call even on one busy CPU.
                thread::sleep(std::time::Duration::from_micros(1));
            }
        });
        let mut seen = 0;
        for made in 1..=tries {
            tally.add(spell(attempt()), 1);
            // Quick calls could all be over before the swapper first gets a CPU.
            if made.is_multiple_of(MOST_TRIES_WITHOUT_A_SWAP) {
                while swaps.load(Ordering::Relaxed) == seen && !swapper.is_finished() {
                    thread::yield_now();
                }
                seen = swaps.load(Ordering::Relaxed);
            }
        }
        over.store(true, Ordering::Relaxed);
    });
    tally.to_json()
}
