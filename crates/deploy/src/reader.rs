//! The file that a server takes under a name.

use std::path::{Path, PathBuf};

use tiletune_job::Error;
use tiletune_tunecfg::{Engine, FileName};

/// The places where one server looks.
pub struct Reader<'a> {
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
