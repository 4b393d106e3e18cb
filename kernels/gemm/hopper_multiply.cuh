// The main loops on SM 9.0: a warpgroup's products over the stages of one tile.

// A block-scaled tile too wide for two sets of sums takes its Q rows in two products.
constexpr int Q_PARTS = !SWAP && WIDTH_STEP < Q_ROWS ? 2 : 1;

// The second warpgroup leaves a large tile's last LAG stages to the first, and catches up while that one stores. So the
// tensor cores work through both epilogues. A tile must outlast the ring, or the first could signal twice unheard.
constexpr int LAG = IS_LARGE_RUN && K_TILES >= 16 ? least(3, STAGES - 1) : 0;

// Whether a tile's first product overwrites the sums, which then need no clearing.
constexpr bool OVERWRITES = IS_LARGE_RUN;

// A math warp's place in the ring of stages. Where it has its rows' sums to scale, it has no time to work out addresses.
struct Reader : Cursor {
  static constexpr bool IS_HURRIED = BLOCK_SCALED && !SWAP;
  const u32 empty = IS_HURRIED && PAIR != ALONE ? kept(address_in(threadIdx.x % 2, block_memory().empty)) : 0;
  const u32 scale_byte = IS_HURRIED ? kept(first_scale_byte()) : 0;
  u32 led_parity = 0;

  DEVICE void hand_back(int stage) const {
    const int lane = threadIdx.x % 32;
    __syncwarp();
    if (PAIR == ALONE && lane == 0) barrier_arrive(block_memory().empty[stage]);
    if (PAIR != ALONE && IS_HURRIED) barrier_arrive_if(lane < 2, empty + 8 * stage);
    if (PAIR != ALONE && !IS_HURRIED && lane < 2) barrier_arrive_in(lane, block_memory().empty[stage]);
  }

  DEVICE Scaling scaling(const Tile& tile, int step, int stage, int block, int wave) const {
    return Scaling(block_memory().scales[stage][block], tile, wave, tile.skew_at(tile.k_at(step), block), scale_byte);
  }
};

// The descriptors of a stage's operands.
struct Operands {
  u32 p, q;

  DEVICE Operands(const Shared& memory, int stage, int warpgroup) {
    const u32 input = descriptor_of(memory.input[0]) + stage * BLOCK_M * 8, weights = descriptor_of(memory.weights[0]) + stage * BLOCK_N * 8;
    p = (SWAP ? weights : input) + warpgroup * 64 * 8, q = SWAP ? input : weights;
  }
  DEVICE u32 slab(int wave) const { return p + wave * WARPGROUPS * 64 * 8; }
};

DEVICE void await_stage(Shared& memory, const Cursor& at, bool is_gathered = GATHER) {
  barrier_wait(memory.full[at.stage], at.parity);
  if (is_gathered) fence_shared();
}

// While one warpgroup scales its sums, the other has the tensor cores. Nothing else may come between a warpgroup's
// products, so it waits for the next stage and reads its scales while the last product of this one runs.
template <int ACTIVE, int WIDTH>
DEVICE void multiply_scaled(const Tile& tile, Shared& memory, int warpgroup, Reader& at, float (&sums)[WAVES][SUMS]) {
  constexpr int PARTS = SWAP ? 1 : WIDTH * Q_PARTS / Q_ROWS, STEPS = 4 / SCALES_PER_STAGE;
  constexpr int USED = WIDTH / PARTS / 2, PRODUCTS = ACTIVE * SCALES_PER_STAGE * PARTS;
  float partial[SUMS / Q_PARTS] = {};  // Left undefined, it can make ptxas serialise the products for want of registers.
  Scaling own[ACTIVE], next[ACTIVE];
  UNROLL for (int wave = 0; wave < ACTIVE; wave++) next[wave] = at.scaling(tile, tile.k_begin, at.stage, 0, wave);
  constexpr int UNROLLED = PARTS > 1 ? 4 : 1;  // Other tiles gain nothing by it.
  _Pragma("unroll UNROLLED") for (int k_tile = tile.k_begin; k_tile < tile.k_end; k_tile++) {
    const int stage = at.stage;
    const Operands on(memory, stage, warpgroup);
    UNROLL for (int wave = 0; wave < ACTIVE; wave++) own[wave] = next[wave];
    UNROLL for (int product = 0; product < PRODUCTS; product++) {
      const int wave = product / PARTS / SCALES_PER_STAGE, block = product / PARTS % SCALES_PER_STAGE, part = product % PARTS;
      const bool last = product == PRODUCTS - 1;
      wgmma_begin();
      UNROLL for (int i = block * STEPS; i < (block + 1) * STEPS; i++)
        wgmma<2 * USED>(partial, on.slab(wave) + 2 * i, on.q + part * 2 * USED * 8 + 2 * i, i % STEPS);
      wgmma_commit();
      if (block > 0 && part == 0) own[wave] = at.scaling(tile, k_tile, stage, block, wave);
      if (last) {
        at.advance();
        if (k_tile + 1 < tile.k_end) await_stage(memory, at);
        UNROLL for (int wave = 0; wave < ACTIVE; wave++) next[wave] = at.scaling(tile, k_tile + 1, at.stage, 0, wave);
      }
      wgmma_wait<0>();
      pin<USED>(partial);
      if (last && !SWAP) at.hand_back(stage);
      own[wave].add<USED>(sums[wave], partial, part * USED);
      if (last && SWAP) at.hand_back(stage);
    }
  }
}

// The same for a stage of one long product, whose sums take most of the other warpgroup's turn to scale. It reads its
// own scales while the product runs, and only glances at the next stage, so that it never holds this one back.
constexpr bool HAS_LONG_PRODUCTS =
    !SWAP && !GATHER && WARPGROUPS == 2 && WAVES * Q_PARTS * SCALES_PER_STAGE * SPLIT_K == 1 && Q_ROWS > 128 && K_TILES % 4 == 0;

template <int WIDTH>
DEVICE void multiply_long(const Tile& tile, Shared& memory, int warpgroup, Reader& at, float (&sums)[WAVES][SUMS]) {
  constexpr int UNROLLED = common_factor(K_TILES, 8);
  float partial[SUMS] = {};
  Operands on(memory, at.stage, warpgroup);
  bool is_full = true;
  _Pragma("unroll UNROLLED") for (int k_tile = 0; k_tile < K_TILES; k_tile++) {
    const int stage = at.stage;
    if (!is_full) await_stage(memory, at);
    wgmma_begin();
    UNROLL for (int i = 0; i < 4; i++) wgmma<WIDTH>(partial, on.p + 2 * i, on.q + 2 * i, i);
    wgmma_commit();
    const Scaling own = at.scaling(tile, k_tile, stage, 0, 0);
    at.advance();
    const int step = at.stage ? 8 : 8 * (1 - STAGES);
    on.p += step * P_ROWS, on.q += step * Q_ROWS;
    is_full = barrier_test(memory.full[at.stage], at.parity);
    wgmma_wait<0>();
    pin<SUMS>(partial);
    at.hand_back(stage);
    own.add<SUMS>(sums[0], partial);
  }
}

// The products of a stage run on while the next stage's are started. Packed weights come in batches of steps, each
// unpacked while the one before it runs.
template <int ACTIVE, int WIDTH>
DEVICE void multiply_plain(const Tile& tile, Shared& memory, int warpgroup, Reader& at, float (&sums)[WAVES][SUMS]) {
  // A large tile waits for its gathered rows, so it hands a stage back after one step of the next. With packed weights,
  // ptxas would serialise such batches.
  constexpr int BATCH = PACKED ? 2 : GATHER && !GATHERS_RUNS && MOVES_REGISTERS && Q_ROWS >= 64 ? 1 : 4;
  const bool is_gathered = OUTPUT_MAP ? is_scattered(tile) : GATHER;
  const bool lags = LAG && tile.k_end == K_TILES && uniform(tile.tokens) > 64;
  const int yields_after = lags && warpgroup == 1 ? K_TILES - LAG - 1 : -1;
  int previous = -1;
  _Pragma("unroll 1") for (int k_tile = tile.k_begin; k_tile < tile.k_end; k_tile++, at.advance()) {
    const Operands on(memory, at.stage, warpgroup);
    await_stage(memory, at, is_gathered);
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
      UNROLL for (int i = 0; i < BATCH * ACTIVE; i++) p[i] = on.slab(i % ACTIVE) + 2 * (first + i / ACTIVE);
#endif
      wgmma_begin();
      UNROLL for (int i = 0; i < BATCH * ACTIVE; i++)
        wgmma<WIDTH>(sums[i % ACTIVE], p[i], on.q + 2 * (first + i / ACTIVE), !OVERWRITES || first > 0 || i >= ACTIVE || k_tile > k_bound(0));
      wgmma_commit();
      if (PACKED || first == 0) wgmma_wait<1>();
      if (first == 0 && previous >= 0) at.hand_back(previous);
    }
    previous = at.stage;
    if (LAG && k_tile == yields_after) {
      wgmma_wait<0>();
      at.hand_back(previous), previous = -1;
      barrier_wait(memory.led, at.led_parity), at.led_parity ^= 1;
    }
  }
  if constexpr (LAG) {
    if (lags && threadIdx.x == 0) barrier_arrive(memory.led);
    __syncwarp();
  }
  wgmma_wait<0>();
  UNROLL for (int wave = 0; wave < ACTIVE; wave++) pin<WIDTH / 2>(sums[wave]);
  at.hand_back(previous);
}

// However few its tokens, a `wgmma` takes longer than packed weights take to arrive. So a thin tile of them uses `mma.sync`,
// whose fragments and sums lie alike.
constexpr bool IS_THIN = PACKED && Q_ROWS <= 32;

template <int ACTIVE>
DEVICE void multiply_thin(const Tile& tile, Shared& memory, Reader& at, float (&sums)[WAVES][SUMS]) {
  const int lane = threadIdx.x % 32;
  _Pragma("unroll 2") for (int k_tile = tile.k_begin; k_tile < tile.k_end; k_tile++, at.advance()) {
    barrier_wait(memory.full[at.stage], at.parity);
    Slab slabs[ACTIVE];
    UNROLL for (int wave = 0; wave < ACTIVE; wave++) slabs[wave] = slab_in(memory, at.stage, wave, k_tile);
    UNROLL for (int half = 0; half < 2; half++) {
      u32 q[Q_ROWS / 8][4];
      UNROLL for (int j = 0; j < Q_ROWS / 8; j++)
        load_blocks(q[j], memory.input[at.stage] + 1024 * j + swizzled<128>(lane % 8, 4 * half + lane / 8));
      if (half == 1) at.hand_back(at.stage);
      UNROLL for (int i = 0; i < 2 * ACTIVE; i++) {
        const int step = i / ACTIVE, wave = i % ACTIVE;
        u32 p[4];
        slabs[wave].unpack(2 * half + step, p);
        UNROLL for (int j = 0; j < Q_ROWS / 8; j++) mma_sync<INPUT>(sums[wave] + 4 * j, p[0], p[1], p[2], p[3], q[j][2 * step], q[j][2 * step + 1]);
      }
    }
  }
}

// Multiplies the first ACTIVE waves of a tile, whose first stage is full and, if it has block scales, fenced. The other waves have no tokens.
template <int ACTIVE, int WIDTH = Q_ROWS>
DEVICE void multiply(const Tile& tile, Shared& memory, int warpgroup, Reader& at, float (&sums)[WAVES][SUMS]) {
  if constexpr (ACTIVE == 0) {
    _Pragma("unroll 1") for (int k_tile = tile.k_begin; k_tile < tile.k_end; k_tile++, at.advance())
      barrier_wait(memory.full[at.stage], at.parity), at.hand_back(at.stage);
  } else if constexpr (IS_THIN) {
    multiply_thin<ACTIVE>(tile, memory, at, sums);
  } else if constexpr (BLOCK_SCALED && HAS_LONG_PRODUCTS) {
    multiply_long<WIDTH>(tile, memory, warpgroup, at, sums);
  } else if constexpr (BLOCK_SCALED) {
    multiply_scaled<ACTIVE, WIDTH>(tile, memory, warpgroup, at, sums);
  } else {
    multiply_plain<ACTIVE, WIDTH>(tile, memory, warpgroup, at, sums);
  }
}

// Multiplies all waves, at the least width from WIDTH up that holds the tokens.
template <int WIDTH>
DEVICE void multiply_narrowest(int tokens, const Tile& tile, Shared& memory, int warpgroup, Reader& at, float (&sums)[WAVES][SUMS]) {
  if constexpr (WIDTH < Q_ROWS)
    if (tokens > WIDTH) return multiply_narrowest<WIDTH + WIDTH_STEP>(tokens, tile, memory, warpgroup, at, sums);
  multiply<WAVES, WIDTH>(tile, memory, warpgroup, at, sums);
}
