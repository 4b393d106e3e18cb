// The columns of a thin tail that idle clusters have no time for, on SM 9.0. Each block has a share of them, which the
// storing warp multiplies before its own work begins. It takes plain arithmetic: `mma.sync` would wait behind every
// `wgmma`, and hold the next one up.
//
// A step is 128 bytes of K. Eight lanes share a row, so a copy takes a group of 4 weight rows, or all the tokens. Steps
// pass through a ring of slots: beyond `Shared` if there is room, and otherwise where the first tile will be staged.

DEVICE float element_of(uint2 words, int element) {
  const u32 pair = element < 2 ? words.x : words.y;
  return INPUT == BF16 && element % 2 ? __uint_as_float(pair & 0xffff0000) : widen<INPUT>(pair >> element % 2 * 16);
}

DEVICE uint2 read_slot(u32 from) {
  uint2 words;
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(words.x), "=r"(words.y) : "r"(from) : "memory");
  return words;
}

template <int GROUPS, int TOKENS, class Problem>
DEVICE void multiply_share(const Problem& problem, Shared& memory, int first_column) {
  constexpr int ROW_BYTES = SHAPE_K * bytes_of(INPUT), SLOT_BYTES = 512 * (GROUPS + 1);
  // Copies on their way hold lines of L1, and more than it has would stall the whole SM.
  constexpr int SLOTS = least(GROUPS > 6 ? 3 : 4, (HAS_SPARE_RING ? SPARE_BYTES : sizeof(Shared::outbox)) / SLOT_BYTES);
  const Tile tile = {problem.segment(problem.row_tiles() - 1), 0, problem.thin_rows(), first_column + (int)blockIdx.x * 4 * GROUPS};
  if (tile.column >= SHAPE_N) return;
  const int lane = threadIdx.x % 32, row = lane / 8, column = min(tile.column, SHAPE_N - 4 * GROUPS) + row;
  const u8* weights = problem.stack_of(tile.segment) + (u64)column * ROW_BYTES + lane % 8 * 16;
  const u8* input = problem.input + (u64)problem.input_row(tile.segment, min(row, tile.tokens - 1)) * ROW_BYTES + lane % 8 * 16;
  // Fetches past the end repeat the last one.
  const auto fetch = [&](int step, u32 slot) {
    UNROLL for (int i = 0; i < GROUPS; i++)
      asm volatile("{\n .reg .b64 policy;\n createpolicy.fractional.L2::evict_first.b64 policy;\n"
                   " cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, policy;\n}" ::"r"(slot + 512 * i), "l"(weights + 4 * i * ROW_BYTES) : "memory");
    if (row < TOKENS) asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(slot + 512 * GROUPS), "l"(input) : "memory");
    asm volatile("cp.async.commit_group;" ::: "memory");
    const u32 stride = step < K_TILES - 1 ? 128 : 0;
    weights += stride, input += stride;
  };
  // Given a cache hint and an address with a uniform part, ptxas 13.0 writes a copy that is no legal instruction.
  const u32 first = kept(shared_address(HAS_SPARE_RING ? (void*)(&memory + 1) : memory.outbox) + 16 * lane);
  u32 slot = first;
  int step = 0;
  _Pragma("unroll 1") for (; step < SLOTS - 1; step++, slot = kept(slot + SLOT_BYTES)) fetch(step, slot);

  float sums[GROUPS][TOKENS] = {};
  _Pragma("unroll 1") for (; step < K_TILES + SLOTS - 1; step++) {
    const u32 freed = slot;
    slot = slot == first + (SLOTS - 1) * SLOT_BYTES ? first : slot + SLOT_BYTES;
    asm volatile("cp.async.wait_group %0;" ::"n"(SLOTS - 2) : "memory");
    __syncwarp();
    UNROLL for (int half = 0; half < 2; half++) {
      // Neighbouring rows take different halves, and so different banks.
      const u32 from = slot - lane % 8 * 8 + 64 * (half ^ row % 2);
      uint2 own[GROUPS], tokens[TOKENS];
      UNROLL for (int t = 0; t < TOKENS; t++) tokens[t] = read_slot(from + 512 * GROUPS + 128 * (t - row));
      UNROLL for (int i = 0; i < GROUPS; i++) own[i] = read_slot(from + 512 * i);
      if (half == 0) fetch(step, freed);
      UNROLL for (int e = 0; e < 4; e++)
        UNROLL for (int i = 0; i < GROUPS; i++)
          UNROLL for (int t = 0; t < TOKENS; t++) sums[i][t] += element_of(own[i], e) * element_of(tokens[t], e);
    }
  }

  asm volatile("cp.async.wait_all;" ::: "memory");
  const Row output = output_of(problem, tile, lane % 8);
  UNROLL for (int i = 0; i < GROUPS; i++) {
    float total = 0.f;
    UNROLL for (int t = 0; t < TOKENS; t++) {
      UNROLL for (int other = 1; other < 8; other *= 2) sums[i][t] += __shfl_xor_sync(~0u, sums[i][t], other);
      if (t == lane % 8) total = sums[i][t];
    }
    if (column + 4 * i >= tile.column) store_one(output, column + 4 * i, finish(problem, tile, factor_of(problem, tile, lane % 8), column + 4 * i, total, 0.f));
  }
}

template <class Problem>
DEVICE void multiply_remnant(const Problem& problem, Shared& memory) {
  const Deal deal(problem);
  const int first = (deal.count - deal.full) * THIN_COLUMNS, tokens = problem.thin_rows();
  const int share = uniform(tokens > 0 && first < SHAPE_N ? cdiv(SHAPE_N - first, gridDim.x) : 0);
  if (share > 0 && tokens > 2) multiply_share<share_groups(4), 4>(problem, memory, first);
  else if (share > 0) multiply_share<share_groups(2), 2>(problem, memory, first);
  __syncwarp();
  if (!HAS_SPARE_RING && threadIdx.x % 32 == 0) barrier_arrive(memory.drained);
}
