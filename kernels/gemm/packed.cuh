// 4-bit weights, in the order in which the tensor cores take them. moe/repack.cu writes it.
//
// A matrix, or its gate or up half, is cut into strips of 64 rows, and a strip into slabs of 64 columns. Thread t of a
// warpgroup reads 16 bytes of a slab: a word for each step of 16 columns. A word's halves hold the two values of four
// pairs, which are the registers of an `mma` fragment:
//
//   pair i = (row 16 (t / 32) + t % 32 / 4 + 8 (i % 2), columns 16 step + 8 (i / 2) + 2 (t % 4) and the next)
//
// After the values come the slab's scales, then its zero points, each as [t / 4][group][i % 2]. With groups of 128, two
// slabs have theirs between them, so that each is still one copy. An FP4 strip starts with a float for each row.
//
//   INT4:   weight = (value - zero) * scale, the scale of the input's type
//   FP4:    weight = value * 2^(1 - bias) * scale * float. The value's bits become the lowest exponents of the input's
//           type, and the scale is a byte of that type's bits. The product of the two is exact.
//
// The host defines PACKING, GROUP_K (16 to 128), ZERO_POINTS, SHAPE_N, SHAPE_K and INPUT; `Packing` in the space crate
// has the same sizes.

enum Packing { UNPACKED, MXFP4, NVFP4, INT4 };

constexpr bool PACKED = PACKING != UNPACKED, FP4 = PACKED && PACKING != INT4;
constexpr int STRIPS = cdiv(SHAPE_N, 64), SLABS = cdiv(SHAPE_K, 64), SLAB_GROUPS = cdiv(64, GROUP_K), GROUP_SLABS = cdiv(GROUP_K, 64);
constexpr int QUAD_SCALE_BYTES = 2 * SLAB_GROUPS * (FP4 ? 1 : 2), QUAD_ZERO_BYTES = ZERO_POINTS ? 2 * SLAB_GROUPS : 0;
constexpr int VALUE_BYTES = 2048, SCALE_BYTES = 32 * (QUAD_SCALE_BYTES + QUAD_ZERO_BYTES), SLAB_BYTES = VALUE_BYTES + SCALE_BYTES;
constexpr int FLOAT_BYTES = FP4 ? 256 : 0, STRIP_BYTES = FLOAT_BYTES + SLABS * VALUE_BYTES + cdiv(SLABS, GROUP_SLABS) * SCALE_BYTES;

// Where a slab starts in its strip, and where its parts start in it.
DEVICE u32 slab_start(u32 slab) { return FLOAT_BYTES + slab * VALUE_BYTES + slab / GROUP_SLABS * SCALE_BYTES; }
DEVICE u32 values_start(u32 slab) { return slab % GROUP_SLABS ? SCALE_BYTES : 0; }
DEVICE u32 scales_start(u32 slab) { return slab % GROUP_SLABS ? 0 : VALUE_BYTES; }

// Where a bit of a pair's value lies in half a word. Pair 0 is in place, and the others are few shifts from it.
constexpr __device__ int place_of(int pair, int bit) {
  constexpr u64 PLACES = !FP4 ? 0xfedcba9876543210 : INPUT == BF16 ? 0xedba9210c543f876 : 0x06548edc7321fba9;
  return PLACES >> 4 * (4 * pair + bit) & 15;
}

// An FP4 scale's bits are its byte times the first plus the second: all of the exponent, or five bits and a mantissa.
constexpr u32 SCALE_STEP = (INPUT == BF16 ? 1 << 7 : 1 << 10) >> (PACKING == NVFP4 ? 3 : 0);
constexpr u32 SCALE_BASE = PACKING == NVFP4 && INPUT == BF16 ? 0x70007000 : 0;

DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  if constexpr (INPUT == BF16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// A thread's part of a slab.
struct Slab {
  u32 words[4], scales[2], zeros = 0x08080808;

  DEVICE void load(const u8* slab, int number) {
    const int thread = threadIdx.x % 128;
    const u8 *own = slab + scales_start(number) + thread / 4 * QUAD_SCALE_BYTES;
    const u8 *own_zeros = slab + scales_start(number) + 32 * QUAD_SCALE_BYTES + thread / 4 * QUAD_ZERO_BYTES;
    const uint4 values = *(const uint4*)(slab + values_start(number) + 16 * thread);
    const uint2 both = QUAD_SCALE_BYTES == 8 ? *(const uint2*)own : uint2{*(const u32*)own, 0};
    words[0] = values.x, words[1] = values.y, words[2] = values.z, words[3] = values.w, scales[0] = both.x, scales[1] = both.y;
    if constexpr (ZERO_POINTS) zeros = QUAD_ZERO_BYTES == 4 ? *(const u32*)own_zeros : *(const u16*)own_zeros;
  }

  DEVICE void unpack(int step, u32 (&fragment)[4]) const {
    // From this up, the input's type counts in ones.
    constexpr u32 WHOLE = INPUT == BF16 ? 0x43004300 : 0x64006400, ONE = INPUT == BF16 ? 0x3f803f80 : 0x3c003c00, MINUS = 0x80008000;
    UNROLL for (int pair = 0; pair < 4; pair++) {
      const int at = 2 * (step * SLAB_GROUPS / 4) + pair % 2;
      if constexpr (FP4) {
        u32 values = 0;
        UNROLL for (int bit = 0; bit < 4; bit++) {
          const int from = place_of(pair, bit), to = place_of(0, bit);
          values |= (from < to ? words[step] << to - from : words[step] >> from - to) & 0x10001u << to;
        }
        fragment[pair] = fma_pairs(values, __byte_perm(scales[at / 4], 0, 0x4040 + at % 4 * 0x101) * SCALE_STEP + SCALE_BASE, MINUS);
      } else {
        u32 values;  // Left to itself, the compiler takes two instructions for the mask and the `or`.
        asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(values) : "r"(words[step] >> 4 * pair), "r"(WHOLE));
        const u32 centred = fma_pairs(values, ONE, __byte_perm(zeros, WHOLE | MINUS, 0x5050 + at * 0x101));
        fragment[pair] = fma_pairs(centred, __byte_perm(scales[at / 2], 0, at % 2 ? 0x3232 : 0x1010), MINUS);
      }
    }
  }
};
