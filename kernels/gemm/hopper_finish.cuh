// The math warps' side of the storing warp's barriers, on SM 9.0.

// Where the stages leave room to stage only half of a tile, the other half waits in registers, and is staged in the middle
// of the next tile. Block scaling has none to spare.
constexpr bool HOLDS = OUTPUT_MAP && !SWAP && !BLOCK_SCALED && MOVES_REGISTERS && K_TILES > 1 && 2 * STAGED_COLUMNS == TILE_COLUMNS;

struct Outbox {
  Shared& memory;
  int warpgroup;
  u32 parity = 0;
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
