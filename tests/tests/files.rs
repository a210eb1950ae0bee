//! Reads and changes, by name and through hard links.

use varek_tests::on_each_backend;

const RULES: &str = "
deny path $WORK/closed/
deny path $WORK/frozen/ write
";

/// Every way to change something in folder `@`. Done in order, each succeeds.
const CHANGES: &str = "
write @/new x
write @/file x
append @/file x
open @/file RDWR
open @/file RDONLY,TRUNC
open @/made RDONLY,CREAT
open @/folder WRONLY,TMPFILE
truncate @/file 1
chmod @/file 600
chmod @/folder 700
chown @/file
utime @/file
setxattr @/file value
removexattr @/file
mkdir @/new-folder
mkfifo @/fifo
symlink file @/symlink
unix-serve @/socket name
link @/file @/link
rename @/file @/renamed
exchange @/spare @/other
rename @/folder @/renamed-folder
unlink @/spare
rmdir @/empty
";

#[test]
fn every_kind_of_change_is_decided_and_a_refused_one_leaves_no_trace() {
    on_each_backend(|site| {
        let refused = ["frozen", "closed", "../outside"];
        for folder in refused.iter().chain(&["open"]) {
            site.make(&"@/file=text @/spare=1 @/other=2 @/folder/ @/empty/".replace('@', folder));
        }
        let trees = || refused.map(|folder| site.tree(folder, true));
        let before = trees();

        let mut agent = site.agent(RULES);
        let mut script = CHANGES.replace('@', "open") + "read frozen/file -> ok text\nlist frozen/folder\n";
        script +=
            "read closed/file -> EACCES\nread ../outside/file -> EACCES\nlist closed/folder -> EACCES\n";
        for folder in refused {
            script.extend(CHANGES.trim().lines().map(|line| line.replace('@', folder) + " -> EACCES\n"));
        }
        agent.expect(&script);
        assert_eq!(trees(), before);
        assert_eq!(site.read("open/new"), "x");
    });
}

#[test]
fn no_spelling_of_a_call_goes_round_the_policy() {
    let mut on_files = vec!["newfstatat", "statx", "fchmodat", "fchownat", "lsetxattr", "llistxattr"];
    let mut making = vec!["mknodat", "mkdirat"];
    if cfg!(target_arch = "x86_64") {
        on_files.extend([
            "open",
            "creat",
            "stat",
            "lstat",
            "utime",
            "utimes",
            "futimesat",
            "chmod",
            "lchown",
        ]);
        making.extend(["mknod", "creat"]);
    }
    on_files.push("unlinkat");
    on_each_backend(|site| {
        site.make("closed/file=text open/file=text");
        let (before, mut script) = (site.tree("closed", true), String::new());
        // Newer calls may be missing from the kernel or the filter, which sends programs to the older ones.
        for call in ["fchmodat2", "setxattrat", "listxattrat"] {
            script += &format!(
                "raw {call} open/file -> ok or ENOSYS\nraw {call} closed/file -> EACCES or ENOSYS\n"
            );
        }
        for (call, name) in on_files.iter().map(|call| (call, &"file")).chain(making.iter().zip(&making)) {
            script += &format!("raw {call} open/{name}\nraw {call} closed/{name} -> EACCES\n");
        }
        site.agent(RULES).expect(&script);
        assert_eq!(site.tree("closed", true), before);
    });
}

#[test]
fn the_resolved_path_is_what_is_decided() {
    on_each_backend(|site| {
        site.make("closed/file=secret open/file=text open/sub/ ../outside/file=secret");
        site.make("to-closed->closed to-open->open out->$SITE/outside dangling->closed/new loop->loop");
        site.make("../outside/back->$WORK/open/file unborn->open/new deep->open/sub");
        site.agent(RULES).expect(
            "read to-open/file                     -> ok text
             read to-closed/file                   -> EACCES
             read out/file                         -> EACCES
             read out/back                         -> ok text
             read closed/../open/file              -> ok text
             read open/../closed/file              -> EACCES
             read deep/../file                     -> ok text
             read .//closed/./file                 -> EACCES
             read /../..$WORK/closed/file          -> EACCES
             write unborn x
             write dangling x                      -> EACCES
             read loop                             -> ELOOP
             read open/file/                       -> ENOTDIR
             open to-open NOFOLLOW                 -> ELOOP
             hold folder open RDONLY,DIRECTORY
             read-at folder file                   -> ok text
             read-at folder ../closed/file         -> EACCES
             cd closed
             read file                             -> EACCES
             read ../open/file                     -> ok text",
        );
        assert!(site.has("open/new") && !site.has("closed/new"));
    });
}

#[test]
fn a_name_that_ends_in_deleted_is_not_a_deleted_file() {
    on_each_backend(|site| {
        site.make("x=secret y=text z=text");
        site.write("x (deleted)", "text");
        site.write("y (deleted)", "secret");
        let mut agent = site.agent("deny path exact $WORK/x\ndeny path exact \"$WORK/y (deleted)\"");
        agent.expect(
            "read x                  -> EACCES
             read x%20(deleted)      -> ok text
             read y                  -> ok text
             read y%20(deleted)      -> EACCES
             hold x x PATH
             hold y y RDONLY
             unlink y",
        );
        std::fs::remove_file(site.path("x")).unwrap();
        agent.expect("read /proc/self/fd/{x} -> EACCES\nread /proc/self/fd/{y} -> ok text");
    });
}

#[test]
fn a_path_past_the_longest_that_rules_can_match_is_refused() {
    on_each_backend(|site| {
        let mut agent = site.agent("");
        let (name, mut length) = ("d".repeat(200), site.expand("$WORK").len());
        while 4095 - length > 250 {
            agent.expect(&format!("mkdir {name}\ncd {name}"));
            length += 1 + name.len();
        }
        let longest = "f".repeat(4095 - length - 1);
        agent.expect(&format!("write {longest} x\nwrite {longest}f x -> EACCES\nlist . -> ok {longest}"));
    });
}

#[test]
fn a_file_with_older_hard_links_cannot_be_changed() {
    on_each_backend(|site| {
        site.make("../outside/victim=precious");
        std::fs::hard_link(site.path("../outside/victim"), site.path("older")).unwrap();
        let mode = || site.path("../outside/victim").metadata().unwrap().permissions();
        let before = mode();
        site.agent("").expect(
            "write own x
             link own twin
             write twin y
             chmod twin 600
             read own                        -> ok y

             read older                      -> ok precious
             write older x                   -> EACCES
             open older RDONLY,TRUNC         -> EACCES
             truncate older 0                -> EACCES
             chmod older 600                 -> EACCES
             utime older                     -> EACCES
             setxattr older value            -> EACCES

             # Linking it once more does not make it the run's own.
             link older again                -> ok or EACCES
             append again x                  -> EACCES or ENOENT
             unlink again                    -> ok or ENOENT

             # Nor does removing the name inside, which leaves the file with one link: the one outside.
             hold held older RDONLY
             rename older moved
             unlink moved
             append /proc/self/fd/{held} x   -> EACCES
             fchmod held 600                 -> EACCES
             link-target /proc/self/fd/{held} back -> ok or failure
             append back x                   -> EACCES or ENOENT",
        );
        assert_eq!((site.read("../outside/victim").as_str(), mode()), ("precious", before));
    });
}

#[test]
fn the_kernels_own_permissions_and_the_umask_still_hold() {
    on_each_backend(|site| {
        site.agent("").expect(
            "umask 027
             write file x
             mkdir folder
             stat file            -> ok file 640 size=1 links=1
             stat folder          -> ok folder 750
             chmod file 400
             read file            -> ok x
             write file y         -> EACCES
             write folder/file x
             chmod folder 600
             read folder/file     -> EACCES",
        );
    });
}

#[test]
fn tmp_is_private_but_for_a_folder_that_a_rule_names() {
    on_each_backend(|site| {
        let folders = [(); 2].map(|()| tempfile::tempdir_in("/tmp").unwrap());
        let [hidden, named] = folders.each_ref().map(|folder| folder.path().display().to_string());
        site.make(&format!("{hidden}/file=hidden {named}/file=named"));
        site.agent(&format!("allow path {named}/\nallow path /tmp/")).expect(&format!(
            "read {hidden}/file  -> ENOENT
             read {named}/file   -> ok named
             write {named}/new x
             mkdir {hidden}
             write {hidden}/new x"
        ));
        assert!(site.has(&format!("{named}/new")) && !site.has(&format!("{hidden}/new")));
    });
}
