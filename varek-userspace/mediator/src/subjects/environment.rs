//! Variables with which a launcher could have a confined program run other code than its own.

use varek_evidence::display_safe;

const PREFIXES: [&str; 4] = ["LD_", "BASH_FUNC_", "LUA_INIT", "CORECLR_"];
const NAMES: &str = "GCONV_PATH GLIBC_TUNABLES OPENSSL_CONF OPENSSL_ENGINES OPENSSL_MODULES \
    BASH_ENV ENV SHELLOPTS ZDOTDIR \
    PYTHONPATH PYTHONHOME PYTHONSTARTUP PYTHONUSERBASE PYTHONPLATLIBDIR PYTHONPYCACHEPREFIX PYTHONEXECUTABLE \
    PYTHONBREAKPOINT PYTHONINSPECT __PYVENV_LAUNCHER__ \
    NODE_OPTIONS NODE_PATH NODE_REPL_EXTERNAL_MODULE BUN_OPTIONS \
    PERL5LIB PERLLIB PERL5OPT PERL5DB RUBYLIB RUBYOPT GEM_PATH GEM_HOME BUNDLE_GEMFILE \
    CLASSPATH JAVA_TOOL_OPTIONS JDK_JAVA_OPTIONS _JAVA_OPTIONS DOTNET_STARTUP_HOOKS \
    LUA_PATH LUA_CPATH PHPRC PHP_INI_SCAN_DIR TCLLIBPATH";

/// These name commands, or places where settings and modules are looked for. People set them, so the values with
/// which the run started may stay.
const STEADY: &str = "HOME XDG_CONFIG_HOME EDITOR VISUAL PAGER MANPAGER BROWSER LESSOPEN LESSCLOSE SSH_ASKPASS \
    TAR_OPTIONS GIT_EDITOR GIT_SEQUENCE_EDITOR GIT_PAGER GIT_ASKPASS GIT_SSH GIT_SSH_COMMAND GIT_PROXY_COMMAND \
    GIT_EXTERNAL_DIFF GIT_EXEC_PATH GIT_DIR GIT_COMMON_DIR GIT_TEMPLATE_DIR GIT_ALLOW_PROTOCOL";
const STEADY_PREFIX: &[u8] = b"GIT_CONFIG";
/// How agents switch pagers, editors and settings off.
const INERT: [&[u8]; 6] = [b"", b"true", b"false", b"cat", b":", b"/dev/null"];

/// Why a confined program may not start with this environment, if it may not. `original` is the run's own.
pub fn code_in<'a>(mut entries: impl Iterator<Item = &'a [u8]>, original: &[Vec<u8>]) -> Option<String> {
    let changed = |entry| naming_command(entry).filter(|_| !original.iter().any(|own| own == entry));
    let name = display_safe(entries.find_map(|entry| naming_code(entry).or_else(|| changed(entry)))?);
    Some(format!("{name} in its environment names code; launch it without"))
}

fn naming_command(entry: &[u8]) -> Option<&[u8]> {
    let (name, value) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
    let is_listed =
        name.starts_with(STEADY_PREFIX) || STEADY.split_whitespace().any(|it| it.as_bytes() == name);
    // Taken as a folder or a file, `true` would be one in the launcher's working folder.
    let is_command =
        [&b"EDITOR"[..], b"VISUAL", b"PAGER", b"ASKPASS"].iter().any(|ending| name.ends_with(ending));
    let is_inert = INERT.contains(&&value[1..]) && (is_command || value == b"=/dev/null" && name != b"HOME");
    (is_listed && !is_inert && name != b"GIT_CONFIG_NOSYSTEM").then_some(name)
}

/// The variable's name, if this `NAME=VALUE` names code.
fn naming_code(entry: &[u8]) -> Option<&[u8]> {
    let (name, value) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
    let prefix = PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes()));
    let listed = NAMES.split_whitespace().any(|listed| listed.as_bytes() == name);
    // A filter's category is imported if it has a dot.
    let imports = name == b"PYTHONWARNINGS"
        && value.split(|&byte| byte == b',').any(|filter| {
            filter.split(|&byte| byte == b':').nth(2).is_some_and(|category| category.contains(&b'.'))
        });
    // This is how a run's own authority reaches Java.
    let is_trust_store = entry.starts_with(b"JAVA_TOOL_OPTIONS=-Djavax.net.ssl.trustStore=")
        && entry.iter().all(u8::is_ascii_graphic);
    ((prefix || listed || imports) && value != b"=" && !is_trust_store).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_that_names_a_command_keeps_the_runs_value() {
        let original = ["HOME=/home/a", "EDITOR=vi"].map(Vec::from);
        let is_refused = |entry: &str| code_in([entry.as_bytes()].into_iter(), &original).is_some();
        for entry in
            ["HOME=/home/a", "EDITOR=vi", "GIT_PAGER=cat", "GIT_CONFIG_GLOBAL=/dev/null", "GIT_TRACE=1"]
        {
            assert!(!is_refused(entry), "{entry}");
        }
        for entry in
            ["HOME=", "EDITOR=vi -c x", "GIT_CONFIG_KEY_0=core.fsmonitor", "GIT_DIR=true", "GIT_SSH=./a"]
        {
            assert!(is_refused(entry), "{entry}");
        }
    }

    #[test]
    fn only_variables_that_load_code_count() {
        for entry in ["LD_AUDIT=x", "PYTHONPATH=.", "BASH_FUNC_ls%%=() { :; }", "PYTHONWARNINGS=error::a.B"] {
            assert_eq!(naming_code(entry.as_bytes()), entry.split('=').next().map(str::as_bytes));
        }
        for entry in
            ["PATH=/bin", "PYTHONPATH=", "OLD_ENV=1", "A=LD_PRELOAD=x", "PYTHONWARNINGS=ignore", "ENV"]
        {
            assert_eq!(naming_code(entry.as_bytes()), None);
        }
        let java = "JAVA_TOOL_OPTIONS=-Djavax.net.ssl.trustStore=/store";
        assert_eq!(naming_code(java.as_bytes()), None);
        assert!(naming_code(format!("{java} -javaagent:x.jar").as_bytes()).is_some());
    }
}
