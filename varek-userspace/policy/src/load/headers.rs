//! A profile's `#@` lines.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use crate::error::Fault;
use crate::syntax::lexer::{self, Variables, Word, Words};
use crate::{Error, printable};

#[derive(Clone, Copy)]
enum Header {
    Profile,
    About,
    Commands,
    Programs,
    Env,
    State,
    Key,
}

const HEADERS: &[(&str, Header)] = &[
    ("profile", Header::Profile),
    ("about", Header::About),
    ("commands", Header::Commands),
    ("programs", Header::Programs),
    ("env", Header::Env),
    ("state", Header::State),
    ("key", Header::Key),
];

#[derive(Default)]
pub(crate) struct Headers {
    pub name: Option<String>,
    /// `Some`, even if empty, in a profile for one kind of agent.
    pub commands: Option<Vec<String>>,
    pub programs: Vec<OsString>,
    pub needs: Needs,
}

/// What a profile's agent needs besides rules.
#[derive(Default)]
pub(crate) struct Needs {
    pub keep_env: Vec<OsString>,
    pub set_env: Vec<(OsString, OsString)>,
    pub folders: Vec<PathBuf>,
    pub keys: Vec<Key>,
}

/// `#@ key VARIABLE HOST HEADER[:SCHEME] [VARIABLE...]`: an API key, and where its agent sends it.
pub(crate) struct Key {
    pub variable: String,
    pub host: String,
    pub header: String,
    /// With any of these set, the agent sends the key elsewhere.
    pub unless: Vec<String>,
}

impl Headers {
    pub fn read(file: &str, text: &[u8], variables: &Variables) -> Result<Self, Error> {
        let mut headers = Self::default();
        for line in lexer::lines(file, text) {
            let (number, line) = line?;
            if let Some(line) = line.trim_ascii_start().strip_prefix(b"#@") {
                let line = line.trim_ascii_start();
                headers.add(line, variables).map_err(|fault| fault.in_line(file, number, line))?;
            }
        }
        Ok(headers)
    }

    fn add(&mut self, line: &[u8], variables: &Variables) -> Result<(), Fault> {
        // What follows `about` is prose, so the keyword is read alone first.
        let keyword = line.split(u8::is_ascii_whitespace).next().unwrap_or_default();
        let header = Words::new(keyword, variables)?.choose("header", HEADERS)?;
        let words = || Words::new(line, variables).map(|words| words.skip(1));
        match header {
            Header::About => {}
            Header::Profile => self.name = words()?.next().map(|word| word.text()),
            Header::Commands => {
                self.commands.get_or_insert_default().extend(words()?.map(|word| word.text()))
            }
            Header::Programs => self.programs.extend(words()?.map(|word| OsString::from_vec(word.bytes))),
            Header::Env => words()?.try_for_each(|word| self.needs.add_variable(word))?,
            Header::Key => {
                let mut words = Words::new(line, variables)?;
                words.next();
                let mut next = |what| words.need(what).map(|word| word.text());
                let (variable, host, header) = (next("a variable")?, next("a host")?, next("a header")?);
                self.needs.keys.push(Key {
                    variable,
                    host,
                    header,
                    unless: words.map(|word| word.text()).collect(),
                });
            }
            Header::State => words()?.try_for_each(|word| self.needs.add_folder(word))?,
        }
        Ok(())
    }
}

impl Needs {
    fn add_variable(&mut self, word: Word) -> Result<(), Fault> {
        let mut parts =
            word.bytes.splitn(2, |&byte| byte == b'=').map(|part| OsString::from_vec(part.to_vec()));
        match (parts.next().filter(|name| !name.is_empty()), parts.next()) {
            (Some(name), Some(value)) => self.set_env.push((name, value)),
            (Some(name), None) => self.keep_env.push(name),
            (None, _) => return Err(word.fault("a variable needs a name").fix("write NAME or NAME=VALUE")),
        }
        Ok(())
    }

    fn add_folder(&mut self, word: Word) -> Result<(), Fault> {
        if !word.bytes.starts_with(b"/") {
            return Err(word.fault("this folder's path is not absolute").fix("start it with `~/`"));
        }
        self.folders.push(OsString::from_vec(word.bytes).into());
        Ok(())
    }

    pub fn extend(&mut self, more: Self) {
        self.keep_env.extend(more.keep_env);
        self.set_env.extend(more.set_env);
        self.folders.extend(more.folders);
        self.keys.extend(more.keys);
    }
}

/// A policy's description of itself: its `about` header, or else its first comment.
pub fn about(text: &[u8]) -> String {
    let lines = || lexer::lines("", text).map_while(Result::ok).map(|(_, line)| line);
    let found = lines().find_map(|line| line.strip_prefix(b"#@ about "));
    printable(found.or_else(|| lines().next()?.strip_prefix(b"#")).unwrap_or_default().trim_ascii())
}
