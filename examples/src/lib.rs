//! What the examples and their tests share: test data on the host, and the part of an engine that owns the GPU.

#[cfg(feature = "cuda")]
mod gpu;

#[cfg(feature = "cuda")]
pub use gpu::{Buffer, Gpu};
use half::bf16;

/// Bell-shaped random numbers.
pub fn normal(random: &mut fastrand::Rng, count: usize, deviation: f32) -> Vec<f32> {
    (0..count).map(|_| (random.f32() + random.f32() + random.f32() - 1.5) * 2.0 * deviation).collect()
}

/// The same in bfloat16.
pub fn normal_bf16(random: &mut fastrand::Rng, count: usize, deviation: f32) -> Vec<bf16> {
    normal(random, count, deviation).into_iter().map(bf16::from_f32).collect()
}

/// Random e4m3 values between -2 and 2.
pub fn random_fp8(random: &mut fastrand::Rng, count: usize) -> Vec<u8> {
    (0..count).map(|_| random.u8(0x20..0x40) | random.u8(..) & 0x80).collect()
}

/// The value of an e4m3 byte.
pub fn from_fp8(byte: u8) -> f32 {
    f32::from_bits(u32::from(byte & 0x80) << 24 | u32::from(byte & 0x7f) << 20) * 2.0_f32.powi(120)
}

/// The error of `got` relative to `wanted`, in the Frobenius norm. It is NaN if any value is.
pub fn relative_error(pairs: impl IntoIterator<Item = (f32, f32)>) -> f32 {
    let add = |(error, size): (f64, f64), (got, wanted): (f32, f32)| {
        (error + f64::from(got - wanted).powi(2), size + f64::from(wanted).powi(2))
    };
    let (error, size) = pairs.into_iter().fold((0.0, 0.0), add);
    (error / size).sqrt() as f32
}
