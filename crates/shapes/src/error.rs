//! The crate's error type.

/// What went wrong and what to do about it, in one line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file cannot be read, or is not JSON.
    #[error(transparent)]
    File(#[from] tiletune_tunecfg::Error),
    /// There is no model by that name or at that path.
    #[error("no model {model:?}: {reason}")]
    #[non_exhaustive]
    NotFound {
        /// The name or path given.
        model: String,
        /// Where it was sought, and the nearest name if there is one.
        reason: String,
    },
    /// The hub cannot be reached, or will not give the model's config.
    #[error("cannot get {model} from the hub: {reason}")]
    #[non_exhaustive]
    Hub {
        /// The hub id.
        model: String,
        /// The cause and the remedy.
        reason: String,
    },
    /// The answer depends on a field that the config does not give.
    #[error("{model}: {field} is not given; supply it with {flag}")]
    #[non_exhaustive]
    Missing {
        /// The model's name.
        model: String,
        /// The field's commonest spelling.
        field: &'static str,
        /// The command-line flag that supplies it.
        flag: String,
    },
    /// A field has a value that cannot be used.
    #[error("{model}: {field} {reason}")]
    #[non_exhaustive]
    Invalid {
        /// The model's name.
        model: String,
        /// The field, as the config spells it.
        field: String,
        /// The fault and the remedy.
        reason: String,
    },
    /// The model cannot be split across ranks in that way, or the engine refuses to.
    #[error("{0}")]
    Layout(String),
    /// An override or a dtype is misspelt or malformed.
    #[error("{0}")]
    Usage(String),
}

/// The choice that `given` is most likely a slip for, ignoring letter case, if any is more like it than not.
pub(crate) fn nearest<'a>(given: &str, choices: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let given = shorten(given).to_lowercase();
    let likeness = |choice: &str| strsim::normalized_damerau_levenshtein(&given, &shorten(choice).to_lowercase());
    let scored = choices.into_iter().map(|choice| (likeness(choice), choice)).filter(|(likeness, _)| *likeness > 0.5);
    scored.min_by(|a, b| b.0.total_cmp(&a.0)).map(|(_, choice)| choice)
}

/// The end of a message that offers the [`nearest`] choice, or nothing.
pub(crate) fn hint<'a>(given: &str, choices: impl IntoIterator<Item = &'a str>) -> String {
    nearest(given, choices).map_or(String::new(), |nearest| format!("; did you mean {nearest}?"))
}

/// As much of a user's text as fits on a line of a message.
pub(crate) fn shorten(text: &str) -> String {
    let mut shown = text.chars().map(|c| if c.is_control() { ' ' } else { c });
    let start: String = shown.by_ref().take(80).collect();
    if shown.next().is_some() { start + "..." } else { start }
}
