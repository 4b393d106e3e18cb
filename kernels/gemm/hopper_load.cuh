// The loading warps on SM 9.0. They fill a ring of stages, by TMA where they can, and run ahead into the next tile. A
// stage's `full` barrier says that its data has landed, and its `empty` barrier that every warp which reads it, in both
// blocks of a pair, has finished.
//
// Each copy takes a warp a hundred cycles or so, which is much of a thin tile's stage. So the weights, the input and the
// scales have a warp each; or up to three gather the input with its scales.
//
// Whoever announces a bulk copy's bytes arrives with them. An arrival that follows `cp.async` is not ordered after that,
// and if it came first the stage could be full without them.

// Two math warpgroups with large tiles need the registers that the loading one can spare.
constexpr bool MOVES_REGISTERS = WARPGROUPS == 2 && BLOCKS_PER_SM == 1;
constexpr int INPUT_WARPS = GATHER ? least(cdiv(BLOCK_M, 8), STAGED_COLUMNS || HAS_REMNANT ? 2 : 3) : 1, INPUT_THREADS = 32 * INPUT_WARPS;
constexpr bool HAS_SCALE_WARP = BLOCK_SCALED && !GATHER;
// Copying each token's scale on its own takes a tenth of a large tile's speed.
constexpr bool BULK_SCALES = HAS_SCALE_WARP && !SWAP;
constexpr int SCALE_ARRIVALS = BULK_SCALES ? HALVES * TILE_SCALES : HAS_SCALE_WARP ? 32 : 0;
constexpr int FULL_ARRIVALS = 1 + (GATHER ? INPUT_THREADS : 1) + SCALE_ARRIVALS + BULK_SCALES;

// A place in the ring of stages.
struct Cursor {
  u32 stage = 0, parity = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

template <class Fill>
DEVICE void fill_stages(const Tile& tile, Shared& memory, Cursor& at, Fill fill) {
  _Pragma("unroll 1") for (int step = tile.k_begin; step < tile.k_end; step++, at.advance()) {
    barrier_wait(memory.empty[at.stage], at.parity ^ 1);
    fill(at.stage, tile.k_at(step));
  }
}

template <class Problem>
DEVICE bool has_bulk_scales(const Problem& problem) {
  return BULK_SCALES && problem.scale_row_stride == 1;
}

template <class Problem>
DEVICE Tile skewed(const Problem& problem, Tile tile) {
  if (!has_bulk_scales(problem)) return tile;
  tile.skew = (u64)problem.input_scales / 4 + tile.segment.first_row + tile.token, tile.skew_step = problem.scale_k_stride;
  return tile;
}

// For the math warps, to whom a tile's direction matters only by its skew.
DEVICE Tile straightened(Tile tile) {
  if constexpr (BULK_SCALES && SCALE_DEPTH == BLOCK_K) {
    if (tile.is_backwards) tile.skew += (K_TILES - 1) * tile.skew_step, tile.skew_step = -tile.skew_step;
    tile.is_backwards = false, tile.skew = uniform(tile.skew), tile.skew_step = uniform(tile.skew_step);
  }
  return tile;
}

// Finding a tile takes divisions, and perhaps a load, for which the tensor cores would wait. So the math warps are told,
// and may read it once its first stage is full.
DEVICE void post_tile(Shared& memory, u32 turn, const Tile& tile) {
  memory.tiles[turn % TURN_SLOTS] = {tile.segment.group, tile.segment.first_row + tile.token, tile.tokens, tile.column + tile.is_half};
  __syncwarp();
}

DEVICE Tile posted_tile(const Shared& memory, u32 turn) {
  const int4 words = memory.tiles[turn % TURN_SLOTS];
  Tile tile = {{words.x}, words.y, words.z, words.w & ~(int)HAS_HALF_TILES, k_bound(0), k_bound(1)};
  tile.is_half = words.w & HAS_HALF_TILES;
  if constexpr (GATHERS_RUNS) tile.run = memory.runs[turn % TURN_SLOTS];
  return tile;
}

// A tensor map's box is a whole operand of a stage, or half of one that is shared or gated.
constexpr int BOXES = GATED || PAIR == SHARE_WEIGHTS ? 2 : 1;
DEVICE int row_of_box(const Tile& tile, int box) { return tile.column + box * (GATED ? SHAPE_N : BLOCK_N / 2); }

template <class Problem>
DEVICE void start_weights(const Problem& problem, const Tile& tile, Shared& memory, int stage, int k_tile) {
  u64& full = memory.full[stage];
  const int k = k_tile * BLOCK_K, rank = cluster_rank(), matrix = problem.matrix_of(tile.segment);
  const TensorMap* map = problem.map_of(tile.segment);
  const bool once = Problem::STREAMED_ROWS > 0 && tile.segment.rows <= Problem::STREAMED_ROWS && problem.streams();
  barrier_expect(full, STAGE_WEIGHT_BYTES >> tile.is_half);
  if constexpr (PACKED) {
    UNROLL for (int slab = 0; slab < BLOCK_N / 64; slab++)
      bulk_load(memory.weights[stage] + slab * SLAB_BYTES, strip_of(problem, tile, slab) + slab_start(k_tile), SLAB_BYTES, full, once);
  } else if (PAIR == SHARE_WEIGHTS && !tile.apart) {
    if (tile.is_half && rank) return;
    tma_load<true>(memory.weights[stage] + rank * BLOCK_N / 2 * 128, map, k, row_of_box(tile, rank), matrix, full, once);
  } else {
    UNROLL for (int box = 0; box < BOXES; box++)
      tma_load<false>(memory.weights[stage] + box * BLOCK_N / 2 * 128, map, k, row_of_box(tile, box), matrix, full, once);
  }
}

template <class Problem>
DEVICE void prefetch_stages(const Problem& problem, const Tile& tile, int stages) {
  const int end = min(tile.k_begin + stages, tile.k_end);
  _Pragma("unroll 1") for (int k_tile = tile.k_begin; k_tile < end; k_tile++)
    UNROLL for (int box = 0; box < BOXES; box++)
      if (PAIR != SHARE_WEIGHTS || tile.apart || box == cluster_rank())
        tma_prefetch(problem.map_of(tile.segment), k_tile * BLOCK_K, row_of_box(tile, box), problem.matrix_of(tile.segment));
}

// Weights that the kernel ahead may still write can come as far as L2. Of a known tile, more than two stages, or any for
// the small batches of a swapped one, only hold up the real copies. A guess is that every matrix has one row tile.
template <class Problem>
DEVICE void prefetch_weights(const Problem& problem) {
  if constexpr (Problem::FORESEEN && !SWAP) {
    const Deal deal(problem);
    if (deal.goes_on()) prefetch_stages(problem, tile_at(problem, deal.index), 2);
  } else if (!PACKED && SPLIT_K == 1 && problem.guesses()) {
    constexpr int SM_ROWS = BLOCKS_PER_SM * (PAIR == SHARE_WEIGHTS ? BLOCK_N / 2 : BLOCK_N), GUESSED_ROWS = 384;
    const int index = blockIdx.x / CLUSTER;
    prefetch_stages(problem, {{index / COLUMN_TILES}, 0, 0, index % COLUMN_TILES * CLUSTER_COLUMNS, 0, K_TILES}, GUESSED_ROWS / SM_ROWS);
  }
}

// With settled weights, this is the warp that holds the next kernel back until all of this one's are on their way.
template <class Problem>
DEVICE void load_weights(const Problem& problem, Shared& memory) {
  Cursor at;
  for (Walk walk(problem); walk.goes_on(); walk.advance()) {
    const Tile tile = walk.directed(tile_at(problem, walk.index));
    const bool claims = walk.claims() && cluster_rank() == 0;
    u32 claimed;
    post_tile(memory, walk.turn, tile);
    fill_stages(tile, memory, at, [&](int stage, int k_tile) {
      // The copy engine serves requests in order, and the first input comes late if its rows must be looked up.
      if (GATHERS_RUNS && !SWAP && MOVES_REGISTERS && walk.turn == 0 && at.stage == 2 && !at.parity) barrier_wait(memory.full[0], 0);
      if (elected()) start_weights(problem, tile, memory, stage, k_tile);
      if (claims && k_tile == max(K_TILES - 3, 0)) claimed = walk.claim(problem);
    });
    if (claims && threadIdx.x % 32 == 0) walk.post(claimed);
  }
  if (problem.admits_early()) admit_next_kernel();
  // A block must outlive its partner's last arrivals on its barriers.
  if constexpr (PAIR != ALONE)
    for (int i = 0; i < STAGES; i++, at.advance()) barrier_wait(memory.empty[at.stage], at.parity ^ 1);
}

template <class Problem>
DEVICE void start_input(const Problem& problem, int first_row, Shared& memory, int stage, int k_tile) {
  const int own = PAIR == SHARE_INPUT ? cluster_rank() * BLOCK_M / 2 : 0;
  barrier_expect(memory.full[stage], 128 * BLOCK_M);
  tma_load<PAIR == SHARE_INPUT>(memory.input[stage] + own * 128, problem.input_map, k_tile * BLOCK_K, first_row + own, 0, memory.full[stage]);
}

template <class Problem>
DEVICE void load_input(const Problem& problem, Shared& memory, int warp) {
  const u32 thread = 32 * warp + threadIdx.x % 32;
  Cursor at;
  for (Walk walk(problem); walk.goes_on(); walk.advance()) {
    const Tile tile = walk.directed(tile_at(problem, walk.index));
    const ScaleCopier<INPUT_THREADS> scales(problem, tile, thread);
    const auto input = input_copier<INPUT_THREADS>(problem, tile, thread);
    await_input(problem, tile, walk.turn);
    fill_stages(tile, memory, at, [&](int stage, int k_tile) {
      if constexpr (GATHER) {
        input.copy(memory.input[stage], k_tile);
        scales.copy_tokens(memory, stage, k_tile), scales.copy_weights(memory, stage, k_tile);
        __syncwarp();
        barrier_arrive_after_copies(memory.full[stage]);
      } else if (elected()) {
        start_input(problem, tile.segment.first_row + tile.token, memory, stage, k_tile);
      }
    });
  }
  end_handover(problem);
  if constexpr (GATHER) asm volatile("cp.async.wait_all;" ::: "memory");
}

// They are copied in whole runs of 16 bytes, which never cross into a page that has none of them.
template <class Problem>
DEVICE void start_token_scales(const Problem& problem, const Tile& tile, Shared& memory, int stage, int k_tile) {
  UNROLL for (int part = 0; part < SCALES_PER_STAGE; part++) {
    const u32 skew = tile.skew_at(k_tile, part), bytes = (skew + tile.tokens + 3) / 4 * 16;
    const float* const first = problem.input_scales + tile.segment.first_row + tile.token + (u64)k_block(k_tile, part) * tile.skew_step;
    if (part < SCALES_PER_STAGE - 1) barrier_expect_more(memory.full[stage], bytes);
    else barrier_expect(memory.full[stage], bytes);
    bulk_load((u8*)memory.scales[stage][part].token, (const u8*)(first - skew), bytes, memory.full[stage], false);
  }
}

template <class Problem>
DEVICE void load_scales(const Problem& problem, Shared& memory) {
  const int lane = threadIdx.x % 32;
  Cursor at;
  for (Walk walk(problem); walk.goes_on(); walk.advance()) {
    const Tile tile = skewed(problem, walk.directed(tile_at(problem, walk.index)));
    const ScaleCopier<32> scales(problem, tile, lane);
    const auto finish = [&](int stage, int k_tile) {
      scales.copy_weights(memory, stage, k_tile);
      __syncwarp();
      if (lane < SCALE_ARRIVALS) barrier_arrive_after_copies(memory.full[stage]);
    };
    await_input(problem, tile, walk.turn);
    if (has_bulk_scales(problem) && uniform(tile.tokens) > 0) {
      fill_stages(tile, memory, at, [&](int stage, int k_tile) {
        if (elected()) start_token_scales(problem, tile, memory, stage, k_tile);
        finish(stage, k_tile);
      });
    } else {
      fill_stages(tile, memory, at, [&](int stage, int k_tile) {
        scales.copy_tokens(memory, stage, k_tile);
        if constexpr (BULK_SCALES) {
          barrier_hold_for_copies(memory.full[stage]);
          __syncwarp();
          if (lane == 0) barrier_arrive(memory.full[stage]);
        }
        finish(stage, k_tile);
      });
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}
