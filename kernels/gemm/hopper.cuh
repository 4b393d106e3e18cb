// The kernel on SM 9.0: one warpgroup loads and stores, and the one or two here multiply with `wgmma`.

constexpr int THREADS = 32 * MATH_WARPS + 128;
constexpr int LOAD_REGISTERS = GATHER ? 56 : 40, MATH_REGISTERS = GATHER ? 224 : 232;

static_assert(INPUT == WEIGHTS, "not on this path");

#if CLUSTER_BLOCKS > 1
#define GEMM_KERNEL extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, BLOCKS_PER_SM)
#else
#define GEMM_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
#endif

// After a split along K, each warp's sums go to one block of the cluster, which adds them in a fixed order. Gives whether
// that block is this one.
DEVICE bool gather_sums(Shared& memory, float (&sums)[WAVES][SUMS]) {
  constexpr int QUADS = WAVES * SUMS / 4;
  const int warp = uniform(threadIdx.x / 32), owner = warp % SPLIT_K, rank = cluster_rank();
  const auto slot = [&](int sender) { return memory.outbox + (sender * OWNED_WARPS + warp / SPLIT_K) * QUADS * 32 + threadIdx.x % 32; };
  float* const flat = &sums[0][0];
  if (rank != owner) {
    const u32 to = address_in(owner, slot(rank - (rank > owner))), barrier = address_in(owner, &memory.summed);
    UNROLL for (int i = 0; i < QUADS; i++) send(to + i * 512, flat + 4 * i, barrier);
    return false;
  }
  barrier_wait(memory.summed, 0);
  UNROLL for (int sender = 0; sender < SPLIT_K - 1; sender++)
    UNROLL for (int i = 0; i < QUADS; i++) {
      const float4 sent = slot(sender)[i * 32];
      flat[4 * i] += sent.x, flat[4 * i + 1] += sent.y, flat[4 * i + 2] += sent.z, flat[4 * i + 3] += sent.w;
    }
  return true;
}

template <class Problem>
DEVICE void compute_tiles(const Problem& problem, Shared& memory, int warpgroup) {
  constexpr bool HAS_HALVES = HAS_HALF_TILES && Problem::FORESEEN;
  Reader at;
  Outbox outbox = {memory, warpgroup};
  Walk walk(problem);
  float sums[WAVES][SUMS] = {};
  Debt<Problem, STAGED_COLUMNS ? 0 : MATH_WARPS> debt(problem);
  if (!takes_over(problem)) await_earlier_kernels();
  for (; walk.goes_on(); walk.advance()) {
    if constexpr (!OVERWRITES) UNROLL for (auto& wave : sums) UNROLL for (float& sum : wave) sum = 0.f;
    await_stage(memory, at, GATHER && BLOCK_SCALED);
    Tile tile = straightened(skewed(problem, walk.directed(posted_tile(memory, walk.turn))));
    problem.expect(tile);
    debt.pay_before(problem, tile);
    const int tokens = uniform(tile.tokens), own_rows = SWAP ? (tokens > 0 ? P_ROWS : 0) : tokens - 64 * warpgroup;
    _Pragma("unroll 1") for (bool is_holding = HOLDS && walk.turn > 0;; is_holding = false) {
      if (is_holding) tile.k_end = K_TILES / 2 + (LAG ? 4 * warpgroup : 0);  // Each pauses while the other multiplies.
      if (HAS_HALVES && own_rows > 0 && uniform(tile.is_half)) multiply<HAS_HALVES, Q_ROWS / 2>(tile, memory, warpgroup, at, sums);
      else if (own_rows > (WAVES - 1) * WARPGROUPS * 64) multiply_narrowest<NARROWS ? WIDTH_STEP : Q_ROWS>(tokens, tile, memory, warpgroup, at, sums);
      else if (!SWAP && WAVES > 1 && own_rows > 0) multiply<1>(tile, memory, warpgroup, at, sums);
      else multiply<0>(tile, memory, warpgroup, at, sums);
      if (!is_holding) break;
      outbox.send_held();
      tile.k_begin = tile.k_end, tile.k_end = K_TILES;
    }
    if constexpr (STORES_LAST_TILE)
      if (uniform(walk.is_last())) return store_last_tile(problem, posted_tile(memory, walk.turn), warpgroup, sums);
    // Reading the tile again spares the main loop its registers.
    outbox.send([&] {
      if (SPLIT_K == 1 || gather_sums(memory, sums)) outbox.finish(problem, posted_tile(memory, walk.turn), sums);
    });
  }
  if (HOLDS && walk.turn > 0) outbox.send_held();
  debt.pay(problem);
}

template <class Problem>
DEVICE void load_rows(const Problem& problem, Shared& memory, int warp) {
  if constexpr (GATHERS_RUNS) load_runs(problem, memory, warp);
  else load_input(problem, memory, warp);
}

template <class Problem>
DEVICE void finish_tiles(const Problem& problem, Shared& memory) {
  if (OUTPUT_MAP && (STAGED_COLUMNS || STORES_LAST_TILE) && elected()) prefetch_map(problem.output_map);
  if constexpr (HAS_REMNANT) multiply_remnant(problem, memory);
  if constexpr (STAGED_COLUMNS) store_tiles(problem, memory);
}

DEVICE void init_barriers(Shared& memory) {
  UNROLL for (int stage = 0; stage < STAGES; stage++) {
    barrier_init(memory.full[stage], FULL_ARRIVALS);
    barrier_init(memory.empty[stage], PAIR == ALONE ? MATH_WARPS : 2 * MATH_WARPS);
  }
  if constexpr (STAGED_COLUMNS) barrier_init(memory.staged[0], 4), barrier_init(memory.staged[1], 4), barrier_init(memory.drained, 1);
  if constexpr (LAG) barrier_init(memory.led, 1);
  if constexpr (SPLIT_K > 1) {
    const int owned_warps = (MATH_WARPS - cluster_rank() + SPLIT_K - 1) / SPLIT_K;
    barrier_init(memory.summed, 1);
    barrier_expect(memory.summed, owned_warps * (SPLIT_K - 1) * WAVES * SUMS * 128);
  }
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

template <class Problem>
DEVICE void gemm(const Problem& problem) {
  Shared& memory = block_memory();
  const int warp = uniform(threadIdx.x / 32), other = warp - MATH_WARPS;
  if (warp == 0 && elected()) init_barriers(memory);
  if (other == 0 && !PACKED && elected()) prefetch_map(problem.weight_map);
  if (other == 1 && (!GATHER || GATHERS_RUNS) && elected()) prefetch_map(problem.input_map);
  if constexpr (Problem::CLAIMS) clear_claims();
  if constexpr (CLUSTER > 1) cluster_sync();
  else __syncthreads();
  if (!problem.is_settled()) {
    if (warp == 0 && elected()) prefetch_weights(problem);
    await_earlier_kernels();
    problem.survey();
  } else if (problem.admits_early() && other != 0) {
    admit_next_kernel();
  }

  if (other >= 0) {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOAD_REGISTERS));
    if (other == 0) load_weights(problem, memory);
    else if (other <= INPUT_WARPS) load_rows(problem, memory, other - 1);
    else if (HAS_SCALE_WARP && other == 2) load_scales(problem, memory);
    else if (other == 3) finish_tiles(problem, memory);
  } else {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MATH_REGISTERS));
    compute_tiles(problem, memory, warp / 4);
  }
}
