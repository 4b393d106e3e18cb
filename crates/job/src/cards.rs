//! The GPUs that are known by name.

use std::path::Path;

use tiletune_space::GpuLimits;

use crate::Error;

/// Words of GPUs' names, and their compute capability. The first row with a word of the name is taken.
const MODELS: [(&str, (u32, u32)); 10] = [
    ("B300 GB300", (10, 3)),
    ("B100 B200 GB200", (10, 0)),
    ("GB10", (12, 1)),
    ("BLACKWELL 5050 5060 5070 5080 5090 5090D 6000D", (12, 0)),
    ("H100 H200 H800 H20 GH200", (9, 0)),
    ("ADA L2 L4 L20 L40 L40S 4050 4060 4070 4080 4090 4090D", (8, 9)),
    ("A2 A10 A10G A16 A40 A400 A1000 A2000 A4000 A4500 A5000 A5500 A6000 3050 3060 3070 3080 3090", (8, 6)),
    ("A100 A800 A30", (8, 0)),
    ("T4 T4G 2060 2070 2080", (7, 5)),
    ("V100 V100S GV100", (7, 0)),
];

/// What drivers report for the models that people call by a word.
const FULL_NAMES: [&str; 26] = [
    "NVIDIA H100 80GB HBM3",
    "NVIDIA H100 PCIe",
    "NVIDIA H100 NVL",
    "NVIDIA H200",
    "NVIDIA H200 NVL",
    "NVIDIA H800",
    "NVIDIA H20",
    "NVIDIA H20-3e",
    "NVIDIA GH200 480GB",
    "NVIDIA A100-SXM4-80GB",
    "NVIDIA A100-SXM4-40GB",
    "NVIDIA A100 80GB PCIe",
    "NVIDIA A100-PCIE-40GB",
    "NVIDIA A800-SXM4-80GB",
    "NVIDIA A800 80GB PCIe",
    "NVIDIA B200",
    "NVIDIA B300 SXM6 AC",
    "NVIDIA GeForce RTX 3090",
    "NVIDIA GeForce RTX 4090",
    "NVIDIA GeForce RTX 5090",
    "NVIDIA RTX A4000",
    "NVIDIA RTX A6000",
    "NVIDIA RTX 6000 Ada Generation",
    "NVIDIA RTX PRO 6000 Blackwell Server Edition",
    "NVIDIA RTX PRO 6000 Blackwell Workstation Edition",
    "Tesla T4",
];
const BRANDS: [&str; 4] = ["NVIDIA", "TESLA", "QUADRO", "GRID"];

const OTHER_MAKERS: &str = "tiletune tunes NVIDIA's GPUs only";

/// The words of a name, in upper case.
fn words(name: &str) -> Vec<String> {
    let upper = name.to_uppercase();
    let mut words: Vec<_> = upper.split(|c: char| !c.is_ascii_alphanumeric()).map(str::to_owned).collect();
    words.retain(|word| !word.is_empty());
    words
}

/// The word of a name that tells the model, and the model's compute capability.
fn model(name: &str) -> Option<(&'static str, (u32, u32))> {
    let words = words(name);
    let models =
        || MODELS.iter().flat_map(|&(models, capability)| models.split(' ').map(move |model| (model, capability)));
    let by_word = models().find(|(model, _)| words.iter().any(|word| word == model));
    let turing = || (words.len() > 2 && words[..2] == ["QUADRO", "RTX"]).then_some(("QUADRO", (7, 5)));
    // vllm-omni's names have no separators, as in `H10080GBHBM3` and `GEFORCERTX4090`.
    let joined = || {
        let [name] = &words[..] else { return None };
        let name = ["GEFORCE", "TESLA", "RTX"].iter().fold(&**name, |name, start| name.trim_start_matches(start));
        let fits =
            |model: &&str| name.starts_with(model) || model.len() > 2 && !model.contains('0') && name.contains(model);
        models()
            .filter(|(model, _)| fits(model) && (model.len() > 2 || *model == name))
            .max_by_key(|(model, _)| model.len())
    };
    by_word.or_else(turing).or_else(joined).filter(|_| refusal(name).is_none())
}

/// The architecture of a GPU that is known only by name, with the H100's rates. An unknown one has capability 0.0.
///
/// A MIG slice is named after its card, and has that card's limits.
pub fn nominal(name: &str) -> GpuLimits {
    let capability = model(name).map_or((0, 0), |(_, capability)| capability);
    let (block_kib, sm_kib, threads) = match capability {
        (0, _) => (48, 49, 2048),
        (7, 0) => (96, 96, 2048),
        (7, _) => (64, 64, 1024),
        (8, 0) => (163, 164, 2048),
        (8 | 12, _) => (99, 100, 1536),
        _ => (227, 228, 2048),
    };
    let mut limits = GpuLimits::h100();
    (limits.name, limits.compute_capability, limits.threads_per_sm) = (name.to_owned(), capability, threads);
    (limits.shared_bytes_per_block, limits.shared_bytes_per_sm) = (block_kib << 10, sm_kib << 10);
    limits
}

/// Whether a GPU is known to have no FP8 tensor cores.
pub fn lacks_fp8(gpu: &GpuLimits) -> bool {
    ((1, 0)..(8, 9)).contains(&gpu.compute_capability)
}

/// A warning for a name that is a nickname of a known GPU, which no server would put in a file's name.
pub fn doubt(name: &str) -> Option<String> {
    let ((model, _), words) = (model(name)?, words(name));
    let full: Vec<&str> =
        FULL_NAMES.into_iter().filter(|full| self::words(full).iter().any(|word| word == model)).collect();
    let spaced = name.replace('_', " ");
    let is_branded = BRANDS.contains(&&*words[0]) && !name.starts_with(char::is_lowercase);
    let is_miscased = full.iter().any(|full| self::words(full) == words);
    if full.contains(&&*spaced) || is_branded && !is_miscased && (words.len() > 2 || full.is_empty()) {
        return None;
    }
    let examples = match &full[..] {
        [] => "those start with the brand, such as NVIDIA".into(),
        full => format!("those are such as \"{}\"", full.join("\", \"")),
    };
    Some(format!(
        "{name:?} looks like a nickname, and a server reads only files with the name that its driver reports; \
         {examples}. `nvidia-smi -L` gives it"
    ))
}

/// Why nothing can be tuned for a GPU of this name, if it is another maker's.
pub fn refusal(name: &str) -> Option<Error> {
    let is_instinct =
        |word: &str| word.strip_prefix("MI").is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    let maker = words(name).iter().find_map(|word| match &**word {
        "INTEL" => Some("Intel"),
        word if ["AMD", "RADEON", "INSTINCT"].iter().any(|start| word.starts_with(start)) || is_instinct(word) => {
            Some("AMD")
        }
        _ => None,
    })?;
    Some(Error::new(format!("{maker} GPUs such as {name:?} are not supported: {OTHER_MAKERS}")))
}

/// What to say on a machine that has ROCm's driver and not NVIDIA's.
pub fn refusal_here() -> Option<String> {
    let is_amd = Path::new("/dev/kfd").exists() && !Path::new("/proc/driver/nvidia").exists();
    is_amd.then(|| format!("this machine's AMD GPUs are not supported: {OTHER_MAKERS}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_is_known_by_any_engines_spelling() {
        for (name, capability, shared_kib) in [
            ("Tesla T4", (7, 5), 64),
            ("TeslaT4", (7, 5), 64),
            ("Quadro RTX 8000", (7, 5), 64),
            ("Tesla_V100-SXM2-32GB", (7, 0), 96),
            ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", (8, 0), 163),
            ("A100SXM480GB", (8, 0), 163),
            ("NVIDIA RTX A4000", (8, 6), 99),
            ("NVIDIA GeForce RTX 3060 Ti", (8, 6), 99),
            ("NVIDIA_GeForce_RTX_4090D", (8, 9), 99),
            ("NVIDIA GeForce RTX 4070 Ti SUPER", (8, 9), 99),
            ("GeForceRTX4090", (8, 9), 99),
            ("NVIDIA RTX 4000 SFF Ada Generation", (8, 9), 99),
            ("RTX6000AdaGeneration", (8, 9), 99),
            ("L40S", (8, 9), 99),
            ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", (9, 0), 227),
            ("H10080GBHBM3", (9, 0), 227),
            ("NVIDIA H20-3e", (9, 0), 227),
            ("NVIDIA GB200", (10, 0), 227),
            ("NVIDIA B300 SXM6 AC", (10, 3), 227),
            ("NVIDIA GeForce RTX 5070 Ti", (12, 0), 99),
            ("NVIDIA RTX PRO 6000 Blackwell Server Edition", (12, 0), 99),
            ("NVIDIA GB10", (12, 1), 99),
            ("Some GPU", (0, 0), 48),
            ("Intel(R) Arc(TM) Pro A40", (0, 0), 48),
        ] {
            let gpu = nominal(name);
            assert_eq!((gpu.compute_capability, gpu.shared_bytes_per_block >> 10), (capability, shared_kib), "{name}");
        }
    }

    #[test]
    fn only_nicknames_are_doubted() {
        for (nickname, hint) in [
            ("H100", "NVIDIA H100 80GB HBM3"),
            ("h100-sxm", "NVIDIA H100 PCIe"),
            ("NVIDIA A100", "NVIDIA A100-SXM4-80GB"),
            ("nvidia h200", "NVIDIA H200"),
            ("RTX 4090", "NVIDIA GeForce RTX 4090"),
            ("L40S", "NVIDIA"),
        ] {
            assert!(doubt(nickname).unwrap().contains(hint), "{nickname}");
        }
        for name in FULL_NAMES.into_iter().chain(["NVIDIA_H100_PCIe", "NVIDIA L4", "NVIDIA H800 PCIe", "Some GPU", ""])
        {
            assert_eq!(doubt(name), None);
        }
    }
}
