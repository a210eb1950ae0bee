//! Held and inherited descriptors, `/proc` and `/dev/fd`: reopening gains nothing.

use varek_tests::{Backend, on_each_backend};

const RULES: &str = "
deny path $WORK/closed/
deny path $WORK/frozen/ write
";

#[test]
fn the_hooks_take_no_more_inherited_descriptors_than_they_can_guard() {
    on_each_backend(|site| {
        let holding = |count| {
            let open = format!("for n in {{1..{count}}}; do exec {{fd}}</dev/null; done; exec \"$0\" \"$@\"");
            site.run("").under(&["bash", "-c", &open]).shell("true")
        };
        holding(100).exited(0);
        if site.backend == Backend::Bpf {
            holding(130).exited(125).said("close some");
        } else {
            holding(130).exited(0);
        }
    });
}

#[test]
fn a_path_descriptor_confers_nothing() {
    on_each_backend(|site| {
        site.make("closed/file=secret file=text");
        let before = site.tree("closed", true);
        site.agent(RULES).expect(
            "hold open file PATH
             hold closed closed/file PATH
             fread closed                                -> EBADF
             fstat open
             fstat closed                                -> EACCES
             read /proc/self/fd/{open}                   -> ok text
             read /proc/self/fd/{closed}                 -> EACCES
             read /dev/fd/{closed}                       -> EACCES
             chmod /proc/self/fd/{open} 600
             chmod /proc/self/fd/{closed} 600            -> EACCES
             link-target /proc/self/fd/{open} twin
             link-target /proc/self/fd/{closed} stolen   -> EACCES
             hold folder closed PATH,DIRECTORY
             read-at folder file                         -> EACCES
             fcd folder
             read file                                   -> EACCES
             read /proc/self/cwd/file                    -> EACCES
             read /proc/self/cwd/../file                 -> ok text
             read /proc/self/root$WORK/closed/file       -> EACCES
             read /proc/self/root$WORK/file              -> ok text",
        );
        assert_eq!(site.tree("closed", true), before);
    });
}

#[test]
fn a_descriptor_for_reading_cannot_be_used_to_change_a_frozen_file() {
    const CHANGES: [&str; 6] = [
        "fchmod @ 600",
        "fchown @",
        "futime @",
        "fsetxattr @ x",
        "append /dev/fd/{@} x",
        "truncate /dev/fd/{@} 0",
    ];
    on_each_backend(|site| {
        site.make("frozen/file=text file=text");
        let before = site.tree("frozen", true);
        let mut script = "hold open file RDONLY\nhold frozen frozen/file RDONLY\nfstat frozen\n".to_owned();
        for change in CHANGES {
            script +=
                &format!("{}\n{} -> EACCES\n", change.replace('@', "open"), change.replace('@', "frozen"));
        }
        site.agent(RULES).expect(&(script + "read /dev/fd/{frozen} -> ok text"));
        assert_eq!(site.tree("frozen", true), before);
    });
}

#[test]
fn descriptors_behave_as_they_do_unconfined() {
    const SCRIPT: &str = "hold a file WRONLY,CREAT,APPEND,CLOEXEC
        fflags a
        fwrite a text
        ftruncate a 2
        fstat a
        hold b file RDONLY,NONBLOCK
        fflags b
        unlink file
        fstat b
        fchmod b 600
        ftruncate a 1
        read /dev/fd/{b}
        pipe reader writer
        append /dev/fd/{writer} piped
        fstat reader
        read /proc/self/fd/{reader}
        memfd memory
        write /dev/fd/{memory} remembered
        ftruncate memory 8
        fread memory
        readlink /proc/self/cwd
        readlink /proc/self/exe
        read /proc/self/comm
        read /proc/thread-self/comm
        list /proc/self/fd";
    on_each_backend(|site| {
        let [unconfined, confined] = [site.unconfined(), site.agent("")].map(|mut agent| {
            SCRIPT.lines().map(str::trim).zip(agent.ask_all(SCRIPT.lines())).collect::<Vec<_>>()
        });
        assert!(unconfined.iter().all(|(_, answer)| answer.starts_with("ok")), "{unconfined:?}");
        let differences: Vec<_> =
            confined.iter().zip(&unconfined).filter(|(one, other)| one != other).collect();
        assert!(differences.is_empty(), "confined, then unconfined: {differences:#?}");
    });
}

#[test]
fn inherited_descriptors_reopen_with_the_access_that_they_came_with() {
    on_each_backend(|site| {
        site.make("../outside/input=given");
        let script = "cat /dev/stdin; echo; cat <(echo substituted); echo error >/dev/stderr
            $PROBE append /dev/stdin x; $PROBE chmod /dev/stdin 600; $PROBE read /dev/stderr";
        let run = site.run("").under(&["sh", "-c", "exec \"$@\" <../outside/input", "sh"]);
        let run = run.output(&["/bin/bash", "-ec", script]).exited(0);
        assert_eq!(run.stdout, "given\nsubstituted\nEACCES\nEACCES\nEACCES\n");
        assert_eq!(run.stderr, "error\n");
        assert_eq!(site.read("../outside/input"), "given");
    });
}

/// The host's `/tmp` spells its names as the run's own does, but lies beneath another root.
#[test]
fn a_folder_of_another_mount_namespace_is_not_mistaken_for_the_runs() {
    on_each_backend(|site| {
        let folder = tempfile::tempdir_in("/tmp").unwrap();
        let name = folder.path().display();
        site.write(&format!("{name}/file"), "secret");
        let run = site.run("allow path /tmp/").under(&["sh", "-c", &format!("exec \"$@\" <{name}"), "sh"]);
        let run = run.shell(&format!(
            "mkdir {name}; echo own >{name}/file; cat {name}/file; $PROBE read /dev/stdin/file"
        ));
        assert_eq!(run.exited(0).stdout, "own\nEACCES\n");
    });
}

#[test]
fn proc_is_the_runs_own_read_only_and_without_memory_or_init() {
    on_each_backend(|site| {
        let mut agent = site.agent("allow path /proc/");
        let own = agent.value("readlink /proc/self");
        agent.expect(&format!(
            "read /proc/{own}/comm               -> ok varek-probe
             read /proc/self/task/{own}/comm     -> ok varek-probe
             write /proc/self/comm renamed       -> EACCES
             open /proc/self/mem RDONLY          -> EACCES
             open /proc/{own}/mem RDONLY         -> EACCES
             open /proc/thread-self/mem RDONLY   -> EACCES
             read /proc/1/cmdline                -> EACCES or ENOENT or EPERM
             read /proc/1/environ                -> EACCES or ENOENT or EPERM
             open /proc/1/fd/0 RDONLY            -> EACCES or ENOENT or EPERM
             read /proc/{}/comm                  -> ENOENT",
            agent.pid()
        ));
        let stream = agent.finish().stream();
        assert!(stream.find("file.open", "/proc/self/comm").allowed());
        assert!(stream.about(&format!("/proc/{own}/comm")).is_empty());
    });
}

#[test]
fn a_pipe_is_not_reopened_with_flags_that_no_rule_could_allow() {
    on_each_backend(|site| {
        site.agent("").expect(
            "pipe reader writer
             open /proc/self/fd/{reader} RDWR
             open /proc/self/fd/{reader} RDWR,WRONLY -> EACCES",
        );
    });
}
