// Copies into a stage by `cp.async`, shared among THREADS threads: gathered rows, block scales, and on GPUs without TMA
// everything. Rows that a tile lacks are not copied. What lies there instead reaches only sums that are never stored.

// ROWS rows of PITCH bytes for each stage, from rows of ROW_BYTES. Past the end of a row come zeros.
template <int ROWS, int PITCH, int ROW_BYTES, int THREADS>
struct RowCopier {
  static constexpr int CHUNKS = PITCH / 16, STEP = THREADS / CHUNKS, PASSES = cdiv(ROWS, STEP);
  static_assert(STEP % 4 == 0, "a pass changes the swizzle by a constant");
  const u8* source;
  int row, chunk, rows, source_rows[PASSES];

  // `source_row(r)` is negative for a row to leave out, as it is from `rows` on.
  template <class Map>
  DEVICE RowCopier(const u8* matrix, int thread, int rows, Map source_row) : row(thread / CHUNKS), chunk(thread % CHUNKS), rows(rows) {
    source = matrix + 16 * chunk;
    UNROLL for (int i = 0; i < PASSES; i++) source_rows[i] = row + i * STEP < ROWS ? source_row(row + i * STEP) : -1;
  }

  template <int COUNT>
  DEVICE void copy_passes(u8* stage, int k_tile) const {
    const bool inside = ROW_BYTES % PITCH == 0 || k_tile * PITCH + 16 * chunk < ROW_BYTES;
    const u8* from = source + (inside ? k_tile * PITCH : -16 * chunk);
    asm("" : "+l"(from));  // Each address is then one multiply-add.
    const u32 to = shared_address(stage) + swizzled<PITCH>(row, chunk);
    UNROLL for (int i = 0; i < COUNT; i++) {
      asm volatile("{\n .reg .pred wanted;\n setp.ge.s32 wanted, %3, 0;\n @wanted cp.async.cg.shared.global [%0], [%1], 16, %2;\n}"
                   ::"r"((to ^ i * STEP % 8 * 16) + i * STEP * PITCH), "l"(from + (u64)(u32)source_rows[i] * ROW_BYTES),
                   "r"(inside ? 16 : 0), "r"(source_rows[i]));
    }
  }

  DEVICE void copy(u8* stage, int k_tile) const {
    // A pass takes a warp some 40 cycles even if it copies nothing, which would be most of a thin tile's time.
    if (PASSES > 2 && rows <= STEP) copy_passes<1>(stage, k_tile);
    else copy_passes<PASSES>(stage, k_tile);
  }
};

template <int THREADS, class Problem>
DEVICE auto input_copier(const Problem& problem, const Tile& tile, int thread) {
  const auto row = [&](int r) { return r < tile.tokens ? problem.input_row(tile.segment, tile.token + r) : -1; };
  return RowCopier<BLOCK_M, 128, SHAPE_K * bytes_of(INPUT), THREADS>(problem.input, thread, tile.tokens, row);
}

// The strip of packed weights that holds a row of a half, or the half's last.
template <class Problem>
DEVICE const u8* strip_of(const Problem& problem, const Segment& segment, int half, int row) {
  return problem.stack_of(segment) + (u64)((problem.matrix_of(segment) * HALVES + half) * STRIPS + min(row / 64, STRIPS - 1)) * STRIP_BYTES;
}

template <class Problem>
DEVICE const u8* strip_of(const Problem& problem, const Tile& tile, int slab) {
  return strip_of(problem, tile.segment, 64 * slab / TILE_COLUMNS, tile.column + 64 * slab % TILE_COLUMNS);
}

template <int THREADS>
struct SlabCopier {
  const u8* strips[cdiv(BLOCK_N, 64)];
  int thread;

  DEVICE void copy(u8* stage, int k_tile) const {
    UNROLL for (int slab = 0; slab < BLOCK_N / 64; slab++)
      UNROLL for (int first = 0; first < SLAB_BYTES; first += 16 * THREADS) {
        const int at = first + 16 * thread;
        if (at >= SLAB_BYTES) continue;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(stage) + slab * SLAB_BYTES + at),
                     "l"(strips[slab] + slab_start(k_tile) + at));
      }
  }
};

template <int THREADS, class Problem>
DEVICE auto weight_copier(const Problem& problem, const Tile& tile, int thread) {
  if constexpr (PACKED) {
    SlabCopier<THREADS> copier{{}, thread};
    UNROLL for (int slab = 0; slab < BLOCK_N / 64; slab++) copier.strips[slab] = strip_of(problem, tile, slab);
    return copier;
  } else {
    constexpr int ROW_BYTES = SHAPE_K * bytes_of(WEIGHTS);
    const u8* matrix = problem.stack_of(tile.segment) + (u64)problem.matrix_of(tile.segment) * HALVES * SHAPE_N * ROW_BYTES;
    const auto row = [&](int r) {
      const int column = tile.column + r % TILE_COLUMNS;
      return column < SHAPE_N ? r / TILE_COLUMNS * SHAPE_N + column : -1;
    };
    return RowCopier<BLOCK_N, WEIGHT_PITCH, ROW_BYTES, THREADS>(matrix, thread, BLOCK_N, row);
  }
}

// This thread's part of the packed weights of a wave.
DEVICE Slab slab_in(const Shared& memory, int stage, int wave, int k_tile) {
  Slab slab;
  slab.load(memory.weights[stage] + first_p_row(wave) / 64 * SLAB_BYTES, k_tile);
  return slab;
}

template <int THREADS>
struct ScaleCopier {
  static constexpr int PASSES = cdiv(BLOCK_M, THREADS), N_BLOCKS = cdiv(SHAPE_N, SCALE_WIDTH);
  const float *token[GATHER ? PASSES : 1], *weight;
  int thread, tokens, row_stride, k_stride;

  template <class Problem>
  DEVICE ScaleCopier(const Problem& problem, const Tile& tile, int thread)
      : thread(thread), tokens(tile.tokens), row_stride(problem.scale_row_stride), k_stride(problem.scale_k_stride) {
    if constexpr (BLOCK_SCALED) {
      UNROLL for (int i = 0; i < (GATHER ? PASSES : 1); i++) {
        const int r = thread + i * THREADS;
        token[i] = problem.input_scales + (u64)(u32)(r < tokens ? problem.input_row(tile.segment, tile.token + r) : 0) * (u32)row_stride;
      }
      const int block = min((tile.column + thread % TILE_SCALES * SCALE_SPAN) / SCALE_WIDTH, N_BLOCKS - 1);
      const int half = problem.matrix_of(tile.segment) * HALVES + thread / TILE_SCALES;
      weight = problem.weight_scales + ((u64)half * N_BLOCKS + block) * K_BLOCKS;
    }
  }

  static DEVICE void copy_one(float* to, const float* from, u32 wanted) {
    asm volatile("{\n .reg .pred wanted;\n setp.ne.u32 wanted, %2, 0;\n @wanted cp.async.ca.shared.global [%0], [%1], 4;\n}"
                 ::"r"(shared_address(to)), "l"(from), "r"(wanted));
  }

  DEVICE void copy_tokens(Shared& memory, int stage, int k_tile) const {
    UNROLL for (int part = 0; BLOCK_SCALED && part < SCALES_PER_STAGE; part++)
      UNROLL for (int i = 0; i < PASSES; i++) {
        const float* const own = GATHER ? token[i] : token[0] + (u64)i * THREADS * row_stride;
        const int r = thread + i * THREADS;
        copy_one(&memory.scales[stage][part].token[r], own + (u64)k_block(k_tile, part) * k_stride, r < tokens);
      }
  }

  DEVICE void copy_weights(Shared& memory, int stage, int k_tile) const {
    UNROLL for (int part = 0; BLOCK_SCALED && part < SCALES_PER_STAGE; part++)
      copy_one(&memory.scales[stage][part].weight[0][0] + thread, weight + k_block(k_tile, part), thread < HALVES * TILE_SCALES);
  }
};
