//! The binary of `kernels/harness/`, which makes test data and references.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tiletune_launch::Error;
use tiletune_launch::cache::{self, Binary};
use tiletune_launch::nvrtc::{Nvrtc, Version, driver_version, suits};

const HARNESS: &str = concat!(
    include_str!("../kernels/harness/elements.cuh"),
    include_str!("../kernels/harness/data.cu"),
    include_str!("../kernels/harness/reference.cu"),
);

/// The cache file that holds the harness for this architecture, compiled now if need be.
///
/// A machine with no NVRTC takes one that was compiled elsewhere, by a version that suits its driver.
pub fn harness(cache_dir: &Path, arch: u32, nvrtc: Result<Arc<Nvrtc>, Error>) -> Result<PathBuf, Error> {
    let (folder, stem) = (cache_dir.join("harness"), format!("sm{arch}-{}", cache::digest(HARNESS.as_bytes())));
    let nvrtc = match nvrtc {
        Ok(nvrtc) => nvrtc,
        Err(error) => return brought(&folder, &stem, driver_version()).ok_or(error),
    };
    let path = folder.join(format!("{stem}-nvrtc-{}.bin", nvrtc.version()));
    if cache::read(&path).is_none() {
        let cubin = nvrtc.compile(HARNESS, &[format!("--gpu-architecture=sm_{arch}")]).map_err(|failure| {
            Error::Toolchain(format!("NVRTC {} cannot compile for sm_{arch}: {}", nvrtc.version(), failure.log))
        })?;
        cache::write(&path, &Ok(Binary::default()), &cubin)?;
    }
    Ok(path)
}

/// The newest harness in a folder that a driver can load.
fn brought(folder: &Path, stem: &str, driver: Option<Version>) -> Option<PathBuf> {
    let major = |path: &Path| match path.file_stem()?.to_str()?.strip_prefix(stem)? {
        "" => Some(0),
        tag => tag.strip_prefix("-nvrtc-")?.split('.').next()?.parse().ok(),
    };
    let paths = folder.read_dir().ok()?.flatten().map(|entry| entry.path());
    let usable = paths.filter_map(|path| Some((major(&path)?, path)));
    usable.filter(|(major, path)| suits(*major, driver) && cache::read(path).is_some()).max().map(|(_, path)| path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_harness_from_elsewhere_must_suit_the_driver() {
        let folder = tempfile::tempdir().unwrap();
        let [old, new] = ["12.9", "13.0"].map(|version| folder.path().join(format!("sm90-a-nvrtc-{version}.bin")));
        cache::write(&new, &Ok(Binary::default()), b"").unwrap();
        assert_eq!(brought(folder.path(), "sm90-a", Some((12, 8))), None);
        cache::write(&old, &Ok(Binary::default()), b"").unwrap();
        assert_eq!(brought(folder.path(), "sm90-a", Some((12, 8))), Some(old));
        assert_eq!(brought(folder.path(), "sm90-a", Some((13, 1))), Some(new));
        assert_eq!(brought(folder.path(), "sm80-a", None), None);
    }
}
