//! A verdict stream, read as any JSON consumer would.

use std::path::Path;

use serde_json::Value;

pub struct Stream(pub Vec<Record>);

#[derive(Debug)]
pub struct Record(pub Value);

impl Stream {
    /// Every line must be valid JSON in valid UTF-8.
    #[track_caller]
    pub fn read(log: &Path) -> Self {
        let text = std::fs::read_to_string(log).unwrap_or_else(|error| panic!("{}: {error}", log.display()));
        let parse =
            |line| Record(serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}")));
        Self(text.lines().map(parse).collect())
    }

    #[track_caller]
    pub fn event(&self, name: &str) -> &Record {
        let Some(event) = self.0.iter().find(|record| record.text("event") == name) else {
            panic!("no {name}")
        };
        event
    }

    pub fn decisions(&self) -> impl Iterator<Item = &Record> {
        self.0.iter().filter(|record| record.0.get("event").is_none())
    }

    pub fn refusals(&self) -> Vec<&Record> {
        self.decisions().filter(|record| !record.allowed()).collect()
    }

    /// The decisions on objects whose name ends like this.
    pub fn about(&self, ending: &str) -> Vec<&Record> {
        self.decisions().filter(|record| record.object().ends_with(ending)).collect()
    }

    /// The first decision of this action on such an object.
    #[track_caller]
    pub fn find(&self, action: &str, ending: &str) -> &Record {
        let about = self.about(ending);
        let Some(record) = about.iter().find(|record| record.text("action") == action) else {
            panic!("no {action} of {ending} among {about:?}")
        };
        record
    }

    /// How many calls of this action on such objects the stream accounts for.
    pub fn calls(&self, action: &str, ending: &str) -> usize {
        self.about(ending)
            .iter()
            .filter(|record| record.text("action") == action)
            .map(|record| record.count())
            .sum()
    }
}

impl Record {
    /// A string field, or nothing.
    pub fn text(&self, field: &str) -> &str {
        self.0[field].as_str().unwrap_or_default()
    }

    pub fn object(&self) -> &str {
        Some(self.text("resolved")).filter(|name| !name.is_empty()).unwrap_or(self.text("target"))
    }

    /// Whether the policy allowed the call; in a dry run the others went ahead too.
    pub fn allowed(&self) -> bool {
        self.text("decision_final") == "ALLOW" && self.0["enforced"] != false
    }

    pub fn count(&self) -> usize {
        self.0["count"].as_u64().unwrap_or(1) as usize
    }
}
