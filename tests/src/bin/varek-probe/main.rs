//! The agent that the suite confines: it makes the calls that it is told to, and says what the kernel answered.
//!
//! Each line of standard input is one operation, such as `rename a b`; with arguments, they are the only one.
//! The answer is a line: `ok`, `ok VALUE`, or an errno's name. `%XX` in a word is that byte, and `{NAME}` is the
//! number of a descriptor that `hold NAME ...` kept. The modules list their operations.

mod files;
mod load;
mod naive;
mod network;
mod process;
mod races;
mod words;

use std::io::{self, BufRead};

use nix::errno::Errno;

/// `None` when the module has no such operation.
type Outcome = io::Result<Option<String>>;

fn main() -> io::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if !arguments.is_empty() {
        println!("{}", answer(&arguments.iter().map(String::as_str).collect::<Vec<_>>()));
        return Ok(());
    }
    for line in io::stdin().lock().lines() {
        println!("{}", answer(&line?.split_whitespace().collect::<Vec<_>>()));
    }
    Ok(())
}

fn answer(words: &[&str]) -> String {
    // Unlike `join`, this fails if the operation that was begun did.
    if words == ["outcome"] {
        return answer(&["join"]).split_off("ok ".len());
    }
    let modules = [files::perform, process::perform, network::perform, load::perform, races::perform];
    match modules.iter().find_map(|perform| perform(words).transpose()) {
        Some(outcome) => spell(outcome),
        None => format!("no such operation: {words:?}"),
    }
}

fn spell(outcome: io::Result<String>) -> String {
    match outcome {
        Ok(value) => format!("ok {value}").trim_end().to_owned(),
        Err(error) => match error.raw_os_error() {
            Some(errno) => format!("{:?}", Errno::from_raw(errno)),
            None => format!("error: {error}"),
        },
    }
}

/// The value of an operation that has none to give.
fn done<T>(_: T) -> String {
    String::new()
}
