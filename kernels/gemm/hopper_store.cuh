// The storing warp on SM 9.0. The math warps leave a tile in shared memory and start the next, while this one gives it to
// the copy engine. `staged` says that a warpgroup's part is there, and `drained` that all of the tile has been read.

// The engine serves loads and stores in order, so a burst of stores would starve the next tile. They go in `bunches`,
// spread over a third of its time or so. A pause may last twice as long as was asked.
DEVICE void pause_after(int bunches) {
  if constexpr (K_TILES >= 8) __nanosleep(least(K_TILES, 16) * BLOCK_M * BLOCK_N / 160 / bunches);
}

// Output rows that follow one another, from the tile's column `offset` on. Gathered rows leave where they came from.
template <class Problem>
DEVICE void store_boxes(const Problem& problem, const Tile& tile, u32 turn, int offset, Shared& memory, u32 parity, bool pauses) {
  constexpr int ROWS = SWAP ? 8 : 64, BOXES_ACROSS = STAGED_COLUMNS / 64;
  UNROLL for (int warpgroup = 0; warpgroup < WARPGROUPS; warpgroup++) {
    barrier_wait(memory.staged[warpgroup], parity);
    const int first = GATHER ? uniform(memory.runs[turn % TURN_SLOTS]) : tile.segment.first_row + tile.token;
    if (SWAP && warpgroup < WARPGROUPS - 1 || GATHER && first < 0) continue;
    fence_shared();
    _Pragma("unroll 1") for (int row = SWAP ? 0 : 64 * warpgroup; row < tile.tokens; row += SWAP ? ROWS : ROWS * WARPGROUPS)
      UNROLL for (int box = 0; box < BOXES_ACROSS; box++) {
        if (tile.is_half && offset + 64 * box >= TILE_COLUMNS / 2) break;
        if (elected()) tma_store(problem.output_map, tile.column + offset + 64 * box, first + row, staged_at(row, 8 * box));
        if (pauses) pause_after(BLOCK_M / ROWS * BOXES_ACROSS);
      }
  }
}

// Output rows that lie anywhere. Each takes the engine some 35 cycles, however short it is.
template <class Problem>
DEVICE void store_scattered(const Problem& problem, const Tile& tile, Shared& memory, u32 parity, bool pauses) {
  constexpr int BUNCH = 8, PASSES = cdiv(BLOCK_M, 32);
  const int column = uniform(tile.column + TILE_COLUMNS - STAGED_COLUMNS), bytes = 2 * min(STAGED_COLUMNS, SHAPE_N - column);
  const int tokens = uniform(bytes > 0 ? tile.tokens : 0);
  u8* output = (u8*)problem.output + 2 * column;
  asm("" : "+l"(output));  // Each address is then one multiply-add.
  u32 rows[PASSES];
  UNROLL for (int pass = 0; pass < PASSES; pass++) {
    const int token = 32 * pass + threadIdx.x % 32;
    rows[pass] = token < tokens ? problem.output_row(tile.segment, tile.token + token) : 0;
  }
  UNROLL for (int warpgroup = 0; warpgroup < WARPGROUPS; warpgroup++) barrier_wait(memory.staged[warpgroup], parity);
  fence_shared();
  UNROLL for (int pass = 0; pass < PASSES; pass++)
    _Pragma("unroll 1") for (int first = 32 * pass; first < min(32 * pass + 32, tokens); first += BUNCH) {
      u32 own[BUNCH];
      UNROLL for (int i = 0; i < BUNCH; i++) own[i] = __shfl_sync(~0u, rows[pass], first + i);
      const auto store = [&](int i) { bulk_store(output + (u64)own[i] * (2 * SHAPE_N), staged_at(first + i, 0), bytes); };
      // With no branch between them, the rows' addresses are worked out side by side.
      if (first + BUNCH <= tokens) {
        if (elected()) UNROLL for (int i = 0; i < BUNCH; i++) store(i);
      } else if (elected()) {
        UNROLL for (int i = 0; i < BUNCH - 1 && first + i < tokens; i++) store(i);
      }
      if (pauses && K_TILES >= 16) pause_after(BLOCK_M / BUNCH);
    }
}

template <class Problem>
DEVICE void store_tiles(const Problem& problem, Shared& memory) {
  Debt<Problem, 1> debt(problem);
  if (!takes_over(problem)) await_earlier_kernels();
  u32 parity = 0;
  for (Walk walk(problem); walk.goes_on();) {
    const Tile tile = tile_at(problem, walk.index);
    const u32 turn = walk.turn;
    if (takes_over(problem)) await_input(problem, tile, turn);
    debt.pay_before(problem, tile);
    walk.advance();
    if (STORES_LAST_TILE && !walk.goes_on()) break;
    UNROLL for (int round = 0; round < 1 + HOLDS; round++, parity ^= 1) {
      if constexpr (OUTPUT_MAP) store_boxes(problem, tile, turn, round ? 0 : TILE_COLUMNS - STAGED_COLUMNS, memory, parity, walk.goes_on());
      else store_scattered(problem, tile, memory, parity, walk.goes_on());
      await_stores_read();
      __syncwarp();
      if (threadIdx.x % 32 == 0) barrier_arrive(memory.drained);
    }
  }
  debt.pay(problem);
}
