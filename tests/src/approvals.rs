//! The operator's side of `ask` rules.

use serde_json::Value;

use crate::{Finished, Launch, Site, wait_until};

impl Launch<'_> {
    /// The id of a run that has started.
    pub fn id(&self) -> String {
        let log = std::io::BufReader::new(std::fs::File::open(&self.log).unwrap());
        let start: Value =
            serde_json::from_str(&std::io::BufRead::lines(log).next().unwrap().unwrap()).unwrap();
        start["run"].as_str().unwrap().into()
    }
}

impl Site {
    /// The run's calls that wait, as `varek pending --json` lists them.
    pub fn pending(&self, run: &Launch) -> Vec<Value> {
        let all: Vec<Value> =
            serde_json::from_str(&self.varek(&["pending", "--json"]).exited(0).stdout).unwrap();
        let id = run.id();
        all.into_iter().filter(|pending| pending["run"] == *id).collect()
    }

    /// The first call that waits, once there is one.
    #[track_caller]
    pub fn wait_for_ask(&self, run: &Launch) -> Value {
        let mut found = None;
        wait_until("a call waits", || {
            found = self.pending(run).into_iter().next();
            found.is_some()
        });
        found.unwrap()
    }

    /// Waits for a call, and answers it with `approve` or `deny` and any options.
    #[track_caller]
    pub fn answer(&self, run: &Launch, words: &[&str]) -> Finished {
        let pending = self.wait_for_ask(run);
        self.varek(&[words, &[pending["id"].as_str().unwrap()]].concat()).exited(0)
    }
}
