//! The limits that need no cgroup, and those that cannot be had without one.

use varek_tests::{Finished, in_vm, on_each_backend};

fn hit(run: &Finished) -> Vec<String> {
    let events = run.stream().0.into_iter().filter(|record| record.text("event") == "limit_hit");
    events.map(|event| event.text("limit").to_owned()).collect()
}

#[test]
fn time_and_output_end_the_run_and_say_so() {
    on_each_backend(|site| {
        let late = site.run("limit time 300ms").shell("exec sleep 600").exited(137).said("`limit time`");
        assert_eq!(hit(&late), ["time"]);
        let loud = site.run("limit output 1K").output(&["yes"]).exited(137).said("`limit output`");
        assert_eq!((loud.stdout.len(), hit(&loud)), (1024, vec!["output".into()]));
        site.varek(&["audit", loud.log()]).exited(0);

        let modest = site.run("limit time 1h\nlimit output 8").shell("echo out; echo err >&2").exited(0);
        assert_eq!((&*modest.stdout, &*modest.stderr, hit(&modest)), ("out\n", "err\n", vec![]));
    });
}

#[test]
fn a_full_tmp_and_a_full_descriptor_table_are_recorded() {
    on_each_backend(|site| {
        let rules = "limit tmp 1M\nallow path /tmp/\nallow path exact /dev/zero";
        let fill = |size| site.run(rules).shell(&format!("head -c {size} /dev/zero >/tmp/file"));
        assert_eq!(hit(&fill("500K").exited(0)), [""; 0]);
        assert_eq!(hit(&fill("2M").exited(1).said("No space left").said("`limit tmp`")), ["tmp"]);

        let hold = |last| {
            let copies: String = (3..=last).map(|number| format!(" {number}<&0")).collect();
            site.run("limit files 8\nlimit time 3s").output(&[
                "/bin/bash",
                "-c",
                &format!("exec{copies}; kill -STOP $$"),
            ])
        };
        assert_eq!(hit(&hold(6)), ["time"]);
        assert!(hit(&hold(7).said("`limit files`")).contains(&"files".into()));
    });
}

#[test]
fn a_stated_limit_is_in_force_or_the_run_is_refused() {
    on_each_backend(|site| {
        for (line, name, value) in
            [("memory 1G", "memory", 1 << 30), ("pids 50", "pids", 50), ("cpu 1", "cpu", 1000)]
        {
            let run = site.run(&format!("limit {line}")).shell(&format!("touch {name}"));
            if run.status.success() {
                assert_eq!(run.stream().event("run_start").0["isolation"]["limits"][name], value);
            } else {
                assert!(!in_vm() && !site.has(name), "{run:?}");
                run.exited(125).said(&format!("`limit {name}` cannot be enforced"));
            }
        }
    });
}

#[test]
fn a_stopped_warden_still_ends_its_run_on_time() {
    on_each_backend(|site| {
        let agent = site.agent(if varek_tests::in_vm() { "limit time 5s" } else { "limit time 2s" });
        agent.signal(nix::sys::signal::Signal::SIGSTOP);
        assert_eq!(agent.close().stream().event("limit_hit").text("limit"), "time");
    });
}
