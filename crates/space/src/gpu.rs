//! The facts about a GPU that constraints and cost models need.

use serde::{Deserialize, Serialize};

/// The size and speed of one NVIDIA GPU. To describe another, start from [`GpuLimits::h100`] and set the fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GpuLimits {
    /// The name that the driver reports.
    pub name: String,
    /// Major and minor version, such as `(9, 0)`.
    pub compute_capability: (u32, u32),
    /// The number of streaming multiprocessors.
    pub sm_count: u32,
    /// The most shared memory that one block can opt in to.
    pub shared_bytes_per_block: u32,
    /// The shared memory that the blocks on one multiprocessor divide.
    pub shared_bytes_per_sm: u32,
    /// The 32-bit registers of one multiprocessor.
    pub registers_per_sm: u32,
    /// The most threads resident on one multiprocessor.
    pub threads_per_sm: u32,
    /// The size of the L2 cache.
    pub l2_bytes: u64,
    /// The size of device memory.
    pub memory_bytes: u64,
    /// The peak bandwidth of device memory.
    pub memory_bytes_per_s: f64,
    /// The peak clock of the multiprocessors.
    pub clock_hz: f64,
}

impl GpuLimits {
    /// The cards whose native tables this one may take, the nearest first by the memory's rate for each SM.
    #[doc(hidden)]
    pub fn lenders(&self) -> Vec<&'static str> {
        let mut cards = vec!["NVIDIA H100 80GB HBM3", "NVIDIA H200"];
        // Theirs are 23 and 33 GB/s.
        if self.memory_bytes_per_s > 28e9 * f64::from(self.sm_count) {
            cards.reverse();
        }
        cards.retain(|&card| self.compute_capability == (9, 0) && card != self.name);
        cards
    }

    /// The H100 SXM with 80 GB of HBM3, by its data sheet.
    pub fn h100() -> Self {
        Self {
            name: "NVIDIA H100 80GB HBM3".to_owned(),
            compute_capability: (9, 0),
            sm_count: 132,
            shared_bytes_per_block: 227 << 10,
            shared_bytes_per_sm: 228 << 10,
            registers_per_sm: 64 << 10,
            threads_per_sm: 2048,
            l2_bytes: 50 << 20,
            memory_bytes: 80_000_000_000,
            memory_bytes_per_s: 3.35e12,
            clock_hz: 1.98e9,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_hopper_card_borrows_and_from_the_nearest_first() {
        let card = |name: &str, sm_count, memory_bytes_per_s, major| {
            let compute_capability = (major, 0);
            GpuLimits { name: name.into(), sm_count, memory_bytes_per_s, compute_capability, ..GpuLimits::h100() }
        };
        let [h100, h200] = ["NVIDIA H100 80GB HBM3", "NVIDIA H200"];
        assert_eq!(card("NVIDIA H100 PCIe", 114, 1.8e12, 9).lenders(), [h100, h200]);
        assert_eq!(card("NVIDIA H20", 78, 3.6e12, 9).lenders(), [h200, h100]);
        assert_eq!(card(h200, 132, 4.3e12, 9).lenders(), [h100]);
        assert!(card("NVIDIA B200", 148, 7e12, 10).lenders().is_empty());
    }
}
