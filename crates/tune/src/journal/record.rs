//! The lines of a journal.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tiletune_space::Point;

use super::Fingerprint;
use crate::{BuildFacts, Effort, Outcome};

/// The format that this release writes, and the newest that it reads.
const VERSION: u64 = 1;
/// How every line begins.
const OPENING: &[u8] = br#"{"journal":"#;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Record {
    Context(Context),
    Trials(Answer),
    Note { fingerprint: Fingerprint, note: serde_json::Value },
}

/// What the trials that name its id have in common.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Context {
    pub id: String,
    pub fingerprint: Fingerprint,
    pub axes: Vec<String>,
}

impl Context {
    pub fn new<'a>(fingerprint: &Fingerprint, axes: impl Iterator<Item = &'a str>) -> Self {
        let axes: Vec<String> = axes.map(str::to_owned).collect();
        let digest = Sha256::digest(serde_json::json!([fingerprint, axes]).to_string());
        Self { id: format!("{digest:.24x}"), fingerprint: fingerprint.clone(), axes }
    }
}

/// One request and its outcomes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Answer {
    pub context: String,
    pub batch_size: u32,
    pub effort: Effort,
    pub points: Vec<Point>,
    /// How often the same search had made the same request before.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub repeat: u32,
    pub outcomes: Vec<Outcome>,
    /// About the first point, when they are news.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub build: Option<BuildFacts>,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

/// Each line carries the version, so that releases can share a file and writers need not agree on who starts it.
#[derive(Serialize, Deserialize)]
struct Line<R> {
    journal: u64,
    #[serde(flatten)]
    record: R,
}

impl Record {
    /// The record as a line, with its line feed.
    pub fn to_line(&self) -> String {
        let line = serde_json::to_string(&Line { journal: VERSION, record: self });
        line.expect("a record has only string keys") + "\n"
    }

    /// Parses a line, or says what is wrong with it.
    pub fn from_line(line: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Version {
            journal: u64,
        }
        let not_a_record = |cause: serde_json::Error| {
            let cause = cause.to_string();
            format!("not a journal record: {}", cause.split(" at line ").next().unwrap_or_default())
        };
        let Version { journal } = serde_json::from_slice(line).map_err(not_a_record)?;
        if journal > VERSION {
            return Err(format!("journal format {journal} is newer than format {VERSION}, which this release reads"));
        }
        match serde_json::from_slice::<Line<Self>>(line).map_err(not_a_record)?.record {
            Self::Trials(answer) if answer.points.len() != answer.outcomes.len() => {
                Err("the numbers of points and outcomes differ".to_owned())
            }
            record => Ok(record),
        }
    }
}

/// Whether an unterminated last line is the start of a record, and no more. After a power cut it may end in zeros.
pub(super) fn is_torn(line: &[u8]) -> bool {
    let written = &line[..line.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
    let begun = match serde_json::from_slice::<serde_json::Value>(written) {
        Ok(_) => written.len() < line.len(),
        Err(cause) => cause.is_eof(),
    };
    begun && (written.starts_with(OPENING) || OPENING.starts_with(written))
}
