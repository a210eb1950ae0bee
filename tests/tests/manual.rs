//! The manual's examples and links.
//!
//! | A fence labelled | Is |
//! |---|---|
//! | `policy` | loaded by `varek policy check`. A first line `# NAME` also saves it as `~/NAME`. |
//! | `plan`, `flow` | saved likewise, for a later example to use. |
//! | `console` | run, in a new git project for each page. What it shows must be printed, numbers and ids aside. |
//! | `sh` | for what cannot run here. `varek` must know each command and option in it. |

use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;
use varek_tests::{Finished, Site, any_site, in_vm, must_succeed, skip};

const INERT: [&str; 5] = ["text", "json", "yaml", "ini", "rust"];

fn pages() -> Vec<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("");
    let files =
        [root.clone(), root.join("docs")].into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    files
        .map(|file| file.unwrap().path())
        .filter(|file| file.extension().is_some_and(|it| it == "md"))
        .collect()
}

/// Each fence's label and text.
fn examples(page: &str) -> Vec<(&str, &str)> {
    let fences = page.split("\n```").skip(1).step_by(2);
    fences.map(|fence| fence.split_once('\n').unwrap()).collect()
}

/// The workspace plays `/home/me/project`.
fn in_project(site: &Site, script: &str) -> Finished {
    let varek = r#"varek() { "$VAREK" "$@"; }; exec 2>&1; cd ~/project"#;
    let script = script.replace("/home/me", "$SITE/home");
    Finished::of(site, site.command(&["/bin/bash", "-c", &format!("{varek}\n{script}")]), None)
}

fn replay(site: &Site, transcript: &str) {
    let (varying, spaces) =
        (Regex::new(r"\\\.\\\.\\\.|\b[0-9a-f]*[0-9][0-9a-f]*\b").unwrap(), Regex::new(" +").unwrap());
    for turn in format!("\n{}", transcript.replace("\\\n", "")).split("\n$ ").skip(1) {
        let (command, shown) = turn.split_once('\n').unwrap_or((turn, ""));
        let finished = in_project(site, command);
        let printed = site.abbreviate(&finished.stdout).replace("$SITE/home", "/home/me");
        assert!(finished.status.success() || !shown.is_empty(), "`{command}` failed:\n{printed}");
        let lines = shown.lines().map(|line| {
            let literal =
                spaces.replace_all(&regex_lite::escape(line.trim()), " +").replace("notify", "(notify|bpf)");
            varying.replace_all(&literal, ".*").into_owned()
        });
        let expected = Regex::new(&Vec::from_iter(lines).join("(?s:.*)")).unwrap();
        assert!(expected.is_match(&printed), "`{command}` should print\n{shown}\nbut printed\n{printed}");
    }
}

/// `--help` ends the parsing, so it goes last among VAREK's own words.
fn parse(site: &Site, script: &str) {
    let call = Regex::new(r"(?m)^(?:sudo +)?(varek .*?)(?: -- | [#|>&;]|$)").unwrap();
    for found in call.captures_iter(&script.replace("\\\n", "")) {
        let finished = in_project(site, &format!("{} --help", &found[1]));
        assert!(finished.status.success(), "`{}` does not parse: {}", &found[1], finished.stdout);
    }
}

#[test]
fn every_example_works() {
    if in_vm() {
        return skip("the examples are run on the host");
    }
    let check = |page: &PathBuf| {
        let site = &Site::with_own_state(any_site().backend);
        site.write("$SITE/home/.gitconfig", "[user]\nname = Me\nemail = me@example.invalid\n");
        must_succeed(&mut site.command(&["git", "init", "--quiet", "$SITE/home/project"]));
        for (label, text) in examples(&fs::read_to_string(page).unwrap()) {
            let name = text
                .lines()
                .next()
                .and_then(|line| line.strip_prefix("# "))
                .filter(|name| !name.contains(' '));
            let file = format!("$SITE/home/{}", name.unwrap_or("example"));
            match label {
                "policy" | "plan" | "flow" => site.write(&file, format!("{text}\n")),
                "console" => replay(site, text),
                "sh" => parse(site, text),
                _ => assert!(INERT.contains(&label), "this fence needs a known label:\n{text}"),
            }
            if label == "policy" {
                in_project(site, &format!("varek policy check {file}")).exited(0);
            }
        }
    };
    std::thread::scope(|scope| {
        for page in pages() {
            let thread = std::thread::Builder::new().name(page.file_name().unwrap().display().to_string());
            thread.spawn_scoped(scope, move || check(&page)).unwrap();
        }
    });
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    if in_vm() {
        return skip("the links are followed on the host");
    }
    let (link, mut broken, mut followed) =
        (Regex::new(r"\]\(([^):#]*)(?:#([^)]+))?\)").unwrap(), Vec::new(), 0);
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
    };
    for page in pages() {
        for found in link.captures_iter(&fs::read_to_string(&page).unwrap()) {
            let file = if found[1].is_empty() { page.clone() } else { page.with_file_name(&found[1]) };
            let text = fs::read_to_string(&file).unwrap_or_default();
            let has = |wanted: &str| text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted);
            if !file.exists() || found.get(2).is_some_and(|wanted| !has(wanted.as_str())) {
                broken.push(format!("{}: {}", page.display(), &found[0]));
            }
            followed += 1;
        }
    }
    assert!(broken.is_empty() && followed > 20, "of {followed} links, these are broken: {broken:#?}");
}
