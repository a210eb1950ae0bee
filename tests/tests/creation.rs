//! Opens under rules that test flags. The kernel creates a file before the hook that sees the flags.

use varek_tests::on_each_backend;

const WORDS: [&str; 9] = [
    "RDONLY",
    "WRONLY",
    "RDWR",
    "WRONLY,EXCL",
    "WRONLY,TRUNC",
    "RDONLY,TRUNC",
    "WRONLY,APPEND",
    "RDWR,APPEND,TRUNC",
    "WRONLY,CLOEXEC",
];

/// A clause, and whether it holds for a word of flags.
type Clause = (&'static str, fn(&str) -> bool);

const CLAUSES: [Clause; 7] = [
    ("readonly", |word| word == "RDONLY"),
    ("access=ro", |word| word.starts_with("RDONLY")),
    ("access=wo", |word| word.starts_with("WRONLY")),
    ("+O_EXCL", |word| word.contains("EXCL")),
    ("+O_APPEND -O_TRUNC", |word| word.contains("APPEND") && !word.contains("TRUNC")),
    ("-O_CREAT", |word| !word.contains("CREAT")),
    ("+O_CLOEXEC", |word| word.contains("CLOEXEC")),
];

#[test]
fn a_refused_open_neither_creates_nor_truncates_in_any_flag_class() {
    // Apart, because the last clause sends every open to the mediator, and would hide the hooks' part.
    for clauses in [&CLAUSES[..6], &CLAUSES[6..]] {
        on_each_backend(|site| {
            let (mut rules, mut script, mut after) = (String::new(), String::new(), Vec::new());
            for (folder, (clause, holds)) in clauses.iter().enumerate() {
                rules += &format!("allow path $WORK/{folder}/ {clause}\ndeny path $WORK/{folder}/\n");
                for word in WORDS {
                    let (new, old) = (format!("{folder}/new-{word}"), format!("{folder}/old-{word}"));
                    site.write(&old, "text");
                    let creating = format!("{word},CREAT");
                    let answer = |word: &str| if holds(word) { "ok" } else { "EACCES" };
                    script += &format!("open {new} {creating} -> {}\n", answer(&creating));
                    script += &format!("open {old} {word} -> {}\n", answer(word));
                    after.push((new, holds(&creating), old, holds(word) && word.contains("TRUNC")));
                }
            }
            site.agent(&rules).expect(&script);
            for (new, created, old, truncated) in after {
                assert_eq!(site.has(&new), created, "{new}");
                assert_eq!(site.read(&old).is_empty(), truncated, "{old}");
            }
        });
    }
}

#[test]
fn nameless_files_and_flags_that_no_rule_can_name() {
    on_each_backend(|site| {
        site.make("file=text closed/sub/");
        site.agent("deny path $WORK/closed/").expect(
            "hold nameless . RDWR,TMPFILE
             hold refused closed/sub RDWR,TMPFILE                 -> EACCES
             fwrite nameless text
             fstat nameless
             link-target /proc/self/fd/{nameless} closed/named    -> EACCES
             link-target /proc/self/fd/{nameless} named
             read named                                           -> ok text

             open file RDWR
             open file 0x3                                        -> EACCES
             open file 0x1000000                                  -> EACCES
             raw openat2 file                                     -> ENOSYS",
        );
        assert!(!site.has("closed/named"));
    });
}
