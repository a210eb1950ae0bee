//! Paths that cross mounts, or no longer lead to the run's root.

use varek_tests::on_each_backend;
use varek_vm_tests::{Mount, needs_vm};

#[test]
fn a_file_on_a_detached_mount_has_no_name_and_is_refused() {
    needs_vm!();
    on_each_backend(|site| {
        let mount = Mount::new(site, "tmpfs", "mounted", "");
        site.make("mounted/file=text mounted/closed=secret mounted/cold/file=text");
        let mut agent = site.agent("deny path exact $WORK/mounted/closed\nallow path /");
        agent.expect("cd mounted\nread file -> ok text\nread closed -> EACCES");

        // Removing a mount point detaches its mounts in every namespace.
        drop(mount);
        std::fs::remove_dir(site.path("mounted")).unwrap();
        agent.expect(
            "read closed      -> EACCES
             read cold/file   -> EACCES
             read file        -> EACCES
             write new x      -> EACCES
             write $WORK/new x",
        );
    });
}

#[test]
fn one_folder_under_two_names_is_decided_by_the_name_used() {
    needs_vm!();
    on_each_backend(|site| {
        site.make("source/sub/file=text frozen/");
        let _view = Mount::bind(site, "source", "frozen");
        site.agent("deny path $WORK/frozen/ write").expect(
            &"append source/sub/file x
              append frozen/sub/file x    -> EACCES
              chmod frozen/sub/file 600   -> EACCES
              utime frozen/sub/file       -> EACCES
              read frozen/sub/file\n"
                .repeat(2),
        );
    });
}

#[test]
fn a_workspace_with_a_second_name_keeps_its_links_and_times() {
    needs_vm!();
    on_each_backend(|site| {
        site.make("file=text ../alias/");
        let _view = Mount::bind(site, "", "../alias");
        site.agent("").expect(
            "symlink file link
             readlink link            -> ok file
             utime file
             utime ../alias/file      -> EACCES",
        );
    });
}

#[test]
fn overlay_copies_up_under_the_rules_for_its_own_names() {
    needs_vm!();
    on_each_backend(|site| {
        site.make(
            "../lower/sub/file=lower ../lower/sub/other=x ../lower/frozen=lower ../lower/closed=secret",
        );
        site.make("../lower/doomed=x ../upper/ ../scratch/");
        site.install("/usr/bin/true", "../lower/tool");
        let layers = "lowerdir=$SITE/lower,upperdir=$SITE/upper,workdir=$SITE/scratch";
        let _mount = Mount::new(site, "overlay", "merged", layers);
        let rules = "deny path $WORK/merged/closed\ndeny path $WORK/merged/frozen write\nallow exec $WORK/merged/tool";
        site.agent(rules).expect(
            "read merged/sub/file        -> ok lower
             stat merged/sub/file
             list merged/sub             -> ok file other
             append merged/sub/file +up
             read merged/sub/file        -> ok lower+up
             chmod merged/sub/other 600
             utime merged/sub/other
             setxattr merged/sub/other x
             write merged/new x
             rename merged/new merged/sub/new
             unlink merged/doomed
             run merged/tool             -> ok 0

             read merged/closed          -> EACCES
             append merged/frozen x      -> EACCES
             chmod merged/frozen 600     -> EACCES
             read ../lower/sub/file      -> EACCES
             read ../upper/sub/file      -> EACCES",
        );
        assert_eq!([site.read("../upper/sub/file"), site.read("../lower/sub/file")], ["lower+up", "lower"]);
        assert!(!site.has("../upper/frozen"), "a refused write was copied up");
    });
}
