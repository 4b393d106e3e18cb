// The math warps' side of the storing warp's barriers, on SM 9.0.

// Where the stages leave room to stage only half of a tile, the other half waits in registers, and is staged in the middle
// of the next tile. Block scaling has none to spare.
constexpr bool HOLDS = OUTPUT_MAP && !SWAP && !BLOCK_SCALED && MOVES_REGISTERS && K_TILES > 1 && 2 * STAGED_COLUMNS == TILE_COLUMNS;

struct Outbox {
  Shared& memory;
  int warpgroup;
  u32 parity = HAS_REMNANT && !HAS_SPARE_RING;  // The first tile then waits for the remnant to leave.
  u32 held[WAVES][HOLDS ? STAGED_COLUMNS / 16 : 1][4] = {};

  // `fill` may write the staged columns.
  template <class Fill>
  DEVICE void send(Fill fill) {
    if constexpr (STAGED_COLUMNS) barrier_wait(memory.drained, parity ^= 1);
    fill();
    if constexpr (STAGED_COLUMNS) {
      __syncwarp();
      if (threadIdx.x % 32 == 0) barrier_arrive(memory.staged[warpgroup]);
    }
  }

  template <class Problem>
  DEVICE void finish(const Problem& problem, const Tile& tile, const float (&sums)[WAVES][SUMS]) {
    if constexpr (HOLDS) {
      UNROLL for (int wave = 0; wave < WAVES && has_rows(tile, wave); wave++) {
        if (is_scattered(tile)) {
          store_rows(problem, tile, wave, sums[wave]);
          continue;
        }
        finish_pairs(problem, tile, wave, sums[wave], [&](int first, const u32 (&pairs)[4]) {
          if (first >= STAGED_COLUMNS) return stage_sixteen(wave, first - STAGED_COLUMNS, pairs);
          UNROLL for (int i = 0; i < 4; i++) held[wave][first / 16][i] = pairs[i];
        });
      }
    } else {
      store_tile(problem, tile, sums);
    }
  }

  DEVICE void send_held() {
    send([&] {
      UNROLL for (int wave = 0; wave < WAVES; wave++)
        UNROLL for (int first = 0; HOLDS && first < STAGED_COLUMNS; first += 16) stage_sixteen(wave, first, held[wave][first / 16]);
    });
    __syncwarp();  // Or ptxas thinks that the main loop may diverge.
  }
};

// After a block's last tile, the stages are free. So each warpgroup puts its boxes where its own input rows lay, and each
// box leaves as soon as it is written. The storing warp has no part in that tile.
constexpr bool STORES_LAST_TILE = IS_LARGE_RUN && STAGES >= TILE_COLUMNS / 64;

DEVICE void warpgroup_sync(int warpgroup) { asm volatile("bar.sync %0, 128;" ::"r"(1 + warpgroup) : "memory"); }

template <class Problem>
DEVICE void store_last_tile(const Problem& problem, const Tile& tile, int warpgroup, const float (&sums)[WAVES][SUMS]) {
  constexpr int BOXED = TILE_COLUMNS / 64 * 64;
  const int lane = threadIdx.x % 32;
  if (is_scattered(tile)) {
    UNROLL for (int wave = 0; wave < WAVES && has_rows(tile, wave); wave++) store_rows(problem, tile, wave, sums[wave]);
    return;
  }
  warpgroup_sync(warpgroup);
  UNROLL for (int wave = 0; wave < WAVES; wave++) {
    const int slab = 64 * (WARPGROUPS * wave + warpgroup);
    u8* const start = (u8*)problem.output + (u64)(tile.run + first_p_row(wave) + lane / 4) * (2 * SHAPE_N);
    finish_pairs(problem, tile, wave, sums[wave], [&](int first, const u32 (&pairs)[4]) {
      if (first >= BOXED) {
        UNROLL for (int i = 0; i < 2; i++) store_sixteen({start + 8 * i * (2 * SHAPE_N), true}, tile.column + first, pairs[i], pairs[2 + i]);
        return;
      }
      const u32 box = shared_address(block_memory().input[first / 64]);
      store_blocks(box + swizzled<128>(first_p_row(wave) + lane % 16, first % 64 / 8 + lane / 16), pairs);
      if (first % 64 < 48) return;
      fence_shared();
      warpgroup_sync(warpgroup);
      if (uniform(threadIdx.x / 32 % 4) == first / 64 && elected()) tma_store(problem.output_map, tile.column + first - 48, tile.run + slab, box + slab * 128);
    });
  }
  await_stores_read();
}
