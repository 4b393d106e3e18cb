//! Fetches the next pass's weights at an even pace during this one.
//!
//! Only the first tile of a pass reads new weights. Left to the hardware, memory would idle during the other tiles and
//! the multiplier would idle during the first.

use crate::weights::LINE;

#[derive(Clone, Copy)]
pub(super) struct Prefetch {
    next: *const u8,
    end: *const u8,
    bytes_per_step: usize,
}

impl Prefetch {
    /// Spreads `bytes` over `steps` calls of [`Self::step`].
    #[inline(always)]
    pub(super) fn new(bytes: &[u8], steps: usize) -> Self {
        let range = bytes.as_ptr_range();
        Self { next: range.start, end: range.end, bytes_per_step: bytes.len().div_ceil(steps).next_multiple_of(LINE) }
    }

    #[inline(always)]
    pub(super) fn step(&mut self) {
        let stop = self.next.wrapping_add(self.bytes_per_step).min(self.end);
        while self.next < stop {
            fetch(self.next);
            self.next = self.next.wrapping_add(LINE);
        }
    }
}

#[inline(always)]
fn fetch(line: *const u8) {
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(line.cast());
    }
    // SAFETY: every AArch64 processor has the instruction, and it never faults.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
    let _ = line;
}
