// The main loops on SM 9.0: a warpgroup's products over the stages of one tile.

// A block-scaled tile too wide for two sets of sums takes its Q rows in two products.
constexpr int Q_PARTS = !SWAP && WIDTH_STEP < Q_ROWS ? 2 : 1;

DEVICE void hand_back(Shared& memory, int stage) {
  const int lane = threadIdx.x % 32;
  __syncwarp();
  if (PAIR == ALONE && lane == 0) barrier_arrive(memory.empty[stage]);
  if (PAIR != ALONE && lane < 2) barrier_arrive_in(lane, memory.empty[stage]);
}

// The descriptors of a stage's operands.
struct Operands {
  u32 p, q;

  DEVICE Operands(const Shared& memory, int stage, int warpgroup) {
    const u32 input = descriptor_of(memory.input[0]) + stage * BLOCK_M * 8, weights = descriptor_of(memory.weights[0]) + stage * BLOCK_N * 8;
    p = (SWAP ? weights : input) + warpgroup * 64 * 8, q = SWAP ? input : weights;
  }
  DEVICE u32 slab(int wave) const { return p + wave * WARPGROUPS * 64 * 8; }
};

DEVICE void await_stage(Shared& memory, const Cursor& at) {
  barrier_wait(memory.full[at.stage], at.parity);
  if constexpr (GATHER) fence_shared();
}

// While one warpgroup scales its sums, the other has the tensor cores. Nothing else may come between a warpgroup's
// products, so it waits for the next stage and reads its scales while the last product of this one runs.
template <int ACTIVE, int WIDTH>
DEVICE void multiply_scaled(const Tile& tile, Shared& memory, int warpgroup, Cursor& at, float (&sums)[WAVES][SUMS]) {
  constexpr int STEPS = 4 / SCALES_PER_STAGE, USED = WIDTH / Q_PARTS / 2, PRODUCTS = ACTIVE * SCALES_PER_STAGE * Q_PARTS;
  const auto scaling = [&](int stage, int k_tile, int block, int wave) {
    return Scaling(memory.scales[stage][block], tile, wave, tile.skew_at(k_tile, block));
  };
  float partial[SUMS / Q_PARTS] = {};  // Left undefined, it can make ptxas serialise the products for want of registers.
  Scaling own[ACTIVE], next[ACTIVE];
  UNROLL for (int wave = 0; wave < ACTIVE; wave++) next[wave] = scaling(at.stage, tile.k_begin, 0, wave);
  constexpr int UNROLLED = Q_PARTS > 1 ? 4 : 1;  // Other tiles gain nothing by it.
  _Pragma("unroll UNROLLED") for (int k_tile = tile.k_begin; k_tile < tile.k_end; k_tile++) {
    const int stage = at.stage;
    const Operands on(memory, stage, warpgroup);
    UNROLL for (int wave = 0; wave < ACTIVE; wave++) own[wave] = next[wave];
    UNROLL for (int product = 0; product < PRODUCTS; product++) {
      const int wave = product / Q_PARTS / SCALES_PER_STAGE, block = product / Q_PARTS % SCALES_PER_STAGE, part = product % Q_PARTS;
      const bool last = product == PRODUCTS - 1;
      wgmma_begin();
      UNROLL for (int i = block * STEPS; i < (block + 1) * STEPS; i++)
        wgmma<2 * USED>(partial, on.slab(wave) + 2 * i, on.q + part * 2 * USED * 8 + 2 * i, i % STEPS);
      wgmma_commit();
      if (block > 0 && part == 0) own[wave] = scaling(stage, k_tile, block, wave);
      if (last) {
        at.advance();
        if (k_tile + 1 < tile.k_end) await_stage(memory, at);
        UNROLL for (int wave = 0; wave < ACTIVE; wave++) next[wave] = scaling(at.stage, k_tile + 1, 0, wave);
      }
      wgmma_wait<0>();
      pin<USED>(partial);
      if (last && !SWAP) hand_back(memory, stage);
      own[wave].add<USED>(sums[wave], partial, part * USED);
      if (last && SWAP) hand_back(memory, stage);
    }
  }
}

// The products of a stage run on while the next stage's are started. Packed weights come in batches of steps, each
// unpacked while the one before it runs.
template <int ACTIVE, int WIDTH>
DEVICE void multiply_plain(const Tile& tile, Shared& memory, int warpgroup, Cursor& at, float (&sums)[WAVES][SUMS]) {
  constexpr int BATCH = PACKED ? 2 : 4;  // With batches of one step, ptxas serialises the products.
  int previous = -1;
  _Pragma("unroll 1") for (int k_tile = tile.k_begin; k_tile < tile.k_end; k_tile++, at.advance()) {
    const Operands on(memory, at.stage, warpgroup);
    await_stage(memory, at);
#if UNPACKS
    Slab slabs[ACTIVE];
    UNROLL for (int wave = 0; wave < ACTIVE; wave++) slabs[wave] = slab_in(memory, at.stage, wave, k_tile);
#endif
    UNROLL for (int first = 0; first < 4; first += BATCH) {
#if UNPACKS
      u32 p[BATCH * ACTIVE][4];
      UNROLL for (int i = 0; i < BATCH * ACTIVE; i++) slabs[i % ACTIVE].unpack(first + i / ACTIVE, p[i]), pin(p[i]);
#else
      u32 p[BATCH * ACTIVE];
      UNROLL for (int i = 0; i < BATCH * ACTIVE; i++) p[i] = on.slab(i % ACTIVE) + 2 * (i / ACTIVE);
#endif
      wgmma_begin();
      UNROLL for (int i = 0; i < BATCH * ACTIVE; i++) wgmma<WIDTH>(sums[i % ACTIVE], p[i], on.q + 2 * (first + i / ACTIVE), 1);
      wgmma_commit();
      wgmma_wait<1>();
      if (first == 0 && previous >= 0) hand_back(memory, previous);
    }
    previous = at.stage;
  }
  wgmma_wait<0>();
  UNROLL for (int wave = 0; wave < ACTIVE; wave++) pin<WIDTH / 2>(sums[wave]);
  hand_back(memory, previous);
}

// Multiplies the first ACTIVE waves of a tile, whose first stage is full. The other waves have no tokens.
template <int ACTIVE, int WIDTH = Q_ROWS>
DEVICE void multiply(const Tile& tile, Shared& memory, int warpgroup, Cursor& at, float (&sums)[WAVES][SUMS]) {
  if constexpr (ACTIVE == 0) {
    _Pragma("unroll 1") for (int k_tile = tile.k_begin; k_tile < tile.k_end; k_tile++, at.advance())
      barrier_wait(memory.full[at.stage], at.parity), hand_back(memory, at.stage);
  } else if constexpr (BLOCK_SCALED) {
    multiply_scaled<ACTIVE, WIDTH>(tile, memory, warpgroup, at, sums);
  } else {
    multiply_plain<ACTIVE, WIDTH>(tile, memory, warpgroup, at, sums);
  }
}

// Multiplies all waves, at the least width from WIDTH up that holds the tokens.
template <int WIDTH>
DEVICE void multiply_narrowest(int tokens, const Tile& tile, Shared& memory, int warpgroup, Cursor& at, float (&sums)[WAVES][SUMS]) {
  if constexpr (WIDTH < Q_ROWS)
    if (tokens > WIDTH) return multiply_narrowest<WIDTH + WIDTH_STEP>(tokens, tile, memory, warpgroup, at, sums);
  multiply<WAVES, WIDTH>(tile, memory, warpgroup, at, sums);
}
