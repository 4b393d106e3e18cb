use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tiletune_tunecfg::{ConfigFile, Engine, Error, FileName, Format, STANDARD_BATCH_SIZES};

use crate::tile;

fn json_files(path: &Path) -> Vec<PathBuf> {
    if path.is_file() {
        return Vec::from_iter(path.extension().is_some_and(|ending| ending == "json").then(|| path.to_owned()));
    }
    fs::read_dir(path).expect("the shared folder").flat_map(|entry| json_files(&entry.unwrap().path())).collect()
}

fn plain(path: &Path) -> Map<String, Value> {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[test]
#[ignore = "needs ../shared"]
fn shipped_files_keep_their_names_and_survive_a_merge() {
    let shared = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data/engine-configs");
    let folder = tempfile::tempdir().unwrap();
    let mut merged = 0;
    for engine in [Engine::Vllm, Engine::Sglang] {
        for original in json_files(&shared.join(engine.as_str())) {
            let name = original.file_name().unwrap().to_str().unwrap();
            let has = |tags: &[&str]| tags.iter().any(|tag| name.contains(tag));
            let other_kernel = has(&["flydsl", "channelwise", "bf16_fp32"]);
            let int8_unread = has(&["int8_w8a8"]) && (engine == Engine::Vllm || name.starts_with("N="));
            let never_formed = other_kernel || int8_unread || has(&["=bf16.", "=float8.", "device_name=,"]);
            assert_eq!(FileName::parse(engine, name).is_err(), never_formed, "{name}");
            if other_kernel {
                continue;
            }

            let copy = folder.path().join("copy.json");
            fs::write(&copy, fs::read(&original).unwrap()).unwrap();
            ConfigFile::update(&copy, Format::Flat, |file| {
                assert_eq!(file.quirks(), [], "{name}");
                file.table_mut(None)?.merge([(16, tile(1))], STANDARD_BATCH_SIZES.map(|m| (m, tile(2))));
                Ok::<_, Error>(())
            })
            .unwrap();
            let after = plain(&copy);
            assert_eq!(after["16"]["BLOCK_SIZE_M"], 1);
            assert!(STANDARD_BATCH_SIZES.iter().all(|m| after.contains_key(&m.to_string())));
            for (key, entry) in plain(&original).iter().filter(|(key, _)| *key != "16") {
                assert_eq!(format!("{}", after[key]), format!("{entry}"), "{name}");
            }
            merged += 1;
        }
    }
    assert!(merged >= 66, "only {merged} files");
}
