//! `mcp server NAME exec PATH [sha256=HEX]`.

use std::path::Path;

use super::declare::{self, Declared};
use super::lexer::Words;
use super::pattern::Matcher;
use crate::error::Fault;
use crate::{Kind, McpServer, Origin, Rule, SubAgent, Verb};

/// Programs that run whatever their arguments name, without any version at the end.
const LAUNCHERS: &str = "ash bash bun bunx busybox csh dash deno doas docker dotnet env fish java ksh lua luajit \
    nerdctl nice node nodejs nohup npm npx perl php pipx pnpm pnpx podman pwsh pypy python ruby setsid sh stdbuf \
    su sudo tclsh tcsh timeout ts-node tsx uv uvx xargs yarn zsh";

pub(super) fn parse(words: &mut Words, origin: Origin, declared: &mut Declared) -> Result<Rule, Fault> {
    words.choose("word", &[("server", ())])?;
    let named = words.need("the server's name")?;
    let name = declare::name(&named)?;
    words.choose("word", &[("exec", ())])?;
    let program = words.need("the server's file")?;
    let mut server = McpServer { path: declare::clean_path(&program)?, sha256: None };
    if is_launcher(&server.path) {
        return Err(program.fault(LAUNCHER).fix(LAUNCHER_FIX));
    }
    if let Some(word) = words.next() {
        let digits = word.after("sha256=").and_then(|digits| hex::decode(digits.bytes).ok());
        let digest = digits.filter(|digest| digest.len() == 32);
        server.sha256 =
            Some(hex::encode(digest.ok_or_else(|| word.fault("write `sha256=` and 64 hex digits"))?));
    }
    let mut rule = Rule::new(Verb::Allow, Kind::Exec, vec![Matcher::Exact.pattern(&program)?], origin);
    rule.options.subagent = Some(name.clone());
    declared.subagent(SubAgent { name, confined: true, server: Some(server) }, &named, &rule.origin)?;
    Ok(rule)
}

pub(crate) const LAUNCHER: &str = "a shell, interpreter or launcher would run any code as this server";
pub(crate) const LAUNCHER_FIX: &str = "name the server's own program, or a script with a `#!` line";

pub(crate) fn is_launcher(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let stem = name.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '.');
    name.starts_with("ld-linux") || LAUNCHERS.split_whitespace().any(|launcher| launcher == stem)
}
