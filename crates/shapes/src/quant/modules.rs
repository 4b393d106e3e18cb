//! The lists of names, wildcards and regular expressions with which quantisation configs pick out layers.
//!
//! An entry is a name, a name with `*`, or a regular expression after `re:`. A name covers what is inside it, except in
//! compressed-tensors.

use std::collections::{HashMap, HashSet};

use fancy_regex::{Regex, RegexBuilder};

use crate::error::shorten;
use crate::module_name::{split_layer, split_root};

/// What checkpoints put before `layers.N`.
const ROOTS: [&str; 5] = ["model.", "language_model.model.", "model.language_model.", "backbone.", ""];
/// Bounds on the time that matching takes, far above real use.
const MAX_PATTERNS: usize = 2048;
const MAX_BACKTRACKS: usize = 20_000;

/// What a plain name in a list stands for.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) enum Reach {
    /// Every module that has it as a part of its own name.
    #[default]
    Inside,
    /// The module of that name alone.
    Exact,
}

#[derive(Debug, Default)]
pub(super) struct Modules {
    reach: Reach,
    /// Plain names, from `layers.` on where they have that.
    names: HashSet<String>,
    /// Names with `*` in them, by the layer that they name, if they name one.
    wildcards: HashMap<Option<usize>, Vec<String>>,
    /// All the regular expressions, as one.
    regex: Option<Regex>,
}

impl Modules {
    /// Reads names, names with `*` in them, and regular expressions after `re:`. The error completes "the list ...".
    pub(super) fn new(entries: &[String], reach: Reach) -> Result<Self, String> {
        let (mut modules, mut patterns) = (Self { reach, ..Self::default() }, Vec::new());
        for entry in entries {
            match (entry.strip_prefix("re:"), split_root(entry.trim_end_matches('.'))) {
                (Some(pattern), _) => patterns.push(pattern),
                (None, Some((_, name))) if name.contains('*') => {
                    let layer = split_layer(name).map(|(layer, _)| layer);
                    modules.wildcards.entry(layer).or_default().push(name.to_owned());
                }
                (None, name) => modules.names.extend(name.map(|(_, name)| name.to_owned())),
            }
        }
        if modules.wildcards.values().map(Vec::len).chain([patterns.len()]).any(|count| count > MAX_PATTERNS) {
            return Err(format!("has more than the limit of {MAX_PATTERNS} patterns for one layer"));
        }
        if !patterns.is_empty() {
            let build = |patterns: &[&str]| {
                let any = format!("^(?:(?:{}))", patterns.join(")|(?:"));
                RegexBuilder::new(&any).backtrack_limit(MAX_BACKTRACKS).build().ok()
            };
            let fault = || match patterns.iter().find(|&&pattern| build(&[pattern]).is_none()) {
                Some(pattern) => format!("has {:?}, which is no regular expression", shorten(pattern)),
                None => "has regular expressions that are too large together".into(),
            };
            modules.regex = Some(build(&patterns).ok_or_else(fault)?);
        }
        Ok(modules)
    }

    /// Whether the list takes in the module that goes by one of `paths` in a decoder layer.
    pub(super) fn contains(&self, layer: usize, paths: &[String]) -> bool {
        let wildcards = [None, Some(layer)].map(|layer| self.wildcards.get(&layer));
        let is_patterned = self.regex.is_some() || wildcards != [None, None];
        let matches = |name: String| {
            self.regex.as_ref().is_some_and(|regex| regex.is_match(&name).unwrap_or(false))
                || wildcards.into_iter().flatten().flatten().any(|wildcard| covers(wildcard, &name))
        };
        paths.iter().map(|path| format!("layers.{layer}.{path}")).any(|path| {
            self.has_name(&path) || is_patterned && ROOTS.iter().any(|root| matches(format!("{root}{path}")))
        })
    }

    fn has_name(&self, path: &str) -> bool {
        if self.reach == Reach::Exact || self.names.is_empty() {
            return self.names.contains(path);
        }
        let dots = || path.match_indices('.').map(|(at, _)| at);
        let mut starts = dots().map(|at| at + 1).chain([0]);
        starts.any(|start| dots().chain([path.len()]).any(|end| start < end && self.names.contains(&path[start..end])))
    }
}

/// Whether a name with `*` in it is that of the module, or of one around it.
fn covers(wildcard: &str, name: &str) -> bool {
    let mut pieces = wildcard.split('*');
    let (first, last) = (pieces.next().unwrap_or_default(), pieces.next_back().unwrap_or_default());
    let rest = name.strip_prefix(first);
    let rest = rest.and_then(|rest| pieces.try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1)));
    rest.is_some_and(|rest| rest.ends_with(last) || rest.contains(&format!("{last}.")))
}
