//! A new name never brings new rights.

use varek_tests::on_each_backend;

#[test]
fn a_folder_cannot_leave_or_enter_the_protection_of_any_layer() {
    on_each_backend(|site| {
        site.make(
            "by-policy/secret=x by-ceiling/secret=x by-exec/tool=x by-keystone/ plain/sub/file=x spare/",
        );
        let ceiling = "deny path exact $WORK/by-ceiling/secret\nallow path /\nallow exec prefix /\n";
        site.write("$SITE/policies/ceiling", site.expand(ceiling));
        let mut run = site
            .run("deny path exact $WORK/by-policy/secret\nallow exec $WORK/by-exec/tool")
            .options(&["--ceiling", "$SITE/policies/ceiling"]);
        run.log = site.path("by-keystone/stream.log");

        let mut script = "rename plain moved\nexchange moved spare\nrename spare/sub moved/sub\n".to_owned();
        for folder in ["by-policy", "by-ceiling", "by-exec"] {
            script += &format!(
                "rename {folder} elsewhere -> EXDEV
                 exchange {folder} moved   -> EXDEV
                 exchange moved {folder}   -> EXDEV\n"
            );
        }
        script += "read by-policy/secret -> EACCES
                   read by-ceiling/secret -> EACCES
                   rename by-keystone elsewhere -> EXDEV or EACCES
                   exchange moved by-keystone -> EXDEV or EACCES
                   read moved/sub/file -> ok x";
        run.agent().expect(&script);
        assert!(!site.has("elsewhere"));
    });
}

#[test]
fn a_file_gains_no_right_by_a_rename_or_a_link() {
    on_each_backend(|site| {
        site.make("plain=plain other=other bin/tool=tool bin/spare=spare frozen/file=frozen");
        site.agent("allow exec prefix $WORK/bin/\ndeny path $WORK/frozen/ write").expect(
            "rename plain bin/plain       -> EXDEV
             link plain bin/plain         -> EXDEV
             exchange plain bin/tool      -> EXDEV
             exchange bin/tool plain      -> EXDEV
             link frozen/file thawed      -> EACCES
             rename other frozen/file     -> EACCES
             exchange other frozen/file   -> EACCES

             exchange plain other
             rename bin/spare bin/renamed
             rename bin/renamed demoted
             read plain                   -> ok other
             read bin/tool                -> ok tool
             read frozen/file             -> ok frozen

             # What EXDEV is for: tools fall back to copying.
             run /usr/bin/mv plain bin/plain -> ok 0
             read bin/plain               -> ok other",
        );
    });
}

#[test]
fn a_symlink_cannot_be_planted_where_rules_beneath_are_stricter() {
    on_each_backend(|site| {
        site.make("staged/hooks/pre-commit=x sub/ pointer/.git=x pointer/.other=x");
        site.agent("deny path glob $WORK/**/.git/hooks/** write").expect(
            "symlink ../staged sub/.other
             symlink ../staged sub/.git         -> EACCES
             link sub/.other sub/.linked
             link sub/.other sub/.git           -> EACCES
             rename sub/.linked sub/.moved
             rename sub/.moved sub/.git         -> EACCES
             exchange sub/.moved pointer/.git   -> EACCES
             exchange pointer/.git sub/.moved   -> EACCES
             exchange sub/.moved pointer/.other
             rename staged sub/.git             -> EXDEV
             lstat sub/.git                     -> ENOENT

             mkdir sub/.git
             symlink ../../staged/hooks sub/.git/hooks   -> EACCES
             symlink ../../staged/hooks sub/.git/other
             read pointer/.git                  -> ok x",
        );
    });
}
