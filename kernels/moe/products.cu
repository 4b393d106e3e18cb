// The two products of an expert layer. A slot is token * TOP_K + choice, and `slots` lists those of this rank by expert.
// For row r of that list, with expert e:
//
//   up (GATHER):  activated[r, n]      = activate(x[slots[r] / TOP_K] . w1[e, n] + b1[e, n], the same for row SHAPE_N + n)
//   down:         partial[slots[r], n] = activated[r] . w2[e, n] + b2[e, n]
//
// The list has no padding, so it suits any tile. `tiles[0].x` is the number of row tiles, `tiles[0].y` the counter of
// claims, the down product's `tiles[0].z` that of the handover, and `tiles[1 + t]` the Segment of row tile t; route.cu
// writes them. FP8 that is not block-scaled has a scale for each input row, and one for each expert or, with PER_CHANNEL,
// for each weight row. The host defines TOP_K, PER_CHANNEL, HAS_BIAS and ACTIVATION, which is a call of one of the
// functions below on `gate` and `up`.
//
// What the kernel just ahead may have written is read with plain loads: a read-only load can be moved above the wait.

constexpr bool ROW_SCALED = INPUT == FP8 && !BLOCK_SCALED;

DEVICE float silu(float gate, float up) { return swish(gate, gate) * up; }
DEVICE float gelu(float gate, float up) { return 0.5f * gate * (1.f + erff(0.70710678f * gate)) * up; }
DEVICE float gelu_tanh(float gate, float up) { return swish(gate, gate * (1.59576912f + 0.07135482f * gate * gate)) * up; }
DEVICE float relu_squared(float gate) { return gate < 0.f ? 0.f : gate * gate; }
DEVICE float clamped_swiglu(float gate, float up, float limit, float alpha, float beta) {
  return swish(fminf(gate, limit), alpha * fminf(gate, limit)) * (fminf(fmaxf(up, -limit), limit) + beta);
}

struct Experts : Product {
  const int4* tiles;
  const u32* slots;
  const u16* biases;
  bool keeps_output, guesses_weights;
  Handover handover;

  // Several experts gather each token. Narrow ones have so few tiles that two pairs read their weights at much the same time.
  static constexpr int STREAMED_ROWS = GATHER && PAIR == SHARE_WEIGHTS && COLUMN_TILES <= 8 ? 2 * CLUSTER_M : CLUSTER_M;
  DEVICE bool streams() const { return GATHER || keeps_output; }
  static constexpr bool FORESEEN = false, CLAIMS = SPLIT_K == 1;
  static constexpr bool HANDS_OVER = GATHER, TAKES_OVER = !GATHER;
  // The up product has waited for the routing.
  DEVICE bool is_settled() const { return !GATHER; }
  DEVICE bool admits_early() const { return TAKES_OVER && handover.groups > 0; }
  DEVICE u32* claim_counter() const { return (u32*)&tiles->y; }
  DEVICE bool guesses() const { return guesses_weights; }

  // The count of tiles, the first tile's segment and its slots each wait for the one before. So one warp brings them all to
  // L1 at once, where they can be read by a kernel that has waited for the routing.
  DEVICE void survey() const {
    const u32* slot = slots + min(8 * (int)threadIdx.x - 8, output_rows - 1);
    if (GATHER && threadIdx.x < 32) listed(threadIdx.x ? (const void*)slot : tiles + 1 + blockIdx.x / CLUSTER / COLUMN_TILES);
  }
  DEVICE u32 listed(const void* word) const {
    if (is_settled()) return load_fresh(word);
    u32 value;
    asm volatile("ld.global.ca.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
  }
  DEVICE int row_tiles() const { return listed(tiles); }
  DEVICE Segment segment(int row_tile) const {
#define LOAD_SEGMENT(CACHE)                                                                                                           \
  asm volatile("ld.global." CACHE ".v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(at.group), "=r"(at.first_row), "=r"(at.rows), "=r"(at.first_tile) \
               : "l"(tiles + 1 + row_tile) : "memory")
    Segment at;
    if (is_settled()) LOAD_SEGMENT("cg");
    else LOAD_SEGMENT("ca");
    return at;
  }
  DEVICE int input_row(const Segment& at, int token) const { return GATHER ? listed(slots + at.first_row + token) / TOP_K : at.first_row + token; }
  DEVICE int output_row(const Segment& at, int token) const { return GATHER ? at.first_row + token : slots[at.first_row + token]; }

  DEVICE float token_factor(const Segment& at, int token) const {
    return ROW_SCALED ? input_scales[GATHER ? slots[at.first_row + token] / TOP_K : at.first_row + token] : 1.f;
  }

  DEVICE const float* factor_at(const Segment& at, int row) const {
    if constexpr (FP4) return (const float*)strip_of(*this, at, row / SHAPE_N, row % SHAPE_N) + row % SHAPE_N % 64;
    return weight_scales + (PER_CHANNEL ? (u64)at.group * HALVES * SHAPE_N + row : at.group);
  }
  DEVICE const u16* bias_at(const Segment& at, int row) const { return biases + (u64)at.group * HALVES * SHAPE_N + row; }
  DEVICE float weight_factor(const Segment& at, int row) const { return ROW_SCALED || FP4 ? __ldg(factor_at(at, row)) : 1.f; }
  DEVICE float bias(const Segment& at, int row) const { return HAS_BIAS ? widen<OUTPUT>(__ldg(bias_at(at, row))) : -0.f; }
  static DEVICE float activate(float gate, float up) { return GATHER ? ACTIVATION : gate; }

  DEVICE void expect(const Tile& tile) const {
    const int column = tile.column + threadIdx.x, row = tile.segment.first_row + tile.token + threadIdx.x;
    if (!GATHER && (int)threadIdx.x < tile.tokens) {
      if constexpr (!STAGED_COLUMNS || STAGED_COLUMNS < TILE_COLUMNS) prefetch(slots + row);
      if constexpr (ROW_SCALED) prefetch(input_scales + row);
    }
    UNROLL for (int half = 0; half < HALVES && column < SHAPE_N && threadIdx.x < TILE_COLUMNS; half++) {
      if constexpr (FP4) prefetch(factor_at(tile.segment, half * SHAPE_N + column));
      if constexpr (HAS_BIAS) prefetch(bias_at(tile.segment, half * SHAPE_N + column));
    }
  }
};

GEMM_KERNEL experts(const __grid_constant__ TensorMap input_map, const __grid_constant__ TensorMap weight_map, const u8* input,
                    const u8* weights, const float* input_scales, const float* weight_scales, int scale_row_stride,
                    int scale_k_stride, void* output, int group_m, const int4* tiles, const u32* slots, const u16* biases,
                    float* output_scales, int output_rows, u32 keeps_output, u32 guesses_weights, int4* down_tiles,
                    int handed_experts, u32 up_blocks) {
  gemm(Experts{{&input_map, &weight_map, input, weights, input_scales, weight_scales, scale_row_stride, scale_k_stride, output, 0, group_m,
                output_scales, output_rows},
               tiles, slots, biases, keeps_output != 0, guesses_weights != 0, {(u32*)&down_tiles->z, handed_experts, up_blocks}});
}
