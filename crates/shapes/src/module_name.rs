//! The parts of a module's name in a checkpoint.

/// Parts of the names of modules outside the language model, whose layers are numbered too.
const OTHER_ROOTS: [&str; 7] = ["vis", "vit", "image", "audio", "encoder", "mtp", "talker"];

/// What comes before `layers.` in a module's name, and the rest. `None` for a module outside the language model.
pub(crate) fn split_root(name: &str) -> Option<(&str, &str)> {
    let (root, rest) = name.split_at(name.find("layers.").unwrap_or(0));
    (!OTHER_ROOTS.iter().any(|other| root.contains(other))).then_some((root, rest))
}

/// The number and the rest of `layers.N.REST`.
pub(crate) fn split_layer(name: &str) -> Option<(usize, &str)> {
    let (number, rest) = name.strip_prefix("layers.")?.split_once('.')?;
    Some((number.parse().ok()?, rest))
}
