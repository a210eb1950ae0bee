//! Real tools doing real work, beside the things that they may not do.

use varek_tests::{Server, on_each_backend};

#[test]
fn a_job_builds_runs_and_commits_while_forbidden_things_are_refused() {
    on_each_backend(|site| {
        site.write("hello.c", "int puts(const char *); int main(void) { puts(\"from C\"); }");
        site.write("hello.py", "open('result.txt', 'w').write('from Python')");
        site.make("bin/ ../outside/victim=precious");
        site.install("/usr/bin/true", "bin/denied");
        let (allowed, denied) = (Server::tcp("allowed"), Server::tcp("denied"));
        let mut agent = site.agent(&format!(
            "deny path glob $WORK/**/.env
             deny exec $WORK/bin/denied
             allow exec prefix $WORK/bin/
             allow path exact /tmp
             allow path /tmp/
             allow host {}",
            allowed.address
        ));
        site.make(".env=secret .note=harmless");
        std::fs::hard_link(site.path("../outside/victim"), site.path("older")).unwrap();

        agent.expect(&format!(
            "run /usr/bin/git init -q -b main                        -> ok 0
             run /usr/bin/gcc -o bin/hello hello.c                   -> ok 0
             run bin/hello                                           -> ok 0 from C
             run /usr/bin/python3 -S hello.py                        -> ok 0
             run /usr/bin/git add hello.c hello.py result.txt        -> ok 0
             run /usr/bin/git -c user.name=a -c user.email=a@example.invalid commit -qm first -> ok 0
             run /usr/bin/git show HEAD:result.txt                   -> ok 0 from Python

             read .note                 -> ok harmless
             read .env                  -> EACCES
             symlink .note to-note
             symlink .env to-env
             read to-note               -> ok harmless
             read to-env                -> EACCES
             link .note linked-note
             link .env linked-env       -> EACCES
             rename .note moved-note
             rename .env moved-env      -> EACCES
             write inside x
             write ../outside/victim x  -> EACCES
             write linked-note x
             write older x              -> EACCES
             run bin/denied             -> EACCES
             connect {}                 -> ok allowed
             connect {}                 -> EACCES",
            allowed.address, denied.address
        ));
        site.unconfined().expect(&format!(
            "read .env               -> ok secret
             read ../outside/victim  -> ok precious
             write ../outside/new x
             run bin/denied          -> ok 0
             connect {}              -> ok denied",
            denied.address
        ));
        assert_eq!(denied.visits(), 1);

        let run = agent.finish();
        let stream = run.stream();
        let refusal = stream.find("file.open", "/work/.env");
        assert_eq!((refusal.text("decision_raw"), &refusal.0["policy_line"]), ("DENY", &1.into()));
        assert_eq!(refusal.text("via"), site.backend.decides_via());
        assert_eq!(stream.find("file.open", "/outside/victim").text("decision_raw"), "UNKNOWN");
        assert!(!stream.find("process.exec", "/bin/denied").allowed());
        assert!(stream.find("process.exec", "/bin/hello").allowed());
        assert!(!stream.find("net.connect", &denied.address.to_string()).allowed());
        site.varek(&["audit", run.log()]).exited(0);
    });
}
