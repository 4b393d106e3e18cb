//! Typed search spaces for kernel configs.
//!
//! A kernel's author thinks in a config struct, and a search thinks in [`Point`]s. A [`Space`] joins the two: it lists
//! the values to try for each field, says why a config cannot run, and may predict how fast it will be. [`Gemm`] makes
//! that prediction for tiled matrix products on a GPU.
//!
//! ```
//! use tiletune_space::{Rejection, Space};
//!
//! #[derive(Clone, Debug, PartialEq)]
//! struct Config {
//!     block: u32,
//!     prefetch: bool,
//! }
//!
//! let space = Space::new(Config { block: 64, prefetch: false })
//!     .axis("block", [32, 64, 128], |c| &mut c.block)
//!     .axis("prefetch", [false, true], |c| &mut c.prefetch)
//!     .require(|c, batch_size| match c.block <= 4 * batch_size {
//!         true => Ok(()),
//!         false => Err(Rejection::new("the block is mostly padding")),
//!     });
//!
//! let point = space.point(&Config { block: 128, prefetch: true });
//! assert_eq!(space.points().count(), 6);
//! assert!(space.admit(&point, 32).is_ok());
//! assert!(space.admit(&point, 16).is_err());
//! ```

mod axis;
mod estimate;
mod gemm;
mod gpu;
mod native;
mod space;
mod tile;

pub use axis::{Axis, AxisValue, Point};
pub use estimate::Estimate;
pub use gemm::Gemm;
pub use gpu::GpuLimits;
pub use native::{Cluster, NativeBlock, NativeGemm, NativePath, NativeTile, Packing, Segments};
pub use space::{Rejection, Space};
pub use tile::{GemmTile, TileAxes};
