//! `varek diff`, with git as the judge of its patches.

use serde_json::json;
use varek_tests::count;

use super::{EDITS, GIT, ORIGINAL, any_desk, assert_same};

#[test]
fn git_applies_the_patch_both_ways() {
    for repository in ["", "git init -q", "git init -q --object-format=sha256", "git init -q .."] {
        let Some(desk) = any_desk() else { return };
        let twin = desk.another();
        twin.shell(&format!("{ORIGINAL}\n{EDITS}"));
        desk.shell(&format!("{ORIGINAL}\n{repository}"));
        let files = || {
            let mut tree = desk.tree();
            tree.retain(|path, _| !path.starts_with(".git") && !path.as_os_str().is_empty());
            tree
        };
        let (before, mut wanted) = (files(), twin.tree());
        wanted.pop_first();
        desk.disposable().shell(EDITS).exited(0);
        desk.shell("$VAREK diff --patch >../patch; git apply --whitespace=nowarn ../patch");
        assert_same(&files(), &wanted);
        desk.shell("git apply -R --whitespace=nowarn ../patch");
        assert_same(&files(), &before);
    }
}

#[test]
fn git_applies_the_patch_of_any_edit() {
    let Some(desk) = any_desk() else { return };
    let mut random = fastrand::Rng::with_seed(10);
    let pieces: [&[u8]; 9] = [b"a\n", b"b\n", b"c\n", b"a\n", b"\n", b"-- x\n", b"\\ y\r\n", b"\xff", b"@@"];
    for file in 0..count(300, 5000) {
        let mut old: Vec<_> = (0..random.usize(..40)).map(|_| pieces[random.usize(..9)]).collect();
        old.extend((random.u8(..10) == 0).then_some(&b"\0"[..]));
        let mut new = old.clone();
        for _ in 0..random.usize(..5) {
            let start = random.usize(..=new.len());
            let end = random.usize(start..=new.len().min(start + 4));
            new.splice(
                start..end,
                (0..random.usize(..4)).map(|_| pieces[random.usize(..9)]).collect::<Vec<_>>(),
            );
        }
        desk.site.write(&format!("{file}"), old.concat());
        desk.site.write(&format!("../outside/{file}"), new.concat());
    }
    let run = desk.disposable().options(&["--rule", "allow path $SITE/outside readonly"]);
    run.shell("cp ../outside/* .").exited(0);
    desk.shell("$VAREK diff -p | git apply --whitespace=nowarn; diff -r . ../outside");
}

#[test]
fn the_report_says_what_changed_and_what_a_patch_lacks() {
    let Some(desk) = any_desk() else { return };
    desk.shell("git init -q; echo 1 >edited; echo 2 >opened; echo 3 >touched; echo 4 >removed");
    let script = "echo 11 >edited; : >>opened; touch -d 2001-01-01 touched; rm removed; ln -s edited link
                  git add edited opened; mkdir hollow many; cd many; touch $(seq 150)";
    desk.disposable().shell(&format!("{GIT}{script}")).exited(0);
    let text = desk.varek(&["diff"]).exited(0).stdout;
    let wanted = "added    .git/index\nadded    .git/objects/ (4 names)\nmodified edited\nadded    hollow/\n\
                  added    link (symlink, to edited)\nadded    many/ (151 names)\ndeleted  removed\ntouched  touched\n";
    assert!(text.starts_with(wanted), "{text}");
    let file = |size| json!({ "type": "file", "mode": "0644", "size": size });
    let edited = json!({ "path": "edited", "change": "modified", "before": file(2), "after": file(3), "conflict": false });
    assert!(desk.changes().contains(&edited));
    let patch = desk.varek(&["diff", "--patch"]).exited(0).said("a patch cannot hold");
    assert!(patch.stdout.contains("-1\n+11\n") && !patch.stdout.contains(".git/"));
    let chosen = desk.varek(&["diff", "--", "./edited", "many/7"]).exited(0).stdout;
    assert!(chosen.starts_with("modified edited\nadded    many/7\nrun "), "{chosen}");
}

#[test]
fn the_agents_names_and_contents_stay_text_on_a_terminal() {
    let Some(desk) = any_desk() else { return };
    let script = r#"printf 'in\033[2J\rside\n' >"$(printf 'na\033]0;x\007me\n\377')"; ln -s "$(printf '\033[8m')" link"#;
    desk.disposable().shell(script).exited(0);
    for (options, shown) in
        [("", "na\\u{1b}]0;x"), ("--json", "na\\u001b]0;x"), ("--patch", "+in\\u{1b}[2J\\rside")]
    {
        let screen =
            desk.shell(&format!("script -qec '$VAREK diff {options}' /dev/null")).replace("\r\n", "\n");
        assert!(screen.contains(shown) && !screen.contains(['\x1b', '\x07', '\r']), "{screen:?}");
    }
    assert!(desk.varek(&["diff", "--patch"]).stdout.contains("+in\x1b[2J\rside\n"));
    assert_eq!(desk.changes()[1]["path_hex"], "6e611b5d303b78076d650aff");
}

#[test]
fn a_patch_shows_no_file_that_the_run_could_not_read() {
    let Some(desk) = any_desk() else { return };
    desk.shell("mkdir old; echo hunter2 >old/.env; echo plain >old/plain");
    desk.disposable().shell("mv old new; echo more >>new/plain").exited(0);
    for side in ["old", "new"] {
        let part = desk.varek(&["diff", "-p", "--", side]).exited(1).said("refuses to read it").said("plain");
        assert!(!part.stdout.contains("hunter2"));
    }
    assert!(!desk.varek(&["diff", "-p"]).exited(0).said("rename to new/.env").stdout.contains("hunter2"));
    assert_eq!(desk.shell("$VAREK diff -p | git apply; ls; cat new/.env"), "new\nhunter2\n");
}

#[test]
fn odd_names_are_never_folded_away_and_do_not_spoil_the_patch() {
    let Some(desk) = any_desk() else { return };
    let script = r"mkdir many; cd many; touch $(seq 120) '.git ' .GIT. .git:x 'a\.git'; ln -s 1 .gitmodules
                   ln -s /etc/shadow out; ln -s ../../up up; ln -s ../many/1 near
                   mkdir -p .git/objects/info .git/objects/ab; touch .git/config .git/objects/info/alternates .git/objects/ab/cd";
    desk.disposable().shell(script).exited(0);
    let text = desk.varek(&["diff"]).exited(0).stdout;
    for name in ["many/out ", "many/up ", "many/.git/config", "info/alternates", "many/ (136 names)"] {
        assert!(text.contains(name), "{name} in {text}");
    }
    assert!(!text.contains("near") && !text.contains("ab/cd"), "{text}");
    assert_eq!(desk.shell("$VAREK diff -p | git apply; ls -A many | wc -l"), "123\n");
}
