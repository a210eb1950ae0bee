//! Finding programs and users.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use varek_sandbox::{Account, NoProgram, find_program};

#[test]
fn programs_are_found_as_a_shell_finds_them() {
    let folder = tempfile::tempdir().unwrap();
    let cwd = folder.path();
    fs::create_dir_all(cwd.join("folders/tool")).unwrap();
    fs::create_dir(cwd.join("plain")).unwrap();
    for (name, mode) in [("plain/tool", 0o644), ("tool", 0o755)] {
        fs::write(cwd.join(name), "").unwrap();
        fs::set_permissions(cwd.join(name), Permissions::from_mode(mode)).unwrap();
    }
    let find = |name: &str, path: &str| find_program(name.as_ref(), path.as_ref(), cwd);
    assert_eq!(find("tool", "folders:plain:"), Ok(cwd.join("tool")));
    assert_eq!(find("./tool", "plain"), Ok(cwd.join("tool")));
    assert_eq!(find("tool", "folders:plain"), Err(NoProgram::NotExecutable(cwd.join("plain/tool"))));
    assert_eq!(find("tool", "folders"), Err(NoProgram::NotFound("tool".into())));
    assert_eq!(find("folders/tool", "").unwrap_err().exit_code(), 126);
}

#[test]
fn users_are_found_by_name_or_number() {
    assert_eq!(Account::named("root").unwrap(), Account::named("0").unwrap());
    assert_eq!(Account::named("987654").unwrap().identity.gid, 987654);
    for unknown in ["no such user", "4294967295", "-1", ""] {
        assert!(Account::named(unknown).is_err(), "{unknown}");
    }
}
