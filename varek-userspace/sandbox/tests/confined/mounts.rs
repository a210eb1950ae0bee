use std::fs;
use std::os::unix::fs::symlink;

use crate::{confined, outside, printed, scratch, users};

#[test]
fn temporary_folders_are_private_but_for_what_is_named() {
    for (user, parent) in users().into_iter().flat_map(|user| [(user, "/tmp"), (user, "/dev/shm")]) {
        let (hidden, host, elsewhere) = (scratch(parent), scratch(parent), scratch("/var/tmp"));
        let (work, at) = (scratch(parent), |name| host.path().join(name));
        fs::create_dir_all(at("kept/inner")).unwrap();
        for file in [at("kept/inner/a"), at("file"), at("unnamed")] {
            fs::write(file, "").unwrap();
        }
        symlink(elsewhere.path(), at("link")).unwrap();
        let options = ["kept", "kept/inner", "file", "missing/below", "link/below"]
            .map(|name| format!("--host-tmp={}", at(name).display()));
        let (hidden, host) = (hidden.path().display(), host.path().display());
        let script = format!(
            "set -e; [ ! -e {hidden} ]; mkdir {hidden}; touch {hidden}/private made; cd {host}; find * -printf '%p:%y '"
        );
        let mut command = confined(user, &options.each_ref().map(String::as_str), &script);
        assert_eq!(printed(command.current_dir(&work)), "file:f kept:d kept/inner:d kept/inner/a:f link:l");
        assert!(work.path().join("made").exists());
        assert_eq!(fs::read_dir(hidden.to_string()).unwrap().count(), 0);
        assert!(!at("missing").exists());
    }
}

#[test]
fn namespaces_are_the_runs_own_as_reported() {
    for user in users() {
        for (options, shared) in
            [(&["--isolation"][..], None), (&["--isolation", "--shared-network"], Some("net"))]
        {
            for (file, name) in
                [("pid", "pid"), ("mnt", "mount"), ("ipc", "ipc"), ("net", "network"), ("user", "user")]
            {
                let script = format!("readlink /proc/self/ns/{file}");
                let seen = printed(&mut confined(user, options, &script));
                let (isolation, inside) = seen.split_once('\n').unwrap();
                let is_own = inside != printed(outside(user, "sh").args(["-c", &script]));
                assert_eq!(is_own, shared != Some(file) && (file, user) != ("user", 0), "{file}");
                assert_eq!(isolation.contains(&format!("\"{name}\"")), is_own, "{isolation}");
            }
        }
    }
}

#[test]
fn loopback_is_up() {
    let script = r#"perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(Listen => 1, LocalAddr => "127.0.0.1:8080");
        IO::Socket::INET->new("127.0.0.1:8080") or die $!; print "connected"'"#;
    for user in users() {
        assert_eq!(printed(&mut confined(user, &[], script)), "connected");
    }
}

#[test]
fn limits_hold() {
    let script = "ulimit -Hn; for size in 500k 2M; do head -c $size /dev/zero >/tmp/file; echo $?; done";
    for user in users() {
        assert_eq!(
            printed(&mut confined(user, &["--tmp-size=1000000", "--open-files=50"], script)),
            "50\n0\n1"
        );
    }
}
