//! `varek run --resume`.

use nix::sys::signal::Signal;
use varek_tests::{Finished, SYSTEM_RULES, WORKSPACE_RULES};

use super::{any_desk, as_each_user, run_id};

#[test]
fn a_run_carries_on_after_a_failure_and_after_its_warden_was_killed() {
    as_each_user(|desk| {
        desk.shell("echo 0 >log; echo 0 >later; echo secret >.env");
        let script =
            "echo 1 >>log; printf '#!/bin/sh\\necho 2 >>log; echo 2 >>later' >next; chmod +x next; exit 3";
        let first = run_id(&desk.disposable().shell(script).exited(3));
        // The next run sees this, so it is no conflict.
        desk.shell("echo 1 >>later");
        let second = desk.direct().options(&["--resume", &first[..8]]).output(&["./next"]).exited(0);
        assert_eq!(second.stream().event("disposable").text("resumes"), first);
        desk.resumed().output(&["./missing"]).exited(127);

        let mut agent = desk.resumed().agent();
        agent.expect("read .env -> EACCES\nwrite last 3");
        agent.signal(Signal::SIGKILL);
        assert_eq!(agent.next_answer(), None);
        agent.close();
        desk.resumed().shell("cat last >>log").exited(0);
        desk.varek(&["apply", &first]).exited(0);
        assert_eq!(desk.shell("cat later log"), "0\n1\n2\n0\n1\n2\n3");
        desk.resumed().shell("true").exited(125).said("already been applied");
    });
}

#[test]
fn a_changed_policy_or_place_is_refused() {
    let Some(desk) = any_desk() else { return };
    let policy = format!("include $SITE/policies/included\n{WORKSPACE_RULES}{SYSTEM_RULES}");
    desk.site.write("$SITE/policies/included", "deny path suffix /secret\n");
    desk.site.write("$SITE/policies/ceiling", "allow path /\nallow exec prefix /\n");
    let first = run_id(&desk.disposable().policy(&policy).shell("touch made").exited(0));
    let resumed = || desk.resumed().policy(&policy);
    let refused = |run: varek_tests::Launch, why| {
        run.shell("touch forbidden").exited(125).said("its policy has changed").said(why);
    };
    refused(resumed().options(&["--rule", "allow path /srv/"]), "`allow path /srv/`");
    refused(resumed().options(&["--rule", "limit files 99"]), "the setting of limits");
    refused(resumed().options(&["--ceiling", "$SITE/policies/ceiling"]), "`allow path /`");
    refused(resumed().options(&["--dry-run"]), "");
    refused(desk.resumed().policy(&format!("{policy}# edited\n")), "the text of its file");
    refused(desk.resumed(), "");
    desk.site.write("$SITE/policies/included", "");
    refused(resumed(), "gone: `deny path suffix /secret`");
    desk.site.write("$SITE/policies/included", "deny path suffix /secret\n");

    let mut elsewhere = desk.direct().policy(&policy).options(&["--resume", &first]).command(&["true"]);
    elsewhere.current_dir(desk.site.path("../outside"));
    Finished::of(&desk.site, elsewhere, None).exited(125).said("start from there");
    resumed().shell("test -e made -a ! -e forbidden").exited(0);
}

#[test]
fn another_worktree_of_the_repository_is_no_change_of_policy() {
    let Some(desk) = any_desk() else { return };
    desk.shell(&format!("{}git init -q; git commit -q --allow-empty -m first", super::GIT));
    desk.disposable().shell("touch made").exited(0);
    desk.shell("git worktree add -q ../outside/other");
    desk.resumed().shell("test -e made").exited(0);
}
