// What the routing's spare blocks do while the others sort.

// Memory would be idle until the up product knows its tiles. So a warp in each of these blocks finds the first token's experts
// itself, and asks L2 for `piece` bytes a lane of their weights.
struct Fetch {
  const u8* weights;
  u64 expert_bytes;
  u32 piece;

  DEVICE void start(u32 block, u32 expert) const {
#if __CUDA_ARCH__ >= 900
    const u64 offset = (u64)(block / TOP_K * 32 + threadIdx.x) * piece;
    if (expert >= EXPERTS || offset + piece > expert_bytes) return;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(weights + expert * expert_bytes + offset), "r"(piece));
#endif
  }
};

#ifdef LANES
constexpr int MOST_TURNS = 4;

// Does the work of `turns` blocks of the quantiser. Where the groups lie end to end, all its loads are in flight together.
DEVICE void quantise_blocks(u32 block, int turns, const u16* input, u8* quantised, float* scales, int tokens) {
  if constexpr (COLUMNS % GROUP || GROUP != 8 * LANES) {
    for (int turn = 0; turn < turns; turn++) quantise_block(block * turns + turn, input, quantised, scales, tokens, GROUPS, 1);
  } else {
    const u64 count = (u64)tokens * (COLUMNS / 8), first = (u64)block * turns * blockDim.x + threadIdx.x;
    uint4 pairs[MOST_TURNS];
    UNROLL for (int turn = 0; turn < MOST_TURNS; turn++)
      if (turn < turns) pairs[turn] = ((const uint4*)input)[min(first + turn * blockDim.x, count - 1)];
    UNROLL for (int turn = 0; turn < MOST_TURNS && turn < turns; turn++) {
      const u64 at = first + turn * blockDim.x;
      const Fp8Scale own(shared_peak<LANES>(raised<INPUT>(0.f, pairs[turn])));
      if (at < count) ((uint2*)quantised)[at] = own.bytes<INPUT>(pairs[turn]);
      if (at < count && at % LANES == 0) scales[at / LANES] = own.scale;
    }
  }
}
#endif
