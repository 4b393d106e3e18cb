//! Where each engine looks for a file.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::error::excerpt;
use crate::{Engine, Error, FileName};

const VERSION_PREFIX: &str = "triton_";

impl FileName {
    /// The file's path relative to the save folder, laid out so that the engine's
    /// [`folder_variable`](Self::folder_variable) can point at the save folder itself.
    ///
    /// SGLang's MoE and LoRA files go in a folder for `triton_version` (such as `3.6.0`); all others ignore it. A
    /// suffix such as `+git1a2b` is dropped, since one such folder name crashes SGLang's MoE loader.
    pub fn path(&self, engine: Engine, device: &str, triton_version: Option<&str>) -> Result<PathBuf, Error> {
        let name = self.render(engine, device)?;
        let Some(parent) = self.versions_folder(engine) else { return Ok(name.into()) };
        let version = triton_version
            .ok_or_else(|| Error::name(engine, "its folder depends on the Triton version; give --triton-version"))?;
        Ok([parent, &version_folder(engine, version)?, &name].iter().collect())
    }

    /// The environment variable that points the engine at a save folder, if it has one for this kind of file.
    pub fn folder_variable(&self, engine: Engine) -> Option<&'static str> {
        match (self, engine) {
            (Self::FusedMoe { .. } | Self::VllmLora { .. }, Engine::Vllm) | (Self::Mot { .. }, Engine::VllmOmni) => {
                Some("VLLM_TUNED_CONFIG_FOLDER")
            }
            (Self::FusedMoe { .. }, Engine::Sglang) => Some("SGLANG_MOE_CONFIG_DIR"),
            (Self::Lora { .. }, Engine::Sglang) => Some("SGLANG_LORA_CONFIG_DIR"),
            _ => None,
        }
    }

    /// The file that the engine would take from a folder laid out as a save folder.
    ///
    /// SGLang tries the folder of `triton_version` first, if one is given, then the others from the highest down.
    /// Only a file of this very name is sought: an engine that finds no `_down` file goes on to use the up file.
    pub fn find_in(
        &self,
        engine: Engine,
        device: &str,
        triton_version: Option<&str>,
        folder: &Path,
    ) -> Result<Option<PathBuf>, Error> {
        let name = self.render(engine, device)?;
        let Some(parent) = self.versions_folder(engine).map(|parent| folder.join(parent)) else {
            return Ok(Some(folder.join(name)).filter(|path| path.is_file()));
        };
        let own = triton_version.map(|version| version_folder(engine, version)).transpose()?;
        let mut others = list_version_folders(&parent).map_err(Error::io("list", &parent))?;
        others.sort_by(|a, b| b.cmp(a));
        if matches!(self, Self::FusedMoe { .. }) {
            // The MoE loader compares versions as numbers, the LoRA loader as text.
            others.sort_by_cached_key(|folder| Reverse(numbers(&folder[VERSION_PREFIX.len()..], '_')));
        }
        let mut paths = own.into_iter().chain(others).map(|version| parent.join(version).join(&name));
        Ok(paths.find(|path| path.is_file()))
    }

    /// The file that the engine ships under this name and would take, by the rules of [`find_in`](Self::find_in).
    ///
    /// `engine_path` is the folder that holds the engine's package, such as `site-packages` or an unpacked wheel.
    pub fn find_shipped(
        &self,
        engine: Engine,
        device: &str,
        triton_version: Option<&str>,
        engine_path: &Path,
    ) -> Result<Option<PathBuf>, Error> {
        match self.package_folder(engine, engine_path) {
            Some(folder) => self.find_in(engine, device, triton_version, &folder),
            None => Ok(None),
        }
    }

    /// The folder inside the engine's package that is laid out as a save folder for this kind of file.
    ///
    /// `engine_path` is as for [`find_shipped`](Self::find_shipped); the package's own folder and the root of a source
    /// tree serve too. vllm-omni ships no files, so its folder may not exist yet.
    pub fn package_folder(&self, engine: Engine, engine_path: &Path) -> Option<PathBuf> {
        // Newest release first.
        let known: &[&str] = match (self, engine) {
            (Self::FusedMoe { .. }, Engine::Vllm) => &["model_executor/layers/fused_moe/configs"],
            (Self::W8a8 { .. }, Engine::Vllm) => &["model_executor/layers/quantization/utils/configs"],
            (Self::FusedMoe { .. }, Engine::Sglang) => {
                &["srt/layers/moe/moe_runner/triton_utils", "srt/layers/moe/fused_moe_triton"]
            }
            (Self::W8a8 { .. }, Engine::Sglang) => {
                &["kernels/ops/gemm/configs", "kernels/ops/quantization/configs", "srt/layers/quantization/configs"]
            }
            (Self::Lora { .. }, Engine::Sglang) => {
                &["kernels/ops/lora/dense", "kernels/ops/gemm", "srt/lora/triton_ops"]
            }
            (Self::Mot { .. }, Engine::VllmOmni) => {
                &["diffusion/models/bagel/mot/configs", "diffusion/layers/mot/configs"]
            }
            _ => &[],
        };
        let package = engine.package()?;
        let roots = [engine_path.join(package), engine_path.join("python").join(package), engine_path.to_owned()];
        let mut folders = roots.iter().flat_map(|root| known.iter().map(|folder| root.join(folder)));
        folders.find(|folder| match self {
            Self::Mot { .. } => folder.parent().is_some_and(Path::is_dir),
            _ => folder.join(self.versions_folder(engine).unwrap_or_default()).is_dir(),
        })
    }

    /// The folder that holds one folder for each Triton version, where the engine has them.
    fn versions_folder(&self, engine: Engine) -> Option<&'static str> {
        match (self, engine) {
            (Self::FusedMoe { .. }, Engine::Sglang) => Some("configs"),
            (Self::Lora { .. }, Engine::Sglang) => Some("csgmv_configs"),
            _ => None,
        }
    }
}

/// Built from the version's numbers alone, so that no text of the caller's reaches a path.
fn version_folder(engine: Engine, version: &str) -> Result<String, Error> {
    let end = version.find(|c: char| c == '+' || c.is_ascii_alphabetic()).unwrap_or(version.len());
    let (major, minor, patch) = match numbers(version[..end].trim_end_matches('.'), '.').as_deref() {
        Some(&[major, minor]) => (major, minor, 0),
        Some(&[major, minor, patch]) => (major, minor, patch),
        _ => return Err(Error::name(engine, format!("{:?} is not a Triton version like 3.6.0", excerpt(version)))),
    };
    Ok(format!("{VERSION_PREFIX}{major}_{minor}_{patch}"))
}

fn numbers(version: &str, separator: char) -> Option<Vec<u32>> {
    version.split(separator).map(|number| number.parse().ok()).collect()
}

fn list_version_folders(parent: &Path) -> io::Result<Vec<String>> {
    let entries = match fs::read_dir(parent) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?.collect::<io::Result<Vec<_>>>()?,
    };
    let names = entries.into_iter().filter_map(|entry| entry.file_name().into_string().ok());
    Ok(names.filter(|name| name.starts_with(VERSION_PREFIX)).collect())
}
