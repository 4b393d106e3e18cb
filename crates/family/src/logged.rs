//! The tasks for the files that a server's log names, and where a model's would be others.

use tiletune_engines::Miss;
use tiletune_job::Error;
use tiletune_tunecfg::FileName;

use crate::{Draft, Scope, Units};

/// The model's `own` units where it has the files, and for the rest the units that `from_name` makes.
pub fn units_by_name(
    scope: &mut Scope,
    misses: &[&Miss],
    own: Option<Result<Units, Error>>,
    from_name: fn(&mut Scope, &FileName) -> Result<Vec<Draft>, Error>,
) -> Result<Units, Error> {
    let (engine, device) = (scope.engine, scope.device_name());
    let files =
        misses.iter().filter_map(|miss| if let Miss::File(name, text) = miss { Some((name, text)) } else { None });
    let files: Vec<_> = files.collect();
    let text = |draft: &Draft| draft.backend.layout().file_name().render(engine, device).unwrap_or_default();
    let is_missed = |draft: &Draft| files.iter().any(|(_, missed)| **missed == text(draft));
    let own_files = own.as_ref().map(|own| match own {
        Ok(units) => {
            let unasked: Vec<_> =
                units.iter().map(|unit| &unit[0]).filter(|draft| !is_missed(draft)).map(text).collect();
            if unasked.is_empty() { "no such file".into() } else { unasked.join(", ") }
        }
        Err(reason) => format!("none ({reason})"),
    });
    let mut units = own.and_then(Result::ok).unwrap_or_default();
    let mut unknown = Vec::new();
    for &(name, missed) in &files {
        if units.iter().flatten().any(|draft| text(draft) == *missed) {
            continue;
        }
        let unit = from_name(scope, name)?;
        match unit.iter().any(|draft| text(draft) == *missed) {
            true => units.push(unit),
            false => scope.notes.push(format!("the log asks for {missed}, whose format is not tuned here")),
        }
        unknown.push(missed.as_str());
    }
    if let Some(own) = own_files.filter(|_| !unknown.is_empty()) {
        scope.notes.push(format!(
            "the log and the model disagree: the server asks for {}, and the model with these flags gives {own}; \
             the log is followed, but check the layout and the quantisation",
            unknown.join(", ")
        ));
    }
    units.iter_mut().for_each(|unit| unit.retain(is_missed));
    units.retain(|unit| !unit.is_empty());
    Ok(units)
}
