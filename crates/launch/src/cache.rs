//! The binary cache: one file for each compile, named by a hash of all that went into it.
//!
//! A file is a checksum line, a JSON line and the cubin. A compile that is bound to fail is kept too, so that it is
//! not tried twice. Compiling needs no GPU, so a cache filled on one machine serves another.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::Error;

/// What a launch must know about a cubin.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Binary {
    pub symbol: String,
    pub threads: u32,
    pub shared_bytes: u32,
    /// Null pointers that Triton expects after the kernel's own parameters.
    pub scratch_pointers: u32,
    /// The layout that the compiler chose for each TMA descriptor, in order.
    pub descriptors: Vec<DescriptorLayout>,
    pub compile_s: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DescriptorLayout {
    pub swizzle: u32,
    pub elem_size: u32,
    pub elem_type: u32,
    pub block_size: Vec<u32>,
}

/// A binary, or the compiler's reason.
pub type Compiled = Result<Binary, String>;

/// What came of one try at a compile.
pub enum Answer {
    /// What this job always gives, and the cubin if it compiled.
    Lasting(Compiled, Vec<u8>),
    /// The process died or ran out of something. It should be replaced.
    Died(String),
    /// It is still compiling. Dropping the process ends that.
    Late,
}

/// The file for one compile, whose `key` is all that shapes it beside the compiler and the source.
pub fn path(
    cache_dir: &Path,
    (compiler, version): (&str, &str),
    source_digest: &str,
    key: &serde_json::Value,
) -> PathBuf {
    let folder = cache_dir.join(format!("{compiler}_{}", version.replace(|c: char| !c.is_ascii_alphanumeric(), "_")));
    folder.join(digest(format!("{source_digest}{key}").as_bytes()) + ".bin")
}

/// 128 bits of SHA-256, in hexadecimal.
pub fn digest(bytes: &[u8]) -> String {
    Sha256::digest(bytes)[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The entry and its cubin, unless the file is missing or damaged.
pub fn read(path: &Path) -> Option<(Compiled, Vec<u8>)> {
    let bytes = fs::read(path).ok()?;
    let (checksum, rest) = first_line(&bytes)?;
    let (header, cubin) = first_line(rest).filter(|_| checksum == digest(rest).as_bytes())?;
    Some((serde_json::from_slice(header).ok()?, cubin.to_vec()))
}

fn first_line(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    bytes.iter().position(|&byte| byte == b'\n').map(|end| (&bytes[..end], &bytes[end + 1..]))
}

pub fn write(path: &Path, compiled: &Compiled, cubin: &[u8]) -> Result<(), Error> {
    let body = [serde_json::json!(compiled).to_string().as_bytes(), b"\n", cubin].concat();
    put(path, &[digest(&body).as_bytes(), b"\n", &body].concat())
}

/// Writes by renaming, since other processes may be reading or writing the same file.
pub fn put(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    let attempt = || -> io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        let mut file = tempfile::Builder::new().make_in(folder, |name| fs::File::create_new(name))?;
        file.write_all(bytes)?;
        file.persist(path)?;
        Ok(())
    };
    attempt().map_err(|cause| Error::Cache { path: path.to_owned(), cause })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_reads_back_and_any_damage_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("sm90/entry.bin");
        let compiled = Ok(Binary { symbol: "kernel".into(), threads: 128, ..Binary::default() });
        write(&path, &compiled, b"\x7fELF\nbody").unwrap();
        assert_eq!(read(&path), Some((compiled, b"\x7fELF\nbody".to_vec())));

        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&whole[..at], &flipped] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(read(&path), None, "damage at byte {at}");
            }
        }
    }
}
