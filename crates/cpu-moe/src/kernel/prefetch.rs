//! Asks for weights before they are needed, at an even pace.
//!
//! Only the first sweep of a pass reads new weights. Left to the hardware, memory would idle during the other sweeps
//! and the multiplier would idle during the first. So a pass of several sweeps fetches all of the next pass's weights.
//! A pass of one sweep is a plain stream, and only stays a little ahead of itself.

use super::{Coding, FEW_TOKENS, Pass};
use crate::Prefetch;
use crate::weights::{GROUP, LINE};

/// How far ahead a stream fetches: 30 GB/s times a memory latency of 130 ns.
const LEAD_BYTES: usize = 4096;

/// Whether the hardware follows a stream faster without help, if the multiplies keep up with it. Zen 4 does, by a fifth.
fn streams_unaided() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        static IS_AMD: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
            raw_cpuid::CpuId::new().get_vendor_info().is_some_and(|vendor| vendor.as_str() == "AuthenticAMD")
        });
        *IS_AMD
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// A cursor over two runs of memory, one after the other.
#[derive(Clone, Copy)]
pub(super) struct Fetcher {
    next: *const u8,
    end: *const u8,
    then: [*const u8; 2],
    bytes_per_step: usize,
    level: Prefetch,
}

impl Fetcher {
    /// For `sweeps` sweeps over the depths of `pass`, each of which calls [`Self::step`] once for each [`GROUP`].
    #[inline(always)]
    pub(super) fn new(pass: &Pass<'_>, sweeps: usize) -> Self {
        let Pass { weights, upcoming, upcoming_header: header_bytes, prefetch: level, .. } = *pass;
        let head = &upcoming[..upcoming.len().min(header_bytes + LEAD_BYTES)];
        let keeps_up = matches!(pass.coding, Coding::Int8) && pass.tiles.rows <= FEW_TOKENS;
        let (first, then): (&[u8], &[u8]) = match (level, sweeps) {
            (Prefetch::Off, _) => (&[], &[]),
            // It cannot foresee a jump, though.
            (Prefetch::L2, 1) if keeps_up && streams_unaided() => {
                (if upcoming.as_ptr() == weights.as_ptr_range().end { &[] } else { head }, &[])
            }
            (_, 1) => (&weights[LEAD_BYTES.min(weights.len())..], head),
            _ => (upcoming, &[]),
        };
        let steps = sweeps * pass.depths.len() / GROUP;
        let bytes_per_step = (first.len() + then.len()).div_ceil(steps).next_multiple_of(LINE);
        let (first, then) = (first.as_ptr_range(), then.as_ptr_range());
        Self { next: first.start, end: first.end, then: [then.start, then.end], bytes_per_step, level }
    }

    #[inline(always)]
    pub(super) fn step(&mut self) {
        let stop = self.begin_step();
        self.fetch_to(stop);
    }

    /// Where this step ends, for a caller that spreads it over its work.
    #[inline(always)]
    pub(super) fn begin_step(&mut self) -> *const u8 {
        if self.next >= self.end {
            [self.next, self.end] = self.then;
            self.then[0] = self.end;
        }
        self.next.wrapping_add(self.bytes_per_step).min(self.end)
    }

    /// One line of a step, unless it has ended.
    #[cfg(any(test, target_arch = "x86_64"))]
    #[inline(always)]
    pub(super) fn fetch_one(&mut self, stop: *const u8) {
        if self.next < stop {
            if self.level == Prefetch::L1 {
                fetch::<true>(self.next)
            } else {
                fetch::<false>(self.next)
            }
            self.next = self.next.wrapping_add(LINE);
        }
    }

    #[inline(always)]
    pub(super) fn fetch_to(&mut self, stop: *const u8) {
        match self.level {
            Prefetch::L1 => self.advance::<true>(stop),
            _ => self.advance::<false>(stop),
        }
    }

    #[inline(always)]
    fn advance<const FIRST_LEVEL: bool>(&mut self, stop: *const u8) {
        while self.next < stop {
            fetch::<FIRST_LEVEL>(self.next);
            self.next = self.next.wrapping_add(LINE);
        }
    }
}

/// Starts to load a cache line into the first or the second level. Any address will do.
#[inline(always)]
pub(crate) fn fetch<const FIRST_LEVEL: bool>(line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if FIRST_LEVEL { _mm_prefetch::<_MM_HINT_T0>(line.cast()) } else { _mm_prefetch::<_MM_HINT_T1>(line.cast()) }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every AArch64 processor has the instruction, and it never faults.
    unsafe {
        std::arch::asm!(
            "prfm pldl{}keep, [{}]",
            const if FIRST_LEVEL { 1 } else { 2 }, in(reg) line,
            options(nostack, readonly, preserves_flags),
        );
    }
    let _ = line;
}
