//! Changes and kept workspaces, as text and as JSON.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};
use varek_disposable::{Change, Changes, Error, Kind, Object, State, Workspace};
use varek_evidence::{display_path, to_json, utc};

/// A folder that came or went with more than this many names in it takes one line.
const FOLDED_ABOVE: usize = 100;

pub fn text(workspace: &Workspace, changes: &Changes) -> String {
    let manifest = &workspace.manifest;
    let (mut lines, mut rest) = (Vec::new(), &changes.list[..]);
    while let Some(change) = rest.first() {
        let (line, covered) = folded(rest).unwrap_or_else(|| (describe(change), 1));
        lines.push(line);
        lines
            .extend(rest[..covered].iter().filter(|change| covered > 1 && change.is_notable()).map(describe));
        rest = &rest[covered..];
    }
    let count = counted(changes.list.len(), "change");
    lines.push(format!("run {}: {count} in {}", manifest.name(), display_path(&manifest.workspace)));
    if changes.list.iter().any(|change| change.conflicts) {
        lines.push(
            "it cannot be applied, because the original has changed at the names marked CONFLICT".into(),
        );
    }
    lines.join("\n") + "\n"
}

/// One line for the first changes, and how many it covers, if they are git's objects or all of a large folder.
fn folded(changes: &[Change]) -> Option<(String, usize)> {
    let first = &changes[0];
    let objects = first.path.ancestors().find(|folder| folder.ends_with(".git/objects"));
    let (folder, fewest) = objects.map_or((&*first.path, FOLDED_ABOVE), |objects| (objects, 1));
    let is_alike = |change: &&Change| change.path.starts_with(folder) && change.kind == first.kind;
    let count = changes.iter().take_while(is_alike).count();
    let line = || format!("{:9}{}/ ({})", word(first.kind), display_path(folder), counted(count, "name"));
    (count > fewest && first.kind != Kind::Modified).then(|| (line(), count))
}

fn describe(change: &Change) -> String {
    let (before, after) = (change.before(), change.after());
    let mut remarks = Vec::new();
    match (before, after) {
        (Some(old), Some(new)) if old.kind != new.kind => {
            remarks.push(format!("{} to {}", old.kind, new.kind))
        }
        (Some(old), Some(new)) if old.mode != new.mode => {
            remarks.push(format!("mode {:o} to {:o}", old.mode, new.mode))
        }
        (None, Some(new)) if new.kind == "file" && new.mode & 0o111 != 0 => {
            remarks.push(format!("mode {:o}", new.mode))
        }
        (_, Some(object)) | (Some(object), None) if !["file", "folder"].contains(&object.kind) => {
            remarks.push(object.kind.into());
        }
        _ => {}
    }
    remarks.extend(change.target.as_deref().map(|target| format!("to {}", display_path(target))));
    remarks.extend(change.loses_set_id().then(|| "set-id, which `apply` leaves off".into()));
    let slash = if after.or(before).is_some_and(|object| object.kind == "folder") { "/" } else { "" };
    let remarks = if remarks.is_empty() { String::new() } else { format!(" ({})", remarks.join(", ")) };
    // The mark goes first, where no name can imitate it.
    let word = if change.conflicts { "CONFLICT" } else { word(change.kind) };
    format!("{word:9}{}{slash}{remarks}", display_path(named(&change.path)))
}

fn word(kind: Kind) -> &'static str {
    match kind {
        Kind::Added => "added",
        Kind::Deleted => "deleted",
        Kind::Modified => "modified",
        Kind::Touched => "touched",
    }
}

fn named(path: &Path) -> &Path {
    if path.as_os_str().is_empty() { Path::new(".") } else { path }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn json(workspace: &Workspace, changes: &Changes) -> String {
    let object =
        |Object { kind, mode, size }| json!({ "type": kind, "mode": format!("{mode:04o}"), "size": size });
    let entry = |change: &Change| {
        let mut entry = json!({
            "path": named(&change.path).to_string_lossy(),
            "change": word(change.kind),
            "before": change.before().map(object),
            "after": change.after().map(object),
            "conflict": change.conflicts,
        });
        if change.path.to_str().is_none() {
            entry["path_hex"] = hex::encode(change.path.as_os_str().as_bytes()).into();
        }
        if let Some(target) = &change.target {
            entry["after"]["target"] = target.to_string_lossy().into();
        }
        entry
    };
    let mut report = heading(workspace, false);
    report["changes"] = changes.list.iter().map(entry).collect();
    to_json(&report) + "\n"
}

fn heading(workspace: &Workspace, is_half_applied: bool) -> Value {
    let manifest = &workspace.manifest;
    let used = manifest.used.duration_since(UNIX_EPOCH).unwrap_or_default();
    let state = match () {
        () if workspace.is_busy() => "live",
        () if is_half_applied => "half_applied",
        () => "kept",
    };
    json!({
        "run": manifest.runs.last(),
        "runs": manifest.runs,
        "state": state,
        "used": utc(used.as_nanos() as u64),
        "workspace": manifest.workspace.to_string_lossy(),
        "dry_run": manifest.dry_run,
    })
}

pub fn kept(workspaces: &[Workspace], as_json: bool) -> Result<String, Error> {
    let (mut headings, mut text) = (Vec::new(), String::new());
    for workspace in workspaces.iter().filter(|workspace| workspace.manifest.state == State::Kept) {
        let (heading, manifest) = (heading(workspace, workspace.is_half_applied()?), &workspace.manifest);
        let [used, state] = ["used", "state"].map(|field| heading[field].as_str().unwrap_or_default());
        text += &format!("{}  {used}  {state:12}  {}\n", manifest.name(), display_path(&manifest.workspace));
        headings.push(heading);
    }
    Ok(if as_json { to_json(&Value::from(headings)) + "\n" } else { text })
}
