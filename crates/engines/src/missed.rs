//! The warnings with which a server says that it found no tuned config.

use tiletune_tunecfg::{Engine, FileName, LoraKernel};

/// One thing that a server had no tuned config for.
#[derive(Clone, Debug, PartialEq)]
pub enum Miss {
    /// A fused MoE or W8A8 file, and its name in the log.
    File(FileName, String),
    /// SGLang does not log the number of slices, which is in the file's name.
    Lora { kernel: LoraKernel, k: u32, rank: u32 },
    /// `[N, K]`, unless the whole file is missing.
    Mot(Option<[u32; 2]>),
    /// vLLM logs neither the kernel nor a size.
    VllmLora,
}

/// What one server's log has warned of so far.
#[derive(Debug, Default)]
pub struct Missed {
    pub misses: Vec<Miss>,
    pub engine: Option<Engine>,
    /// As file names spell it.
    pub device: Option<String>,
    pub triton_version: Option<String>,
    /// The files in it that cannot be tuned.
    pub notes: Vec<String>,
}

impl Missed {
    /// Takes in one line, whatever a logger or a container's runtime has put around the message.
    pub fn scan(&mut self, line: &str) -> Result<(), String> {
        let number = |key: &str| {
            let digits = line.split_once(key)?.1.split(|c: char| !c.is_ascii_digit()).next()?;
            digits.parse().ok().filter(|&size| size > 0)
        };
        if line.contains("onfig file not found at") {
            let mut paths = line.split("onfig file not found at").skip(1).filter_map(|rest| rest.split_once(".json"));
            return paths.try_for_each(|(stem, _)| self.add_file(stem, line));
        }
        if line.contains("no tuned config, using defaults") {
            let kernels = [LoraKernel::Shrink, LoraKernel::Expand];
            let kernel = kernels.into_iter().find(|kernel| line.contains(&format!("LoRA {kernel} (K=")));
            if let (Some(kernel), Some(k), Some(rank)) = (kernel, number("(K="), number(", R=")) {
                return self.add(Engine::Sglang, Miss::Lora { kernel, k, rank });
            }
        }
        if line.contains("Using default LoRA kernel configs") {
            return self.add(Engine::Vllm, Miss::VllmLora);
        }
        if line.contains("No tuned MoT config found") {
            return self.add(Engine::VllmOmni, Miss::Mot(None));
        }
        match (line.contains("MoT config file found, but NO tuned entry"), number("shape K="), number(", N=")) {
            (true, Some(k), Some(n)) => self.add(Engine::VllmOmni, Miss::Mot(Some([n, k]))),
            _ => Ok(()),
        }
    }

    fn add_file(&mut self, stem: &str, line: &str) -> Result<(), String> {
        let (folder, stem) = stem.trim_start().rsplit_once('/').unwrap_or(("", stem.trim_start()));
        let text = format!("{stem}.json");
        // The engines' MoE warnings differ in their words, and their W8A8 names in a space.
        let is_vllm = line.contains("Using default MoE config") || stem.starts_with("N=") && !stem.contains(", ");
        let is_vllm =
            is_vllm && !folder.contains("/sglang/") || folder.contains("/vllm/") && !folder.contains("/sglang/");
        let engine = if is_vllm { Engine::Vllm } else { Engine::Sglang };
        let (name, device) = match FileName::parse(engine, &text) {
            Ok(parsed @ (FileName::FusedMoe { .. } | FileName::W8a8 { .. }, _)) => parsed,
            unknown => {
                let shown: String = text.chars().filter(|c| !c.is_control()).take(255).collect();
                let reason = unknown.err().map(|error| format!(" ({error})")).unwrap_or_default();
                let note = format!("the log asks for {shown}, which is no file that is tuned here{reason}");
                self.notes.extend(Some(note).filter(|note| !self.notes.contains(note)));
                return Ok(());
            }
        };
        // vLLM shortens the H200's name for MoE files alone, so the longer of two such names is the GPU's.
        match &self.device {
            Some(known) if name.render(engine, known).is_ok_and(|again| again == text) => {}
            Some(known) if !(known == "NVIDIA_H200" && device.contains("H200")) => {
                return Err(format!("it names both {known} and {device}; give the log of one server"));
            }
            _ => self.device = Some(device),
        }
        let version = folder.rsplit('/').next().and_then(|folder| folder.strip_prefix("triton_"));
        self.triton_version = version.map(|version| version.replace('_', ".")).or(self.triton_version.take());
        self.add(engine, Miss::File(name, text))
    }

    fn add(&mut self, engine: Engine, miss: Miss) -> Result<(), String> {
        if let Some(other) = self.engine.replace(engine).filter(|&other| other != engine) {
            return Err(format!("it has warnings of both {other} and {engine}; give the log of one server"));
        }
        if !self.misses.contains(&miss) {
            self.misses.push(miss);
        }
        Ok(())
    }
}
