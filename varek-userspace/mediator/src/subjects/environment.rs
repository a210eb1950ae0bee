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

/// Why a confined program may not start with this environment, if it may not. Runtimes look for code beneath
/// `HOME` too, so that must be the run's own.
pub fn code_in<'a>(mut entries: impl Iterator<Item = &'a [u8]>, home: &[u8]) -> Option<String> {
    let moved_home =
        |entry: &[u8]| entry.strip_prefix(b"HOME=").filter(|it| *it != home).map(|_| &b"HOME"[..]);
    let name = display_safe(entries.find_map(|entry| naming_code(entry).or(moved_home(entry)))?);
    Some(format!("{name} in its environment names code; launch it without"))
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
