//! The tensors of a model's files, by name.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use gguf_rs_lib::prelude::{GGUFTensorType, Metadata};
use safetensors::{Dtype, SafeTensors};

use super::blocks::Blocks;
use super::gguf;
use crate::element::Float;
use crate::memory::{Buffer, open_file};

const INDEX: &str = "model.safetensors.index.json";

/// What a tensor's bytes are.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Kind {
    Float(Float),
    Fp8,
    Bytes,
    Words,
    Blocks(Blocks),
    Other(String),
}

/// Its bytes are as many as its kind and sizes call for: both readers check that.
#[derive(Clone, Copy)]
pub(super) struct Tensor<'a> {
    pub(super) name: &'a str,
    pub(super) kind: &'a Kind,
    /// The outermost first.
    pub(super) sizes: &'a [usize],
    pub(super) bytes: &'a [u8],
}

impl Tensor<'_> {
    /// One expert's part of a stack.
    pub(super) fn at(self, index: usize) -> Result<Self, String> {
        let (&count, sizes) =
            self.sizes.split_first().filter(|(count, _)| index < **count).ok_or_else(|| self.misfit())?;
        let len = self.bytes.len() / count;
        Ok(Self { sizes, bytes: &self.bytes[index * len..][..len], ..self })
    }

    pub(super) fn sides(self) -> Result<[usize; 2], String> {
        self.sizes.try_into().ok().filter(|_| !self.bytes.is_empty()).ok_or_else(|| self.misfit())
    }

    /// The type of its floats, or why it should have had one.
    pub(super) fn float(self) -> Result<Float, String> {
        if let Kind::Float(float) = self.kind { Ok(*float) } else { Err(self.misfit()) }
    }

    pub(super) fn misfit(self) -> String {
        let kind = match self.kind {
            Kind::Other(name) => name.clone(),
            known => format!("{known:?}"),
        };
        format!("{}, of type {kind} and sizes {:?}, is in no format that the layer reads", self.name, self.sizes)
    }
}

/// The tensors that together make one matrix of one expert.
#[derive(Clone)]
pub(super) struct Module<'a> {
    pub(super) tensors: &'a Tensors,
    pub(super) name: String,
    /// The expert, if the tensors are stacks.
    pub(super) index: Option<usize>,
    /// What GPTQ's zero points are stored less.
    pub(super) gptq_offset: u8,
}

impl<'a> Module<'a> {
    /// The first that exists among the tensors with these endings.
    pub(super) fn get(&self, endings: &[&str]) -> Result<Option<Tensor<'a>>, String> {
        let found = endings.iter().find_map(|ending| self.tensors.get(&format!("{}{ending}", self.name)));
        found.map(|tensor| self.index.map_or(Ok(tensor), |index| tensor.at(index))).transpose()
    }

    pub(super) fn need(&self, endings: &[&str]) -> Result<Tensor<'a>, String> {
        self.get(endings)?.ok_or_else(|| format!("it has no {}{}", self.name, endings[0]))
    }

    pub(super) fn exists(&self) -> bool {
        self.tensors.names_from(&self.name).next().is_some()
    }
}

struct Entry {
    kind: Kind,
    sizes: Vec<usize>,
    file: usize,
    bytes: Range<usize>,
}

#[derive(Default)]
pub(super) struct Tensors {
    files: Vec<Buffer<u8>>,
    entries: BTreeMap<String, Entry>,
}

impl Tensors {
    /// Also gives the metadata of a GGUF model.
    pub(super) fn open(path: &Path) -> Result<(Self, Option<Metadata>), String> {
        let (mut tensors, mut metadata) = (Self::default(), None);
        for file in list(path)? {
            let mut add = || {
                let handle = open_file(&file)?;
                let bytes = Buffer::map(&handle, 0, handle.metadata()?.len() as usize)?;
                if is(&file, "safetensors") {
                    tensors.add_safetensors(&bytes)?;
                } else {
                    let found = tensors.add_gguf(&bytes)?;
                    metadata.get_or_insert(found);
                }
                tensors.files.push(bytes);
                Ok::<_, Box<dyn std::error::Error>>(())
            };
            let which = if file == path { String::new() } else { format!("{}: ", name_of(&file)) };
            add().map_err(|cause| format!("{which}{cause}"))?;
        }
        Ok((tensors, metadata))
    }

    pub(super) fn get(&self, name: &str) -> Option<Tensor<'_>> {
        let (name, Entry { kind, sizes, file, bytes }) = self.entries.get_key_value(name)?;
        Some(Tensor { name, kind, sizes, bytes: &self.files[*file][bytes.clone()] })
    }

    pub(super) fn names_from<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        self.entries
            .range(prefix.to_owned()..)
            .map(|(name, _)| name.as_str())
            .take_while(move |name| name.starts_with(prefix))
    }

    fn add_safetensors(&mut self, bytes: &[u8]) -> Result<(), String> {
        let (header, found) = SafeTensors::read_metadata(bytes)
            .map_err(|cause| format!("it is not a whole safetensors file ({cause})"))?;
        for (name, info) in found.tensors() {
            let kind = match info.dtype {
                Dtype::BF16 => Kind::Float(Float::Bf16),
                Dtype::F16 => Kind::Float(Float::F16),
                Dtype::F32 => Kind::Float(Float::F32),
                Dtype::F8_E4M3 => Kind::Fp8,
                Dtype::U8 | Dtype::I8 | Dtype::F8_E8M0 => Kind::Bytes,
                Dtype::I32 | Dtype::U32 => Kind::Words,
                other => Kind::Other(other.to_string()),
            };
            let (start, (from, to)) = (size_of::<u64>() + header, info.data_offsets);
            let entry =
                Entry { kind, sizes: info.shape.clone(), file: self.files.len(), bytes: start + from..start + to };
            self.entries.insert(name, entry);
        }
        Ok(())
    }

    fn add_gguf(&mut self, bytes: &[u8]) -> Result<Metadata, String> {
        let header = gguf::read(bytes).map_err(|cause| format!("it is not a whole GGUF file ({cause})"))?;
        for gguf::Listed { name, kind, sizes, bytes } in header.tensors {
            let kind = match kind {
                Some(GGUFTensorType::BF16) => Kind::Float(Float::Bf16),
                Some(GGUFTensorType::F16) => Kind::Float(Float::F16),
                Some(GGUFTensorType::F32) => Kind::Float(Float::F32),
                Some(other) => Blocks::of(other).map_or_else(|| Kind::Other(format!("{other:?}")), Kind::Blocks),
                None => Kind::Other("unknown".into()),
            };
            self.entries.insert(name, Entry { kind, sizes, file: self.files.len(), bytes });
        }
        Ok(header.metadata)
    }
}

pub(super) fn folder_of(path: &Path) -> &Path {
    if path.is_dir() { path } else { path.parent().filter(|up| !up.as_os_str().is_empty()).unwrap_or(Path::new(".")) }
}

fn is(file: &Path, extension: &str) -> bool {
    file.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

fn name_of(file: &Path) -> String {
    file.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The files of the model at `path`.
fn list(path: &Path) -> Result<Vec<PathBuf>, String> {
    path.metadata().map_err(|cause| cause.to_string())?;
    if !path.is_dir() && !is(path, "safetensors") && !is(path, "json") {
        return Ok(parts(path));
    }
    let folder = folder_of(path);
    if folder.join(INDEX).is_file() {
        let index = read_json(&folder.join(INDEX))?;
        let names = index["weight_map"].as_object().into_iter().flatten().filter_map(|(_, name)| name.as_str());
        return Ok(names
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
            .map(|name| folder.join(name))
            .collect());
    }
    let entries = folder.read_dir().map_err(|cause| cause.to_string())?.flatten().map(|entry| entry.path());
    // A hidden file is another system's note about a file, and a projector is no part of the language model.
    let mut files: Vec<_> =
        entries.filter(|file| ![".", "mmproj"].iter().any(|start| name_of(file).starts_with(start))).collect();
    files.sort();
    let having = |extension| files.iter().filter(|file| is(file, extension)).cloned().collect::<Vec<_>>();
    match (having("safetensors"), having("gguf")) {
        (found, _) if !found.is_empty() => Ok(found),
        (_, found) if found.is_empty() => Err("it holds no safetensors or GGUF file".into()),
        (_, found) if found.iter().all(|file| parts(&found[0]).contains(file)) => Ok(parts(&found[0])),
        _ => Err("it holds several GGUF models; name one file".into()),
    }
}

/// All the parts of a file named as `model-00001-of-00003.gguf`, or else the file.
fn parts(file: &Path) -> Vec<PathBuf> {
    let name = name_of(file);
    let split = || {
        let (start, total) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, count) = (start.rsplit_once('-')?.0, total.parse::<u16>().ok().filter(|_| total.len() == 5)?);
        Some((1..=count).map(|part| file.with_file_name(format!("{stem}-{part:05}-of-{total}.gguf"))).collect())
    };
    split().unwrap_or_else(|| vec![file.to_owned()])
}

pub(super) fn read_json(file: &Path) -> Result<serde_json::Value, String> {
    let read = || {
        let mut bytes = Vec::new();
        std::io::Read::read_to_end(&mut open_file(file)?, &mut bytes)?;
        Ok::<_, std::io::Error>(serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes))?)
    };
    read().map_err(|cause| format!("{}: {cause}", file.file_name().unwrap_or_default().display()))
}
