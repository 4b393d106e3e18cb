// A checkpoint's 4-bit experts into the order of gemm/packed.cuh. A block writes one strip.
//
// Each expert has ROWS rows of SHAPE_K values, 8 in a word from its low end, and a scale for each STORED_GROUP columns.
//
//   ORDER    values       scales       zero points
//   ROWS     [n][k / 8]   [n][group]   [n / 8][group]
//   GPTQ     [k / 8][n]   [group][n]   [group][n / 8], less one
//   AWQ      [k][n / 8]   [group][n]   [group][n / 8]; a word holds rows 0, 2, 4, 6, 1, 3, 5, 7
//
// An MXFP4 scale is a power of two, kept as its distance from its row's largest. An NVFP4 scale is e4m3, and `factors`
// has one more for each expert's half. The host defines what packed.cuh needs, STORED_GROUP and HALVES.

enum Order : u32 { BY_ROWS, GPTQ, AWQ };

constexpr int ROWS = HALVES * SHAPE_N, GROUPS = SHAPE_K / STORED_GROUP;

// One row of one expert.
struct Row {
  const u32 *values, *zeros;
  const u8* scales;
  Order order;
  int n;

  DEVICE u32 across(const u32* words, int line) const {
    return words[line * (ROWS / 8) + n / 8] >> 4 * (order == AWQ ? n % 2 * 4 + n % 8 / 2 : n % 8) & 15;
  }
  DEVICE u32 value(int k) const {
    return order == AWQ ? across(values, k) : values[order == GPTQ ? k / 8 * ROWS + n : n * (SHAPE_K / 8) + k / 8] >> k % 8 * 4 & 15;
  }
  DEVICE u32 scale(int group) const {
    const int at = order == BY_ROWS ? n * GROUPS + group : group * ROWS + n;
    return FP4 ? scales[at] : ((const u16*)scales)[at];
  }
  DEVICE u32 zero(int group) const {
    return order == BY_ROWS ? zeros[n / 8 * GROUPS + group] >> n % 8 * 4 & 15 : across(zeros, group) + (order == GPTQ) & 15;
  }
};

// An FP4 scale's byte, or 0 for one that is zero or too small to show beside its row's largest.
DEVICE u32 scale_byte(u32 stored, int largest) {
  if constexpr (PACKING == MXFP4) return max((INPUT == BF16 ? 254 : 30) - (largest - (int)stored), 0);
  const float size = __uint_as_float((stored & 0x7f) << 20) * 0x1p120f;
  return size == 0.f ? 0 : (__float_as_uint(size) >> 20) - (127 - 22) * 8;
}

extern "C" __global__ void __launch_bounds__(128)
    repack(const u32* values, const u8* scales, const u32* zeros, const float* factors, Order order, u32 interleaved, u8* packed) {
  await_earlier_kernels();
  const int thread = threadIdx.x, half = blockIdx.x / STRIPS % HALVES;
  const u64 expert = blockIdx.x / STRIPS / HALVES;
  u8* const strip = packed + (u64)blockIdx.x * STRIP_BYTES;

  // Rows past the last repeat it, and columns past the last meet zeros of the input.
  Row rows[2];
  int largest[2] = {};
  UNROLL for (int i = 0; i < 2; i++) {
    const int own = thread / 32 * 16 + thread % 32 / 4 + 8 * i, n = min((int)(blockIdx.x % STRIPS) * 64 + own, SHAPE_N - 1);
    rows[i] = {values + expert * ROWS * (SHAPE_K / 8), zeros + expert * (ROWS / 8) * GROUPS, scales + expert * ROWS * GROUPS * (FP4 ? 1 : 2),
               order, interleaved ? n * HALVES + half : half * SHAPE_N + n};
    for (int group = 0; PACKING == MXFP4 && group < GROUPS; group++) largest[i] = max(largest[i], (int)rows[i].scale(group));
    if (FP4 && thread % 4 == 0) ((float*)strip)[own] = PACKING == MXFP4 ? ldexpf(1.f, largest[i] - 128) : 128.f * factors[expert * HALVES + half];
  }

  for (int slab = 0; slab < SLABS; slab++) {
    u8* const start = strip + slab_start(slab);
    u32 words[4] = {};
    UNROLL for (int step = 0; step < 4; step++)
      UNROLL for (int e = 0; e < 8; e++) {
        const int pair = e / 2, k = min(64 * slab + 16 * step + pair / 2 * 8 + thread % 4 * 2 + e % 2, SHAPE_K - 1);
        u32 value = rows[pair % 2].value(k);
        if constexpr (PACKING == NVFP4) {
          const u32 scale = rows[pair % 2].scale(k / STORED_GROUP);
          value = scale & 0x7f ? value ^ scale >> 7 << 3 : 0;
        }
        UNROLL for (int bit = 0; bit < 4; bit++) words[step] |= (value >> bit & 1) << place_of(pair, bit) + e % 2 * 16;
      }
    ((uint4*)(start + values_start(slab)))[thread] = {words[0], words[1], words[2], words[3]};

    if (thread % 4 || slab % GROUP_SLABS) continue;
    UNROLL for (int at = 0; at < 2 * SLAB_GROUPS; at++) {
      const int group = min(64 * slab + at / 2 * GROUP_K, SHAPE_K - 1) / STORED_GROUP, place = thread / 4 * 2 * SLAB_GROUPS + at;
      const u32 scale = rows[at % 2].scale(group);
      if constexpr (FP4) start[VALUE_BYTES + place] = scale_byte(scale, largest[at % 2]);
      else ((u16*)(start + VALUE_BYTES))[place] = scale;
      if constexpr (ZERO_POINTS) start[VALUE_BYTES + 32 * QUAD_SCALE_BYTES + place] = rows[at % 2].zero(group);
    }
  }
}
