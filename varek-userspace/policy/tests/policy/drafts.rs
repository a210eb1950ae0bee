use varek_checker::Checker;
use varek_common::{Action, flags};
use varek_policy::{Access, Draft, Probe};

use crate::{Host, allows};

fn draft(host: &Host, calls: impl IntoIterator<Item = (Action, String, u32)>) -> String {
    let mut draft = Draft::new(&host.request(), None).unwrap();
    for (action, object, flags) in calls {
        draft.add(action, &Probe::of_call(action, host.expand(&object).as_bytes(), flags).unwrap(), false);
    }
    draft.text()
}

#[test]
fn a_busy_job_gets_a_short_draft_that_stays_out_of_the_home() {
    let host = Host::new();
    let reads = (0..3000).map(|n| (Action::Open, format!("@/home/work/lib/{}/{n}.js", n % 100), 0));
    let others = [
        (Action::Open, "@/home/a", 0),
        (Action::Open, "@/home/b", 0),
        (Action::Open, "@/home/work/out/tmp-x7", flags::MAKE),
        (Action::RenameFrom, "@/home/work/out/tmp-x7", flags::RENAME_FROM),
        (Action::Open, "@/home/work/spool/", flags::RDWR | flags::TMPFILE),
        (Action::Mkdir, "/tmp/x7", flags::MAKE),
        (Action::Exec, "/tmp/x7/tool", 0),
        (Action::Connect, "10.0.0.1:80", 0),
    ];
    let text =
        draft(&host, reads.chain(others.map(|(action, object, flags)| (action, object.into(), flags))));
    assert!(text.lines().count() < 15, "{text}");
    host.expect(
        &host.with_policy(&text),
        "yes read @/home/work/lib/7/7.js \n no write @/home/work/lib/7/7.js \n no read @/home/work/lib/.env
         yes read @/home/a \n no read @/home/c \n yes write @/home/work/out/tmp-q2 \n no write @/home/work/file
         yes write @/home/work/spool/ \n yes exec /tmp/q2/tool \n yes connect 10.0.0.1:80 \n no connect 10.0.0.1:81",
    );
}

#[test]
fn no_name_widens_a_draft() {
    let host = Host::new();
    let names =
        ["*", "**/x", "[a-z]", "${HOME}", "a\nallow path /", "a\" readonly #", "a\\", "'", "x readonly"];
    let paths = names.map(|name| format!("@/home/work/{name}"));
    let text = draft(&host, paths.clone().map(|path| (Action::Open, path, 0)));
    assert_eq!(text.lines().filter(|line| line.starts_with("allow")).count(), names.len(), "{text}");
    let policy = host.expect(
        &host.with_policy(&text),
        "no read @/home/work/a \n no read @/home/work/x \n no read /etc/hosts",
    );
    let policy = Checker::new(policy.enforced);
    assert!(paths.iter().all(|path| allows(&policy, Access::Read, host.expand(path).as_bytes())), "{text}");
}
