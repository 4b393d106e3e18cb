//! The visible devices, and their limits.

use std::ffi::CStr;

use cust::sys::{CUdevice, CUdevice_attribute as Attribute, CUresult};
use tiletune_space::GpuLimits;

use super::calls::{self, Failure, check};
use crate::cu;

pub fn devices() -> Result<Vec<GpuLimits>, Failure> {
    // SAFETY: it takes no pointer.
    let status = unsafe { calls::cuInit(0) };
    if status.is(CUresult::CUDA_ERROR_NO_DEVICE) {
        return Ok(Vec::new());
    }
    check("the NVIDIA driver does not start", status)?;
    let (mut version, mut count) = (0, 0);
    // SAFETY: the driver writes one integer.
    unsafe { cu!(cuDriverGetVersion(&mut version)) }?;
    if version < 12000 {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(Failure::new(format!(
            "the NVIDIA driver is for CUDA {major}.{minor}; install one for 12.0 or later"
        )));
    }
    // SAFETY: the driver writes one integer.
    unsafe { cu!(cuDeviceGetCount(&mut count)) }?;
    (0..count.cast_unsigned()).map(|ordinal| limits(device(ordinal)?)).collect()
}

/// One of the visible devices. It starts the driver if need be.
pub fn device(ordinal: u32) -> Result<CUdevice, Failure> {
    let mut device = 0;
    // SAFETY: the driver writes one handle.
    unsafe { cu!(cuInit(0)).and_then(|()| cu!(cuDeviceGet(&mut device, ordinal.cast_signed()))) }.map(|()| device)
}

/// The device of the calling thread's current context.
pub fn current_device() -> Result<CUdevice, Failure> {
    let mut device = 0;
    // SAFETY: the driver writes one handle.
    unsafe { cu!(cuCtxGetDevice(&mut device)) }.map(|()| device)
}

pub fn limits(device: CUdevice) -> Result<GpuLimits, Failure> {
    let get = |attribute| {
        let mut value = 0;
        // SAFETY: the driver writes one integer.
        unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value.cast_unsigned())
    };
    let (mut gpu, mut name, mut memory_bytes) = (GpuLimits::h100(), [0_u8; 256], 0);
    // SAFETY: the driver writes at most 255 bytes of a name, and one size.
    unsafe {
        cu!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        cu!(cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
    }
    gpu.name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
    gpu.compute_capability = (
        get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
        get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
    );
    gpu.sm_count = get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    gpu.shared_bytes_per_block = get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
    gpu.shared_bytes_per_sm = get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?;
    gpu.registers_per_sm = get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR)?;
    gpu.threads_per_sm = get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
    gpu.l2_bytes = get(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?.into();
    gpu.memory_bytes = memory_bytes as u64;
    gpu.clock_hz = 1e3 * f64::from(get(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?);
    // Two transfers a clock, of which a copy reaches nine tenths.
    let bus_bytes = f64::from(get(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?) / 8.0;
    let rate = 0.9 * 2e3 * f64::from(get(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?) * bus_bytes;
    gpu.memory_bytes_per_s = if rate > 0.0 { rate } else { gpu.memory_bytes_per_s };
    Ok(gpu)
}
