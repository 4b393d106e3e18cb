//! Config files read once, for a program that looks configs up while it serves.

use std::collections::BTreeMap;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::{ConfigFile, Engine, Error, FileName, Table};

/// Config files lie at most this far below a save folder.
const DEEPEST: usize = 2;

/// A set of config files, by name. Of two with one name, the one added later counts.
#[derive(Clone, Debug, Default)]
pub struct Catalog(BTreeMap<String, ConfigFile>);

/// The tables of one kernel on one device, by shape. A lookup neither allocates nor reads a file.
#[derive(Clone, Debug)]
pub struct Tuned<T> {
    /// Ascending, each with its first size in the high half.
    shapes: Vec<u64>,
    tables: Vec<Table<T>>,
    default: T,
}

fn key([first, second]: [u32; 2]) -> u64 {
    u64::from(first) << 32 | u64::from(second)
}

impl Catalog {
    /// No files, so that every lookup gives its default.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a file from its name and its contents, such as those of `include_bytes!`.
    pub fn with_file(mut self, name: &str, contents: impl AsRef<[u8]>) -> Result<Self, Error> {
        self.0.insert(name.to_owned(), ConfigFile::parse(contents)?);
        Ok(self)
    }

    /// Adds every config file of a save folder. Of SGLang's folders for Triton versions, the last by name counts.
    /// A subfolder that cannot be listed is passed over, and so is anything that is not a regular file.
    pub fn with_folder(mut self, folder: impl AsRef<Path>) -> Result<Self, Error> {
        self.read(folder.as_ref(), 0).map(|()| self)
    }

    /// As [`with_folder`](Self::with_folder), but adds nothing if there is no such folder, as before a first tuning.
    pub fn with_optional_folder(self, folder: impl AsRef<Path>) -> Result<Self, Error> {
        if folder.as_ref().try_exists().is_ok_and(|exists| !exists) { Ok(self) } else { self.with_folder(folder) }
    }

    fn read(&mut self, folder: &Path, depth: usize) -> Result<(), Error> {
        let listed =
            folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>, _>>());
        let mut paths =
            if depth == 0 { listed.map_err(Error::io("list", folder))? } else { listed.unwrap_or_default() };
        paths.sort();
        for path in paths {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            if path.is_dir() && depth < DEEPEST {
                self.read(&path, depth + 1)?;
            } else if path.is_file() && Engine::ALL.iter().any(|&engine| FileName::parse(engine, &name).is_ok()) {
                self.0.insert(name, ConfigFile::read(&path)?);
            }
        }
        Ok(())
    }

    /// The table of the file that `engine` would seek under this name on `device`, as the caller's type.
    pub fn table<T: DeserializeOwned>(
        &self,
        name: &FileName,
        engine: Engine,
        device: &str,
    ) -> Result<Option<Table<T>>, Error> {
        let table = self.0.get(&name.render(engine, device)?).and_then(|file| file.table(None));
        table.filter(|table| !table.is_empty()).map(Table::to_typed).transpose()
    }

    /// The tables of every file whose name is `like` but for its shape, with `default` for any other shape.
    ///
    /// A shape is `[N, K]` for W8A8 and MoT, `[experts, width]` for MoE, `[K, rank]` for LoRA, and for a native name the
    /// values of its first two tags.
    pub fn tuned<T: DeserializeOwned>(
        &self,
        like: &FileName,
        engine: Engine,
        device: &str,
        default: T,
    ) -> Result<Tuned<T>, Error> {
        like.render(engine, device)?;
        let mut found = BTreeMap::new();
        for (text, file) in &self.0 {
            let Ok((name, _)) = FileName::parse(engine, text) else { continue };
            let shape = shape_of(&name);
            if with_shape(like.clone(), shape).render(engine, device).is_ok_and(|wanted| wanted == *text) {
                for (section, table) in file.tables() {
                    found.insert(key(section.map_or(shape, |section| [section.n, section.k])), table.to_typed()?);
                }
            }
        }
        let (shapes, tables) = found.into_iter().unzip();
        Ok(Tuned { shapes, tables, default })
    }
}

fn shape_of(name: &FileName) -> [u32; 2] {
    match name {
        &FileName::FusedMoe { experts, width, .. } => [experts, width],
        &FileName::W8a8 { n, k, .. } => [n, k],
        &FileName::Lora { k, rank, .. } => [k, rank],
        FileName::Mot { .. } | FileName::VllmLora { .. } => [0, 0],
        FileName::Native { tags, .. } => {
            [0, 1].map(|at| tags.get(at).and_then(|(_, size)| size.parse().ok()).unwrap_or(0))
        }
    }
}

fn with_shape(mut name: FileName, shape: [u32; 2]) -> FileName {
    match &mut name {
        FileName::FusedMoe { experts: first, width: second, .. }
        | FileName::W8a8 { n: first, k: second, .. }
        | FileName::Lora { k: first, rank: second, .. } => [*first, *second] = shape,
        FileName::Mot { .. } | FileName::VllmLora { .. } => {}
        FileName::Native { tags, .. } => {
            let sizes = tags.iter_mut().zip(shape).filter(|((_, value), _)| value.parse::<u32>().is_ok());
            sizes.for_each(|((_, value), size)| *value = size.to_string());
        }
    }
    name
}

impl<T> Tuned<T> {
    /// The config at the key nearest to `batch_size`, or the default if the shape has no table.
    pub fn get(&self, shape: [u32; 2], batch_size: u32) -> &T {
        let table = self.shapes.binary_search(&key(shape)).ok().map(|index| &self.tables[index]);
        table.and_then(|table| table.lookup(batch_size)).unwrap_or(&self.default)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Dtype, Entry};

    const DEVICE: &str = "NVIDIA H100 80GB HBM3";

    #[test]
    fn a_shape_finds_its_own_table_and_any_other_the_default() {
        let name = |n, block| FileName::W8a8 { n, k: 512, block_shape: [block, block] };
        let mut catalog = Catalog::new();
        for (name, device, warps) in [
            (name(64, 128), DEVICE, 1),
            (name(96, 128), DEVICE, 2),
            (name(32, 64), DEVICE, 3),
            (name(16, 128), "A100", 4),
        ] {
            let text = format!(r#"{{"1": {{"warps": {warps}}}, "100": {{"warps": {}}}}}"#, 10 * warps);
            catalog = catalog.with_file(&name.render(Engine::Vllm, device).unwrap(), text).unwrap();
        }
        let tuned = catalog.tuned(&name(1, 128), Engine::Vllm, DEVICE, Entry::new().with("warps", 0)).unwrap();
        let warps = |n, batch_size| tuned.get([n, 512], batch_size).get("warps").unwrap().as_u64().unwrap();
        assert_eq!([warps(64, 2), warps(64, 99), warps(96, 1), warps(32, 1), warps(16, 1)], [1, 10, 2, 0, 0]);
    }

    #[test]
    fn an_optional_folder_may_be_missing_but_not_faulty() {
        let (folder, name) = (tempfile::tempdir().unwrap(), FileName::W8a8 { n: 8, k: 8, block_shape: [128, 128] });
        let (missing, file) =
            (folder.path().join("none"), folder.path().join(name.render(Engine::Vllm, DEVICE).unwrap()));
        assert!(Catalog::new().with_folder(&missing).is_err());
        assert!(Catalog::new().with_optional_folder(&missing).unwrap().0.is_empty());
        std::fs::write(&file, r#"{"1": {"warps": 2}}"#).unwrap();
        assert_eq!(Catalog::new().with_optional_folder(&folder).unwrap().0.len(), 1);
        assert!(Catalog::new().with_optional_folder(&file).is_err(), "a file is no folder");
        std::fs::write(&file, "{").unwrap();
        assert!(Catalog::new().with_optional_folder(&folder).is_err());
    }

    #[test]
    fn a_folder_gives_the_shapes_of_a_mot_file() {
        let (folder, name) = (tempfile::tempdir().unwrap(), FileName::Mot { dtype: Dtype::W16a16 });
        std::fs::write(
            folder.path().join(name.render(Engine::VllmOmni, DEVICE).unwrap()),
            r#"{"8_4": {"1": {"warps": 2}}}"#,
        )
        .unwrap();
        std::fs::write(folder.path().join("notes.json"), "not a config").unwrap();
        let tuned =
            Catalog::new().with_folder(&folder).unwrap().tuned(&name, Engine::VllmOmni, DEVICE, Entry::new()).unwrap();
        assert_eq!(*tuned.get([4, 8], 5), Entry::new().with("warps", 2));
        assert_eq!(*tuned.get([8, 4], 5), Entry::new());
    }
}
