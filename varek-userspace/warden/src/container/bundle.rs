//! Adding VAREK to a bundle's configuration. No hook can do that, since a runtime has read the file before it calls any.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use varek_evidence::display_path;
use varek_policy::Places;
use varek_sandbox::GENERATED_FOLDER;

use super::order::HOOK_WORDS;
use super::stage::{POLICIES, Stage};
use super::{Additions, Order, config, prepare, profile};
use crate::Error;

pub struct Bundle {
    folder: PathBuf,
    config: serde_json::Map<String, Value>,
}

impl Bundle {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        Ok(Self { folder: folder.into(), config: config::read(folder)? })
    }

    pub fn annotations(&self) -> BTreeMap<String, String> {
        let all = self.config.get("annotations").and_then(Value::as_object).into_iter().flatten();
        all.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.into()))).collect()
    }

    /// Whether it has a hook whose order is still to be carried out.
    pub fn is_prepared(&self) -> bool {
        let hooks = self.config.get("hooks").and_then(|hooks| hooks["createRuntime"].as_array());
        hooks.into_iter().flatten().filter_map(staged_folder).any(Stage::is_waiting)
    }

    /// For a bundle that was prepared by one who could not change its profile.
    pub fn give_profile(mut self, places: &Places) -> Result<(), Error> {
        *self.at(&["linux", "seccomp"]) = json!(profile(places));
        self.save()
    }

    /// Prepares it for one container, in place of any earlier preparation.
    pub fn prepare(mut self, places: &Places, program: &Path, order: &Order) -> Result<(), Error> {
        let given = self.list(&["process", "env"]).iter().filter_map(Value::as_str).map(String::from);
        let Additions { seccomp, hook, mounts, env } =
            prepare(places, program, order, &Vec::from_iter(given))?;
        *self.at(&["linux", "seccomp"]) = json!(seccomp);
        let hooks = self.list(&["hooks", "createRuntime"]);
        hooks.retain(|hook| staged_folder(hook).is_none());
        hooks.push(json!(hook));
        let all = self.list(&["mounts"]);
        all.retain(|mount| mount["destination"] != POLICIES && mount["destination"] != GENERATED_FOLDER);
        all.extend(mounts.iter().map(|mount| json!(mount)));
        for (name, value) in env {
            let (all, start) = (self.list(&["process", "env"]), format!("{name}="));
            all.retain(|pair| !pair.as_str().is_some_and(|pair| pair.starts_with(&start)));
            all.push((start + &value).into());
        }
        self.save()
    }

    /// Makes what is missing on the way.
    fn at(&mut self, path: &[&str]) -> &mut Value {
        path[1..].iter().fold(self.config.entry(path[0]).or_insert(Value::Null), |value, name| {
            if !value.is_object() {
                *value = json!({});
            }
            &mut value[name]
        })
    }

    fn list(&mut self, path: &[&str]) -> &mut Vec<Value> {
        let value = self.at(path);
        if !value.is_array() {
            *value = json!([]);
        }
        value.as_array_mut().expect("it was just made an array")
    }

    fn save(self) -> Result<(), Error> {
        let file = self.folder.join(config::FILE);
        std::fs::write(&file, Value::Object(self.config).to_string())
            .map_err(Error::during(format_args!("write {}", display_path(&file))))
    }
}

fn staged_folder(hook: &Value) -> Option<&Path> {
    match &hook["args"].as_array()?[..] {
        [_, words @ .., folder] if words == HOOK_WORDS => folder.as_str().map(Path::new),
        _ => None,
    }
}
