//! The lists of names, wildcards and regular expressions with which quantisation configs pick out layers.

use std::collections::HashSet;

use regex_lite::{Regex, RegexBuilder};

/// What checkpoints put before `layers.N`.
const ROOTS: [&str; 4] = ["model", "language_model.model", "model.language_model", "backbone"];
/// Parts of the names of modules outside the language model, whose layers are numbered too.
const OTHER_ROOTS: [&str; 7] = ["vis", "vit", "image", "audio", "encoder", "mtp", "talker"];
/// Bounds on the time that matching takes, far above real use. Patterns beyond them match nothing.
const MAX_PATTERNS: usize = 2048;
const MAX_PATTERN_BYTES: usize = 1 << 14;

#[derive(Debug, Default)]
pub(super) struct Modules {
    /// Plain names, from `layers.` on where they have that.
    names: HashSet<String>,
    patterns: Vec<Regex>,
}

impl Modules {
    /// Adds a name, a name with `*` in it, or a regular expression after `re:`.
    pub(super) fn add(&mut self, entry: &str) {
        // `layers.3.self_attn*` is common and there can be thousands, so such entries are kept as plain names.
        let name = entry.trim_end_matches('*').trim_end_matches('.');
        let pattern = match (entry.strip_prefix("re:"), name.find("layers.")) {
            (Some(pattern), _) => format!("^(?:{pattern})"),
            (None, Some(at)) if OTHER_ROOTS.iter().any(|root| name[..at].contains(root)) => return,
            _ if name.contains('*') || name.is_empty() && !entry.is_empty() => {
                format!(r"^{}(\.|$)", regex_lite::escape(entry).replace(r"\*", ".*"))
            }
            (None, at) => {
                self.names.insert(name[at.unwrap_or(0)..].to_owned());
                return;
            }
        };
        if self.patterns.len() < MAX_PATTERNS {
            self.patterns.extend(RegexBuilder::new(&pattern).size_limit(MAX_PATTERN_BYTES).build());
        }
    }

    /// Whether the list takes in the module that goes by one of `paths` in a decoder layer.
    pub(super) fn contains(&self, layer: usize, paths: &[&str]) -> bool {
        paths.iter().map(|path| format!("layers.{layer}.{path}")).any(|path| {
            // A name stands for everything inside it, and may leave out what is around it.
            let parts: Vec<_> = path.split('.').collect();
            let mut runs = (1..=parts.len()).flat_map(|length| parts.windows(length));
            let matches = |full: &String| self.patterns.iter().any(|pattern| pattern.is_match(full));
            runs.any(|run| self.names.contains(&run.join(".")))
                || ROOTS.map(|root| format!("{root}.{path}")).iter().any(matches)
        })
    }
}
