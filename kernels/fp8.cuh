// Activations to e4m3. Every kernel that quantises does it through these, and so gives the same bits.

DEVICE u32 to_e4m3(float low, float high) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  // Scaling by 2^-120 lines e4m3's exponent up with a float's, subnormals included. Then round to nearest even.
  const auto one = [](float value) {
    const u32 bits = __float_as_uint(fminf(fabsf(value), 448.f) * 0x1p-120f);
    return (__float_as_uint(value) >> 24 & 0x80) | (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
  };
  return one(low) | one(high) << 8;
#endif
}

// The larger of `peak` and the sizes of a pair of 16-bit values.
template <Dtype T>
DEVICE float raised(float peak, u32 pair) {
  return fmaxf(peak, fmaxf(fabsf(widen<T>(pair)), fabsf(widen<T>(pair >> 16))));
}

// The largest among COUNT neighbouring lanes.
template <int COUNT>
DEVICE float shared_peak(float peak) {
  UNROLL for (int lane = COUNT / 2; lane; lane /= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, lane));
  return peak;
}

// For a group whose largest size is `peak`. An exact division is a call, which would serialise a kernel's products.
struct Fp8Scale {
  float scale, inverse;

  DEVICE Fp8Scale(float peak) : scale(fmaxf(peak, 1e-10f) * (1.f / 448.f)), inverse(__fdividef(1.f, scale)) {}

  // Two bytes from a pair of 16-bit values.
  template <Dtype T>
  DEVICE u32 bytes(u32 pair) const {
    return to_e4m3(widen<T>(pair) * inverse, widen<T>(pair >> 16) * inverse);
  }

  template <Dtype T>
  DEVICE uint2 bytes(uint4 pairs) const {
    return {bytes<T>(pairs.x) | bytes<T>(pairs.y) << 16, bytes<T>(pairs.z) | bytes<T>(pairs.w) << 16};
  }
};

template <Dtype T>
DEVICE float raised(float peak, uint4 pairs) {
  return raised<T>(raised<T>(raised<T>(raised<T>(peak, pairs.x), pairs.y), pairs.z), pairs.w);
}
