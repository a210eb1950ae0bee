//! The `lookups` and `record` settings.

use varek_tests::on_each_backend;

#[test]
fn lookups_are_decided_as_their_setting_says() {
    const DECIDED: [&str; 6] = [
        "stat @/file",
        "lstat @/link",
        "readlink @/link",
        "watch @/file",
        "getxattr @/file",
        "listxattr @/file",
    ];
    const PROBES: [&str; 2] = ["access @/file r", "statfs @/file"];
    on_each_backend(|site| {
        site.make("open/file=x open/link->file closed/file=x closed/link->file");
        site.unconfined().expect("setxattr open/file x\nsetxattr closed/file x");
        for (setting, decided, probes) in [
            ("", "EACCES", "success"),
            ("lookups strict", "EACCES", "EACCES"),
            ("lookups pass", "success", "success"),
        ] {
            eprintln!("with {setting:?}");
            let mut script = "stat $SITE\nread closed/file -> EACCES\n".to_owned();
            for (calls, answer) in [(&DECIDED[..], decided), (&PROBES, probes)] {
                for call in calls {
                    script += &format!(
                        "{}\n{} -> {answer}\n",
                        call.replace('@', "open"),
                        call.replace('@', "closed")
                    );
                }
            }
            site.agent(&format!("{setting}\ndeny path $WORK/closed/")).expect(&script);
        }
    });
}

#[test]
fn a_lookup_rule_opens_metadata_alone_and_a_missing_file_is_no_refusal() {
    on_each_backend(|site| {
        site.make("listed=secret closed/present=secret");
        let mut agent = site.agent(
            "allow path exact $WORK/listed lookup
             deny path exact $WORK/listed
             deny path $WORK/closed/",
        );
        agent.expect(
            "stat listed
             read listed                 -> EACCES
             read closed/present         -> EACCES
             read closed/missing         -> ENOENT
             stat closed/missing         -> ENOENT
             unlink closed/missing       -> ENOENT
             read ../outside/missing     -> ENOENT
             read ../missing/missing     -> ENOENT
             run ../outside/missing      -> ENOENT",
        );
        let stream = agent.finish().stream();
        assert!(!stream.find("file.open", "/closed/present").allowed());
        assert!(stream.about("missing").is_empty(), "{:?}", stream.about("missing"));
    });
}

/// With only refusals recorded, reads may be left to a backstop, but one deny inside a subtree rules that out.
#[test]
fn record_refusals_keeps_every_refusal_and_no_allowed_call() {
    on_each_backend(|site| {
        site.make("tree/open=text tree/deep/secret=secret");
        for (setting, recorded) in [("record all", 7), ("record refusals", 0)] {
            let mut agent = site.agent(&format!("{setting}\ndeny path exact $WORK/tree/deep/secret"));
            agent.expect(&"read tree/open -> ok text\nread tree/deep/secret -> EACCES\n".repeat(7));
            let stream = agent.finish().stream();
            assert_eq!(stream.calls("file.open", "/tree/open"), recorded, "{setting}");
            assert_eq!(stream.calls("file.open", "/deep/secret"), 7, "{setting}");
        }
    });
}
