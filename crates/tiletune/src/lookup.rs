//! Which file an engine takes for each of a model's layers.

use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::machine::Machine;
use crate::{Engine, Error, FileName, Job, Task, planner, store};

/// A table that an engine will look for, in a [`lookups`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Lookup {
    /// The layer, and its file's name.
    #[serde(flatten)]
    pub task: Task,
    /// The file that the engine would take. With none, it uses its default.
    pub taken: Option<PathBuf>,
    /// A file of this name in the given folders that the engine would not take, until it is installed.
    pub passed_over: Option<PathBuf>,
}

/// The places where one server looks.
pub(crate) struct Reader<'a> {
    pub engine: Engine,
    /// The folder that its variable names, or that a Rust engine opens.
    pub folder: Option<&'a Path>,
    pub package: Option<&'a Path>,
    pub triton_version: Option<&'a str>,
}

impl Reader<'_> {
    pub fn takes(&self, name: &FileName, device: &str) -> Result<Option<PathBuf>, Error> {
        let Self { engine, triton_version, .. } = *self;
        if let Some(folder) = self.folder.filter(|_| engine == Engine::Native || name.folder_variable(engine).is_some())
        {
            let own = name.find_in(engine, device, triton_version, folder)?;
            // SGLang's variables take the place of its package.
            if own.is_some() || engine == Engine::Sglang {
                return Ok(own);
            }
        }
        let shipped = self.package.map(|package| name.find_shipped(engine, device, triton_version, package));
        Ok(shipped.transpose()?.flatten())
    }
}

/// The files that the job's engine will look for, and which it would take with its variables set to one of `folders`:
/// the first that has the file. Files that the engine ships count if its package is found.
pub fn lookups(job: &Job, folders: &[PathBuf]) -> Result<Vec<Lookup>, Error> {
    let machine = Machine::new(job);
    let look_up = |planned: planner::Planned| {
        let (engine, layout) = (planned.task.engine, planned.backend.layout());
        let (name, package, triton_version) =
            (layout.file_name(), machine.package(engine).ok(), planned.triton_version.as_deref());
        let mut own = folders
            .iter()
            .filter_map(|folder| Some((folder, name.find_in(engine, &planned.device, triton_version, folder).ok()??)));
        let (folder, own) = own.next().unzip();
        let folder = folder.or(folders.first()).map(PathBuf::as_path);
        let found =
            Reader { engine, folder, package: package.as_deref(), triton_version }.takes(&name, &planned.device)?;
        let is_found =
            |own: &PathBuf| found.as_ref().is_some_and(|found| found.canonicalize().ok() == own.canonicalize().ok());
        let passed_over = own.filter(|own| !is_found(own));
        // A MoT file may lack this shape. One that cannot be read is `check`'s to report.
        let lacks_shape = |path: &PathBuf| {
            store::read(path).is_ok_and(|file| file.is_some_and(|file| file.table(layout.section().as_ref()).is_none()))
        };
        Ok(Lookup { taken: found.filter(|path| !lacks_shape(path)), passed_over, task: planned.task })
    };
    planner::lay_out(job, &machine, false)?.1.into_iter().flatten().map(look_up).collect()
}
