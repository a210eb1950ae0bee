use std::ffi::OsString;

use varek_checker::Checker;
use varek_policy::{PACKS, PROFILES, Request, Verb, Verdict, assemble};

use crate::{Host, expect, refused};

fn repository(host: &Host, git: &str) {
    host.write(&format!("{git}/HEAD"), "");
    host.write(&format!("{git}/objects/pack"), "");
}

#[test]
fn secrets_and_what_the_host_would_run_are_shut_beside_their_twins() {
    let host = Host::new();
    repository(&host, "@/home/work/.git");
    host.write("@/home/work/.git/config", "[core]\n\thooksPath = tools/hooks");
    host.write("@/home/.gitconfig", "[includeIf \"gitdir:~/\"]\n path = ~/dotfiles/git # work");
    let lines = "yes write W/a/b \n yes exec W/a/b \n no write W-old/a \n no read @/home/notes \n no connect 127.0.0.1:80
         no read W/a/.env \n no read W/.env.local \n yes lookup W/.env \n yes write W/.env.example \n no read /tmp/.env
         no read W/tls.key \n no read /usr/src/app/tls.pem \n yes read /usr/lib/certifi/cacert.pem
         yes write W/node_modules/a/test.pem \n no read W/a/.ssh/config \n no read /etc/shadow \n yes read /etc/passwd
         no write W/.git/hooks/pre-push \n no write W/a/.git/modules/m/hooks/x \n yes write W/a/.git/hooks/x.sample
         no write W/.git/config \n no write W/.git/commondir \n yes write W/.git/index
         yes write W/.git/hooks/x.sample \n yes write W/new/.git/config \n no write W/tools/hooks/x \n no write W/.mcp.json \n yes read W/.mcp.json
         yes read @/home/.gitconfig \n yes read @/home/dotfiles/git \n no read @/home/dotfiles/other";
    host.expect(&host.request(), &lines.replace('W', "@/home/work"));
}

#[test]
fn the_baseline_will_not_start_in_the_home_or_above_it() {
    let host = Host::new();
    for folder in ["@/home", "@", "/"] {
        refused(&Request { workspace: host.path(folder), ..host.request() }, "home folder");
    }
    host.expect(
        &Request { workspace: host.path("@/home"), ..host.with_policy("allow path /a") },
        "yes read /a",
    );
}

#[test]
fn a_worktree_counts_only_if_its_repository_points_back() {
    let host = Host::new();
    repository(&host, "@/home/main/.git");
    host.write("@/home/work/.git", "gitdir: ../main/.git/worktrees/w\n");
    host.write("@/home/main/.git/worktrees/w/gitdir", "@/home/work/.git\n");
    host.expect(
        &host.request(),
        "yes write @/home/main/.git/objects/a \n yes read @/home/main/a \n no write @/home/main/a
         no read @/home/main/.env \n no write @/home/main/.git/config \n no write @/home/main/.git/hooks/a
         no write @/home/work/.git \n no write @/home/main/.git/worktrees/w/commondir
         yes write @/home/main/.git/worktrees/new/commondir",
    );
    let shut = "no write @/home/main/.git/objects/a \n no read @/home/main/a \n yes write @/home/work/a";
    host.write("@/home/main/.git/worktrees/w/gitdir", "@/home/other/.git\n");
    host.expect(&host.request(), shut);

    host.write("@/home/work/.git", "gitdir: ../main/.git\n");
    host.expect(&host.request(), &format!("{shut}\n no write @/home/main/.git/modules/m/hooks/x.sample"));

    host.write("@/home/work/.git", "gitdir: forged/worktrees/w\n");
    host.write("@/home/work/forged/worktrees/w/gitdir", "@/home/work/.git\n");
    host.write("@/home/work/forged/worktrees/w/commondir", "@/home/main/.git\n");
    repository(&host, "@/home/work/forged");
    host.expect(&host.request(), shut);

    std::fs::remove_file(host.path("@/home/work/.git")).unwrap();
    host.link("@/home/work/.git", "@/home/main/.git");
    host.expect(&host.request(), shut);
}

#[test]
fn a_subfolder_reaches_its_repository_unless_that_is_the_home() {
    let host = Host::new();
    repository(&host, "@/home/.git");
    host.expect(&host.request(), "no read @/home/notes \n no write @/home/.git/index");
    repository(&host, "@/home/work/.git");
    host.write("@/home/work/sub/file", "");
    host.expect(
        &Request { workspace: host.path("@/home/work/sub"), ..host.request() },
        "yes write @/home/work/.git/index \n yes read @/home/work/file \n no write @/home/work/file
         yes read @/home/work/.env.example \n no read @/home/work/.env \n yes lookup @/home/work/.env",
    );
}

#[test]
fn a_folder_on_path_brings_its_libraries_and_no_more() {
    let host = Host::new();
    host.write("@/tool/lib/a", "");
    host.write("@/home/.local/share/a", "");
    host.expect(
        &Request { path: host.expand("@/tool/bin:@/home/.local/bin:@/home:/:.").into(), ..host.request() },
        "yes exec @/tool/bin/a \n yes read @/tool/lib/a \n no write @/tool/bin/a \n no read @/tool/notes
         no read @/home/.local/share/a \n no read @/home/notes \n no read /var/notes",
    );
}

#[test]
fn a_dry_run_enforces_only_the_credentials() {
    let host = Host::new();
    let request = Request { dry_run: true, ..host.with_policy("deny path /a") };
    let lines = "yes read /a \n yes connect 10.0.0.1:1 \n no read @/home/.aws/credentials \n no read @/home/work/.env";
    expect(
        &Checker::new(host.expect(&request, lines).shadow.unwrap()),
        "no read /a \n no connect 10.0.0.1:1",
    );
}

#[test]
fn a_profile_is_picked_from_the_command() {
    let host = Host::new();
    let words = |text: &str| text.split_whitespace().map(OsString::from).collect();
    for (asked, command, picked) in [
        ("", "/opt/bin/claude -p python", "claude"),
        ("", "env A=1 npx -y @openai/codex@latest", "codex"),
        ("", "python3.12 -m aider", "aider"),
        ("", "python3 job.py claude", "python"),
        ("", "bash -c claude", ""),
        ("none", "claude", ""),
        ("go", "claude", "go"),
        ("denied-commands", "cargo build", "denied-commands rust"),
    ] {
        let request = Request { profiles: words(asked), command: words(command), ..host.request() };
        assert_eq!(assemble(&request).unwrap().profiles.join(" "), picked, "{command}");
    }
    let lines = "yes write @/home/.claude/projects/a \n no write @/home/.claude/settings.json \n no write @/home/.claude.json";
    let policy = host.expect(&Request { command: words("claude"), ..host.request() }, lines);
    assert!(
        policy.keep_env.contains(&"ANTHROPIC_API_KEY".into())
            && policy.folders.contains(&host.path("@/home/.claude"))
    );

    host.write("@/broken", "#@ profile broken\nallow pth /a");
    refused(&Request { profiles: vec![host.path("@/broken").into()], ..host.request() }, "broken:2:");
}

#[test]
fn denied_commands_go_before_the_allows_and_after_the_users_own_lines() {
    let host = Host::new();
    let mut request = Request { profiles: vec!["denied-commands".into()], ..host.request() };
    host.expect(&request, "no exec /usr/bin/git push -f \n no exec /usr/bin/git push o +a/b \n yes exec /usr/bin/git push -u o fix");
    request.rules.push("allow exec /usr/bin/git".into());
    host.expect(&request, "yes exec /usr/bin/git push -f");
}

#[test]
fn every_built_in_text_loads_and_meets_its_expectations() {
    let host = Host::new();
    for (name, _) in PROFILES {
        assert_eq!(
            host.expect(&Request { profiles: vec![name.into()], ..host.request() }, "").profiles,
            [*name]
        );
    }
    for (name, _) in PACKS {
        let policy = host.expect(&Request { policy: Some(name.into()), ..host.request() }, "");
        assert!(!policy.expectations.is_empty());
        for expectation in &policy.expectations {
            let verdict = Checker::new(policy.enforced.clone()).verdict(&expectation.question());
            assert_eq!(verdict == Verdict::Satisfied, expectation.verb == Verb::Allow, "{expectation:?}");
        }
    }
}
