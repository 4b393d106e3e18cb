//! Reading the names, types and shapes of a folder's tensors.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

/// The names of the index, with what the names of its shards start with. Mistral's folders may hold both checkpoints.
const CHECKPOINTS: [(&str, &str); 2] =
    [("model.safetensors.index.json", "model"), ("consolidated.safetensors.index.json", "consolidated")];
/// The format's own limit for a header. The largest indexes are a third of it.
const MAX_BYTES: u64 = 100_000_000;

/// What a header says of a tensor. Both are empty for one that is known from the index alone.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Tensor {
    pub(super) dtype: String,
    pub(super) shape: Vec<u32>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// Every tensor that the index lists or a shard at hand holds.
pub(super) fn tensors(folder: &Path, notes: &mut Vec<String>) -> BTreeMap<String, Tensor> {
    let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    let entries = folder.read_dir().into_iter().flatten().flatten().filter(|entry| entry.path().is_file());
    let files: BTreeSet<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    let (mut tensors, mut faults) = (BTreeMap::new(), Vec::new());
    for (index, start) in CHECKPOINTS {
        let listed = match files.contains(index).then(|| File::open(folder.join(index)).and_then(decode)) {
            Some(Ok(Index { weight_map })) => weight_map,
            unread => {
                faults.extend(unread.and_then(Result::err).map(|error| (index, error)));
                BTreeMap::new()
            }
        };
        let named: BTreeSet<&String> = listed.values().collect();
        let is_shard = |file: &&String| match named.is_empty() {
            true => file.starts_with(start) && file.ends_with(".safetensors"),
            false => named.contains(file),
        };
        tensors.extend(listed.keys().map(|name| (name.clone(), Tensor::default())));
        for shard in files.iter().filter(is_shard) {
            match header(&folder.join(shard)) {
                Ok(described) => tensors.extend(described),
                Err(error) => faults.push((shard, error)),
            }
        }
        if !tensors.is_empty() {
            break;
        }
    }
    if let Some((file, error)) = faults.first() {
        let others = if faults.len() > 1 { format!(" and {} more files", faults.len() - 1) } else { String::new() };
        notes.push(format!("cannot read {file}{others} ({error}), so the model's config decides in their place"));
    }
    tensors
}

/// A safetensors file starts with the length of a JSON object, and then that object.
fn header(path: &Path) -> io::Result<BTreeMap<String, Tensor>> {
    let (mut file, mut length) = (File::open(path)?, [0; 8]);
    file.read_exact(&mut length)?;
    match u64::from_le_bytes(length) {
        length @ ..=MAX_BYTES => decode(file.take(length)),
        _ => Err(io::Error::other("it is not a safetensors file")),
    }
}

fn decode<T: DeserializeOwned>(reader: impl Read) -> io::Result<T> {
    let mut bytes = Vec::new();
    if reader.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other(format!("it is over the limit of {MAX_BYTES} bytes")));
    }
    Ok(serde_json::from_slice(&bytes)?)
}
