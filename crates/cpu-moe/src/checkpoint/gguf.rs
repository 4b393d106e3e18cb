//! The header of a GGUF file.
//!
//! The crate's reader of whole files refuses a hyphen in a key, which gpt-oss has. So its parts are called in turn.

use std::error::Error;
use std::ops::Range;

use gguf_rs_lib::format::endian::read_u32;
use gguf_rs_lib::format::{GGUFHeader, GGUFTensorType, GGUFValueType, Metadata, MetadataValue, TensorInfo};

pub(super) struct Header {
    /// A list, such as the tokenizer's, stands as `true`.
    pub(super) metadata: Metadata,
    pub(super) tensors: Vec<Listed>,
}

pub(super) struct Listed {
    pub(super) name: String,
    /// `None` for a type that is newer than the reader, whose bytes are then empty.
    pub(super) kind: Option<GGUFTensorType>,
    /// The outermost first.
    pub(super) sizes: Vec<usize>,
    pub(super) bytes: Range<usize>,
}

pub(super) fn read(file: &[u8]) -> Result<Header, Box<dyn Error>> {
    let (rest, mut metadata) = (&mut &*file, Metadata::new());
    let counts = GGUFHeader::read_from(rest)?;
    for _ in 0..counts.metadata_kv_count {
        let key = MetadataValue::read_from(rest, GGUFValueType::String)?;
        let kind = GGUFValueType::from_u32(read_u32(rest)?)?;
        let value = MetadataValue::read_from(rest, kind)?;
        let kept = if kind == GGUFValueType::Array { MetadataValue::Bool(true) } else { value };
        metadata.insert(key.as_str().unwrap_or_default().to_owned(), kept);
    }
    let infos = (0..counts.tensor_count).map(|_| TensorInfo::read_from(rest)).collect::<Result<Vec<_>, _>>()?;
    let start = (file.len() - rest.len()).next_multiple_of(metadata.tensor_alignment()?) as u64;
    let list = |info: TensorInfo| {
        let (kind, count) = (GGUFTensorType::from_u32(info.tensor_type).ok(), info.checked_element_count()?);
        let from = start.checked_add(info.offset)?;
        let to = from.checked_add(kind.map_or(Some(0), |kind| kind.checked_calculate_size(count))?)?;
        let sizes = info.dimensions.iter().rev().map(|&size| size as usize).collect();
        (to <= file.len() as u64).then_some(Listed { name: info.name, kind, sizes, bytes: from as usize..to as usize })
    };
    let tensors = infos.into_iter().map(list).collect::<Option<_>>().ok_or("a tensor lies past its end")?;
    Ok(Header { metadata, tensors })
}
