//! Picking a profile from the command.

use std::ffi::OsString;

use super::builtin::PROFILES;

/// Programs whose first operand names what really runs.
const LAUNCHERS: &[&str] = &["env", "npx", "bunx", "uvx", "pipx", "node", "bun", "python"];

/// The profile of the innermost program that has one.
pub(crate) fn profile_for(command: &[OsString]) -> Option<&'static str> {
    let mut found = None;
    let words = command.iter().map(|word| word.to_string_lossy());
    for word in words.filter(|word| !word.starts_with('-') && !word.contains('=') && word != "run") {
        let name = program_name(&word);
        found = selected_by(name).or(found);
        if !LAUNCHERS.contains(&name) {
            break;
        }
    }
    found
}

/// `/usr/bin/python3.12` is `python`, and `@openai/codex@latest` is `codex`.
fn program_name(word: &str) -> &str {
    let name = word.rsplit('/').next().unwrap_or(word);
    let name = name.split('@').next().unwrap_or(name);
    name.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '.')
}

fn selected_by(program: &str) -> Option<&'static str> {
    let selects = |text: &str| {
        let commands = text.lines().find_map(|line| line.strip_prefix("#@ commands "));
        commands.is_some_and(|commands| commands.split(' ').any(|command| command == program))
    };
    PROFILES.iter().find(|(_, text)| selects(text)).map(|&(name, _)| name)
}
