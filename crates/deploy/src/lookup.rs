//! Which file an engine takes for each of a model's layers.

use std::path::PathBuf;

use serde::Serialize;
use tiletune_family::Families;
use tiletune_job::{Error, Job, Task};
use tiletune_planner::Planner;
use tiletune_runner::folder::shown;
use tiletune_runner::{Planned, store};

use crate::reader::Reader;

/// A table that an engine will look for, in a [`lookups`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Lookup {
    /// The layer, and its file's name.
    #[serde(flatten)]
    pub task: Task,
    /// The file that the engine would take. With none, it uses its default.
    #[serde(serialize_with = "shown")]
    pub taken: Option<PathBuf>,
    /// A file of this name in the given folders that the engine would not take, until it is installed.
    #[serde(serialize_with = "shown")]
    pub passed_over: Option<PathBuf>,
}

pub fn lookups(families: Families, job: &Job, folders: &[PathBuf]) -> Result<Vec<Lookup>, Error> {
    let planner = Planner::new(families, job);
    let job = &crate::server::recalled(job, &planner)?;
    let look_up = |planned: Planned| {
        let (engine, layout) = (planned.task.engine, planned.backend.layout());
        let (name, package, triton_version) =
            (layout.file_name(), planner.machine.package(engine).ok(), planned.triton_version.as_deref());
        let mut own = folders
            .iter()
            .filter_map(|folder| Some((folder, name.find_in(engine, &planned.device, triton_version, folder).ok()??)));
        let (folder, own) = own.next().unzip();
        let folder = folder.or(folders.first()).map(PathBuf::as_path);
        let found =
            Reader { engine, folder, package: package.as_deref(), triton_version }.takes(&name, &planned.device)?;
        let is_found = |own: &PathBuf| {
            let (Some(found), Some(folder)) = (&found, folder) else { return false };
            found.canonicalize().ok() == own.canonicalize().ok()
                || own.strip_prefix(folder).is_ok_and(|file| store::is_installed(folder, file, found))
        };
        let passed_over = own.filter(|own| !is_found(own));
        // A MoT file may lack this shape. One that cannot be read is `check`'s to report.
        let lacks_shape = |path: &PathBuf| {
            store::read(path).is_ok_and(|file| file.is_some_and(|file| file.table(layout.section().as_ref()).is_none()))
        };
        Ok(Lookup { taken: found.filter(|path| !lacks_shape(path)), passed_over, task: planned.task })
    };
    planner.lay_out(job, false)?.1.into_iter().flatten().map(look_up).collect()
}
