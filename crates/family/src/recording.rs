//! A recorded landscape, whose file name gives the family and the shape.

use std::path::Path;

use serde_json::Value;
use tiletune_job::{Error, Task};
use tiletune_launch::{Kernel, Target};
use tiletune_shapes::MAX_SIZE;
use tiletune_space::{GpuLimits, Rejection, Space};
use tiletune_tune::{Landscape, Replay, Settings};
use tiletune_tunecfg::Engine;

/// A landscape to search, and the words of its name.
pub struct Recording<'a> {
    csv: &'a Path,
    landscape: Landscape,
    settings: &'a Settings,
    /// In lower case, and at least one.
    pub words: Vec<String>,
    /// Names that would do, for the error of one that does not.
    examples: Vec<&'static str>,
}

impl<'a> Recording<'a> {
    pub fn read(csv: &'a Path, settings: &'a Settings, examples: Vec<&'static str>) -> Result<Self, Error> {
        let name = csv.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
        let words = name.split(['_', ' ', '.']).map(String::from).collect();
        Ok(Self { csv, landscape: Landscape::read(csv)?, settings, words, examples })
    }

    /// Whether its first word is that of one of these names.
    pub fn is_like(&self, names: &[&str]) -> bool {
        names.iter().any(|name| name.split('_').next() == Some(&self.words[0]))
    }

    pub fn unnamed(&self) -> Error {
        let (csv, examples) = (self.csv.display(), self.examples.join(", "));
        Error::new(format!("the name of {csv} does not give a family and a shape, as these do: {examples}"))
    }

    pub fn says(&self, word: &str) -> bool {
        self.words.iter().any(|own| own == word)
    }

    /// The size in a word such as `n4608`.
    pub fn tag(&self, tag: &str) -> Option<u32> {
        let size = self.words.iter().find_map(|word| word.strip_prefix(tag)?.parse().ok());
        size.filter(|size| (1..=MAX_SIZE).contains(size))
    }

    /// The same, for a size that the name must have.
    pub fn size(&self, tag: &str) -> Result<u32, Error> {
        self.tag(tag).ok_or_else(|| self.unnamed())
    }

    pub fn has_column(&self, column: &str) -> bool {
        self.landscape.columns().iter().any(|name| name.eq_ignore_ascii_case(column))
    }

    /// Whose kernel it is, unless it [is native](Self::is_native).
    pub fn engine(&self) -> Engine {
        if self.says("sglang") { Engine::Sglang } else { Engine::Vllm }
    }

    pub fn is_native(&self) -> bool {
        self.has_column("blocks_per_sm") || self.has_column("warps_per_sm")
    }

    pub fn search<C: Clone>(&self, space: &Space<C>) -> Result<Replay, Error> {
        Ok(self.landscape.replay(space, self.settings)?)
    }

    /// Searches a kernel's space on an H100: with `switches`, the widest that any release has.
    pub fn search_kernel(&self, kernel: &impl Kernel, switches: bool) -> Result<Replay, Error> {
        let target = Target::new(GpuLimits::h100());
        self.search(&kernel.space(&if switches { target.of_any_release() } else { target }))
    }

    /// The same for the native kernel that `make` gives for that GPU.
    pub fn search_native<K: Kernel>(
        &self,
        make: impl FnOnce(&GpuLimits) -> Result<K, Rejection>,
    ) -> Result<Replay, Error> {
        let refused = |reason| Error::new(format!("the native kernel cannot run {}: {reason}", self.csv.display()));
        self.search_kernel(&make(&GpuLimits::h100()).map_err(refused)?, false)
    }
}

/// A part of a landscape's name: each tag, with the value of its key in the task's shape.
pub fn tags(task: &Task, tags: &[(&str, &str)]) -> String {
    tags.iter().map(|(tag, key)| format!("_{tag}{}", task.shape[*key])).collect()
}

/// A text in a task's shape, or an empty one.
pub fn word<'a>(task: &'a Task, key: &str) -> &'a str {
    task.shape.get(key).and_then(Value::as_str).unwrap_or_default()
}

/// A size in a task's shape.
pub fn number(task: &Task, key: &str) -> Option<u32> {
    u32::try_from(task.shape.get(key)?.as_u64()?).ok()
}
