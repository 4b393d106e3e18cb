//! Intel AMX. Stable Rust has neither its intrinsics nor its detection, so both are spelt out here.
//!
//! The compiler never allocates tile registers, so they keep their contents between the `asm!` blocks, and blocks that
//! are not `pure` keep their order.

use std::arch::asm;
use std::arch::x86_64::{__cpuid_count, _xgetbv};
use std::marker::PhantomData;
use std::sync::LazyLock;

use super::TILE_ROWS;
use super::tile::{ROW_BYTES, TileUnit};

/// The numbers of the tile configuration and the tile data among the processor's state components.
const XTILECFG: u32 = 17;
const XTILEDATA: u32 = 18;

/// What keeps this process from using AMX, if anything does.
pub(crate) fn missing() -> Option<&'static str> {
    static MISSING: LazyLock<Option<&str>> = LazyLock::new(|| detect().err());
    *MISSING
}

fn detect() -> Result<(), &'static str> {
    let require = |present: bool, reason| if present { Ok(()) } else { Err(reason) };
    let bit = |register: u32, bit: u32| register >> bit & 1 == 1;

    // Leaf 7 lists AMX-TILE and AMX-INT8. Palette 1 is by definition eight registers of 16 rows by 64 bytes.
    require(__cpuid_count(0, 0).eax >= 7, "the processor lacks AMX")?;
    let features = __cpuid_count(7, 0).edx;
    require(bit(features, 24) && bit(features, 25), "the processor lacks AMX")?;

    let disabled = "the operating system has not enabled the tile registers";
    require(bit(__cpuid_count(1, 0).ecx, 27), disabled)?;
    // SAFETY: that bit, OSXSAVE, says that `xgetbv` may be used.
    let enabled = unsafe { _xgetbv(0) } as u32;
    require(bit(enabled, XTILECFG) && bit(enabled, XTILEDATA), disabled)?;
    request_permission()
}

/// Linux kills a process at its first use of tile data unless it has asked. The answer holds for all its threads.
#[cfg(target_os = "linux")]
fn request_permission() -> Result<(), &'static str> {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    // SAFETY: this request takes two integers and touches none of our memory.
    match unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, libc::c_long::from(XTILEDATA)) } {
        0 => Ok(()),
        _ => Err("the kernel refused the use of tile data (arch_prctl ARCH_REQ_XCOMP_PERM, Linux 5.16 or later)"),
    }
}

#[cfg(not(target_os = "linux"))]
fn request_permission() -> Result<(), &'static str> {
    Err("AMX is only supported on Linux")
}

/// The operand of `ldtilecfg`. Reserved bytes, and the entries of registers that do not exist, must be zero.
#[repr(C, align(64))]
struct TileConfig {
    palette: u8,
    start_row: u8,
    reserved: [u8; 14],
    row_bytes: [[u16; 8]; 2],
    rows: [[u8; 8]; 2],
}

const _: () = {
    assert!(size_of::<TileConfig>() == 64);
    assert!(std::mem::offset_of!(TileConfig, row_bytes) == 16 && std::mem::offset_of!(TileConfig, rows) == 48);
};

static FULL_TILES: TileConfig = TileConfig {
    palette: 1,
    start_row: 0,
    reserved: [0; 14],
    row_bytes: [[ROW_BYTES as u16; 8], [0; 8]],
    rows: [[TILE_ROWS as u8; 8], [0; 8]],
};

/// This thread's tile registers, configured. It cannot be sent, since the configuration belongs to the thread.
///
/// One lasts for a single multiply: other libraries on the caller's thread may configure the registers differently.
pub(super) struct Amx(PhantomData<*const ()>);

impl Amx {
    /// # Safety
    /// [`missing`] must have found nothing, and this thread must have no other `Amx`.
    pub(super) unsafe fn configure() -> Self {
        // SAFETY: the caller vouches for the instruction, and the operand is a valid configuration.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &raw const FULL_TILES, options(nostack, readonly, preserves_flags)) };
        Self(PhantomData)
    }
}

impl Drop for Amx {
    /// Spares every later context switch from saving 8 KiB of registers.
    fn drop(&mut self) {
        // SAFETY: `self` proves that the instruction may be used.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
    }
}

impl TileUnit for Amx {
    #[inline(always)]
    fn zero<const TILE: u8>(&mut self) {
        // SAFETY: `self` proves that the registers are configured.
        unsafe { asm!("tilezero tmm{}", const TILE, options(nostack, nomem, preserves_flags)) };
    }

    #[inline(always)]
    unsafe fn load<const TILE: u8>(&mut self, from: *const u8, stride: usize) {
        // SAFETY: the registers are configured, and the caller vouches for the memory.
        unsafe {
            asm!(
                "tileloadd tmm{}, [{} + {} * 1]",
                const TILE, in(reg) from, in(reg) stride,
                options(nostack, readonly, preserves_flags),
            );
        }
    }

    #[inline(always)]
    unsafe fn stream<const TILE: u8>(&mut self, from: *const u8, stride: usize) {
        // SAFETY: the registers are configured, and the caller vouches for the memory.
        unsafe {
            asm!(
                "tileloaddt1 tmm{}, [{} + {} * 1]",
                const TILE, in(reg) from, in(reg) stride,
                options(nostack, readonly, preserves_flags),
            );
        }
    }

    #[inline(always)]
    unsafe fn store<const TILE: u8>(&mut self, to: *mut u8, stride: usize) {
        // SAFETY: the registers are configured, and the caller vouches for the memory.
        unsafe {
            asm!(
                "tilestored [{} + {} * 1], tmm{}",
                in(reg) to, in(reg) stride, const TILE,
                options(nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    fn dot<const SUMS: u8, const SIGNED: u8, const UNSIGNED: u8>(&mut self) {
        const { assert!(SUMS != SIGNED && SUMS != UNSIGNED && SIGNED != UNSIGNED) };
        // SAFETY: the registers are configured with matching shapes, and differ.
        unsafe {
            asm!(
                "tdpbsud tmm{}, tmm{}, tmm{}",
                const SUMS, const SIGNED, const UNSIGNED,
                options(nostack, nomem, preserves_flags),
            );
        }
    }
}
