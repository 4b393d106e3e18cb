//! The tasks for the files that a server's log misses.

use tiletune_engines::{Miss, Missed};
use tiletune_family::{Definition, Scope, Units};
use tiletune_job::Error;

/// Why the log calls for nothing of a family, if it does not.
pub fn not_called_for(family: &dyn Definition, log: &Missed) -> Option<&'static str> {
    (!log.misses.iter().any(|miss| family.owns_miss(miss))).then_some("the log misses no file of it")
}

/// The inner error is a reason to skip the family.
pub fn logged_units(family: &dyn Definition, scope: &mut Scope, log: &Missed) -> Result<Result<Units, Error>, Error> {
    if let Some(reason) = not_called_for(family, log) {
        return Ok(Err(Error::new(reason)));
    }
    if let Some(engine) = log.engine.filter(|&engine| engine != scope.engine) {
        return Err(Error::usage(format!("the log is {engine}'s, so its files are tuned with --engine {engine}")));
    }
    let misses: Vec<&Miss> = log.misses.iter().filter(|miss| family.owns_miss(miss)).collect();
    let device = scope.device_name();
    for miss in &misses {
        if let Miss::File(name, text) = miss
            && name.render(scope.engine, device).ok().as_ref() != Some(text)
        {
            return Err(Error::new(format!(
                "the log asks for {text}, and this GPU is {device}; tune it on the server's GPU"
            )));
        }
    }
    let units = family.missed_units(scope, &misses)?;
    Ok(if units.is_empty() { Err(Error::new(scope.notes.join("; "))) } else { Ok(units) })
}
