// The input warps on SM 9.0, for gathered rows that often follow one another after all. TMA loads a tile of such a run,
// and any other is gathered.

// A tile's rows, spread over the lanes. Each warp looks for itself.
struct Listed {
  static constexpr int PASSES = cdiv(BLOCK_M, 32);
  int rows[PASSES];

  static DEVICE int token(int pass) { return min(32 * pass + (int)threadIdx.x % 32, BLOCK_M - 1); }

  template <class Problem>
  DEVICE Listed(const Problem& problem, const Tile& tile) {
    UNROLL for (int i = 0; i < PASSES; i++) rows[i] = tile.tokens < BLOCK_M ? -1 : problem.input_row(tile.segment, tile.token + token(i));
  }

  // The first row if the others follow it within the input's map, or -1.
  DEVICE int run(int mapped_rows) const {
    const int first = uniform(rows[0]);
    bool follows = first <= mapped_rows - BLOCK_M;
    UNROLL for (int i = 0; i < PASSES; i++) follows &= rows[i] == first + token(i);
    return uniform(__all_sync(~0u, follows) ? first : -1);
  }
};

// Looking a tile's rows up takes longer than the stages last, so it is done in the middle of the tile before.
template <class Problem>
DEVICE void load_runs(const Problem& problem, Shared& memory, int warp) {
  static_assert(!Problem::CLAIMS, "runs and claims share their slots");
  const u32 thread = 32 * warp + threadIdx.x % 32;
  Cursor at;
  Walk walk(problem);
  if (!walk.goes_on()) return;
  Tile next = tile_at(problem, walk.index);
  Listed listed(problem, next);
  while (walk.goes_on()) {
    const Tile tile = walk.directed(next);
    const int run = listed.run(problem.mapped_rows());
    if (thread == 0) memory.runs[walk.turn % TURN_SLOTS] = run;
    if (run < 0) __threadfence_block();
    __syncwarp();
    walk.advance();
    const auto look_ahead = [&] {
      if (walk.goes_on()) next = tile_at(problem, walk.index), listed = Listed(problem, next);
    };
    if (run >= 0) {
      fill_stages(tile, memory, at, [&](int stage, int k_tile) {
        if (elected()) {
          if (warp == 0) start_input(problem, run, memory, stage, k_tile);
          barrier_arrive_for(warp == 0 ? 31 : 32, memory.full[stage]);
        }
        if (k_tile == (k_bound(0) + k_bound(1)) / 2) look_ahead();
      });
    } else {
      const auto input = input_copier<INPUT_THREADS>(problem, tile, thread);
      fill_stages(tile, memory, at, [&](int stage, int k_tile) {
        input.copy(memory.input[stage], k_tile);
        __syncwarp();
        barrier_arrive_after_copies(memory.full[stage]);
      });
      look_ahead();
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}
