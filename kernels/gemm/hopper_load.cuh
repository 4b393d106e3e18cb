// The loading warpgroup on SM 9.0. It fills a ring of stages, by TMA where it can, and runs ahead into the next tile. A
// stage's `full` barrier says that its data has landed, and its `empty` barrier that every warp which reads it, in both
// blocks of a pair, has finished.

constexpr int LOAD_THREADS = 128;
constexpr bool COPIES = GATHER || BLOCK_SCALED;

// A place in the ring of stages.
struct Cursor {
  u32 stage = 0, parity = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// The first input row of a tile whose rows TMA can load, or -1 if they must be gathered. Gathered rows often follow one
// another after all. Each loading warp looks for itself.
template <class Problem>
DEVICE int first_of_run(const Problem& problem, const Tile& tile) {
  if constexpr (!GATHER) return tile.segment.first_row + tile.token;
  if (problem.mapped_rows() == 0 || tile.tokens < BLOCK_M) return -1;
  const int first = problem.input_row(tile.segment, tile.token);
  bool follows = first <= problem.mapped_rows() - BLOCK_M;
  UNROLL for (int i = 0; i < cdiv(BLOCK_M, 32); i++) {
    const int r = min(32 * i + (int)threadIdx.x % 32, BLOCK_M - 1);
    follows &= problem.input_row(tile.segment, tile.token + r) == first + r;
  }
  return __all_sync(~0u, follows) ? first : -1;
}

// A tensor map's box is a whole operand of a stage, or half of one that is shared or gated.
constexpr int BOXES = GATED || PAIR == SHARE_WEIGHTS ? 2 : 1;
DEVICE int row_of_box(const Tile& tile, int box) { return tile.column + box * (GATED ? SHAPE_N : BLOCK_N / 2); }

template <class Problem>
DEVICE void start_tma(const Problem& problem, const Tile& tile, int run, Shared& memory, int stage, int k_tile) {
  u64& full = memory.full[stage];
  const int k = k_tile * BLOCK_K, rank = cluster_rank(), matrix = problem.matrix_of(tile.segment);
  const TensorMap* map = problem.map_of(tile.segment);
  const bool once = Problem::STREAMED_ROWS > 0 && tile.segment.rows <= Problem::STREAMED_ROWS;
  const bool loads_input = !GATHER || run >= 0;
  barrier_expect(full, STAGE_WEIGHT_BYTES + (loads_input ? 128 * BLOCK_M : 0));
  if constexpr (PACKED) {
    UNROLL for (int slab = 0; slab < BLOCK_N / 64; slab++)
      bulk_load(memory.weights[stage] + slab * SLAB_BYTES, strip_of(problem, tile, slab) + slab_start(k_tile), SLAB_BYTES, full, once);
  } else if (PAIR == SHARE_WEIGHTS && !tile.apart) {
    tma_load<true>(memory.weights[stage] + rank * BLOCK_N / 2 * 128, map, k, row_of_box(tile, rank), matrix, full, once);
  } else {
    UNROLL for (int box = 0; box < BOXES; box++)
      tma_load<false>(memory.weights[stage] + box * BLOCK_N / 2 * 128, map, k, row_of_box(tile, box), matrix, full, once);
  }
  if (loads_input) {
    const int own = PAIR == SHARE_INPUT ? rank * BLOCK_M / 2 : 0, row = run + own;
    tma_load<PAIR == SHARE_INPUT>(memory.input[stage] + own * 128, problem.input_map, k, row, 0, full);
  }
}

// While the kernel ahead drains, the weights of two stages can come as far as L2. More, or any for the small batches of
// a swapped tile, only hold up the real copies.
template <class Problem>
DEVICE void prefetch_weights(const Problem& problem) {
  const Deal deal(problem);
  if (!deal.goes_on()) return;
  const Tile tile = tile_at(problem, deal.index);
  const int end = min(tile.k_begin + 2, tile.k_end);
  _Pragma("unroll 1") for (int k_tile = tile.k_begin; k_tile < end; k_tile++)
    UNROLL for (int box = 0; box < BOXES; box++)
      if (PAIR != SHARE_WEIGHTS || tile.apart || box == cluster_rank())
        tma_prefetch(problem.map_of(tile.segment), k_tile * BLOCK_K, row_of_box(tile, box), problem.matrix_of(tile.segment));
}

template <class Problem>
DEVICE void load_tiles(const Problem& problem, Shared& memory) {
  const int thread = threadIdx.x % LOAD_THREADS;
  if (!COPIES && thread >= 32) return;
  Cursor at;
  for (Walk walk(problem); walk.goes_on(); walk.advance()) {
    const Tile tile = tile_at(problem, walk.index);
    const bool claims = walk.claims() && thread == 0 && cluster_rank() == 0;
    u32 claimed;
    const ScaleCopier<LOAD_THREADS> scales(problem, tile, thread);
    const auto input = input_copier<LOAD_THREADS>(problem, tile, thread);
    const int run = first_of_run(problem, tile);
    _Pragma("unroll 1") for (int k_tile = tile.k_begin; k_tile < tile.k_end; k_tile++, at.advance()) {
      if (claims && k_tile == max(K_TILES - 3, 0)) claimed = walk.claim(problem);
      barrier_wait(memory.empty[at.stage], at.parity ^ 1);
      if (thread == 0) start_tma(problem, tile, run, memory, at.stage, k_tile);
      if (GATHER && run < 0) input.copy(memory.input[at.stage], k_tile);
      scales.copy(memory, at.stage, k_tile);
      if constexpr (COPIES) barrier_arrive_after_copies(memory.full[at.stage]);
    }
    if (claims) walk.post(claimed);
    if (thread < 32) problem.foresee(tile.segment, tile.token, tile.tokens);
  }
  // A block must outlive its partner's last arrivals on its barriers.
  if constexpr (PAIR != ALONE)
    for (int i = 0; i < STAGES; i++, at.advance()) barrier_wait(memory.empty[at.stage], at.parity ^ 1);
  asm volatile("cp.async.wait_all;" ::: "memory");
}
