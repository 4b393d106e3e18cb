// Activations to e4m3, with one fp32 scale for each row and GROUP columns.
//
//   scale[row, g] = max |x[row, g * GROUP ...]| / 448        q[row, k] = round(x[row, k] / scale[row, k / GROUP])
//
// x and q are row-major with COLUMNS columns; scale[row, g] is at row * row_stride + g * group_stride. LANES threads
// share a group, and each takes 8 columns at a time. The host defines COLUMNS, GROUP, LANES and INPUT.

static_assert(COLUMNS % 8 == 0 && GROUP % 8 == 0, "a thread loads 8 columns");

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

DEVICE void load_eight(const u16* at, float (&values)[8]) {
  const uint4 words = *(const uint4*)at;
  const u32 pairs[4] = {words.x, words.y, words.z, words.w};
  UNROLL for (int i = 0; i < 8; i++) values[i] = widen<INPUT>(pairs[i / 2] >> i % 2 * 16);
}

extern "C" __global__ void __launch_bounds__(256)
    quantise(const u16* x, u8* q, float* scales, int rows, int row_stride, int group_stride) {
  constexpr int GROUPS = cdiv(COLUMNS, GROUP);
  await_earlier_kernels();
  const u64 team = ((u64)blockIdx.x * blockDim.x + threadIdx.x) / LANES, row = team / GROUPS;
  const int group = team % GROUPS, first = group * GROUP + threadIdx.x % LANES * 8;
  const int end = row < rows ? min(COLUMNS, (group + 1) * GROUP) : 0;

  float values[8], most = 1e-10f;
  for (int column = first; column < end; column += 8 * LANES) {
    load_eight(x + row * COLUMNS + column, values);
    UNROLL for (float value : values) most = fmaxf(most, fabsf(value));
  }
  UNROLL for (int lane = LANES / 2; lane; lane /= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, lane));

  const float inverse = 448.f / most;
  for (int column = first; column < end; column += 8 * LANES) {
    if (GROUP > 8 * LANES) load_eight(x + row * COLUMNS + column, values);
    u32 pairs[4];
    UNROLL for (int i = 0; i < 4; i++) pairs[i] = to_e4m3(values[2 * i] * inverse, values[2 * i + 1] * inverse);
    *(uint2*)(q + row * COLUMNS + column) = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
  }
  if (end && threadIdx.x % LANES == 0) scales[row * row_stride + (u64)group * group_stride] = most / 448.f;
}
