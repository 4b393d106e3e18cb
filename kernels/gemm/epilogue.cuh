// From a warp's sums to the output, which is row-major with SHAPE_N columns.

// One output from its sums; `up` is used only with GATED.
template <class Problem>
DEVICE float finish(const Problem& problem, const Tile& tile, float token, int column, float sum, float up) {
  const auto scaled = [&](float value, int half) {
    const int row = half * SHAPE_N + (SHAPE_N % CLUSTER_COLUMNS ? min(column, SHAPE_N - 1) : column);
    return value * (token * problem.weight_factor(tile.segment, row)) + problem.bias(tile.segment, row);
  };
  return problem.activate(scaled(sum, 0), GATED ? scaled(up, 1) : 0.f);
}

// A token's row of the output. A null pointer cannot stand for none: ptxas may test it before the zero has landed.
struct Row {
  u8* start;
  bool is_there;
};

// The tile has a token.
template <class Problem>
DEVICE Row output_of(const Problem& problem, const Tile& tile, int token) {
  const u32 row = problem.output_row(tile.segment, tile.token + min(token, tile.tokens - 1));
  return {(u8*)problem.output + (u64)row * (SHAPE_N * bytes_of(OUTPUT)), token < tile.tokens};
}

template <class Problem>
DEVICE float factor_of(const Problem& problem, const Tile& tile, int token) {
  return problem.token_factor(tile.segment, tile.token + min(token, tile.tokens - 1));
}

// Whether this warp has any token in a wave of an unswapped tile.
DEVICE bool has_rows(const Tile& tile, int wave) { return uniform(tile.tokens - first_p_row(wave)) > 0; }

constexpr bool WIDE_STORES = OUTPUT != F32 && SHAPE_N % 4 == 0;

DEVICE void store_one(Row row, int column, float value) {
  if (!row.is_there || column >= SHAPE_N) return;
  if constexpr (OUTPUT == F32) ((float*)row.start)[column] = value;
  else ((u16*)row.start)[column] = pack<OUTPUT>(value, 0.f);
}

// Four lanes hold 16 columns of a row, two in `low` and two in `high` each. They trade halves, so that each stores 8
// bytes and together they fill a sector.
DEVICE void store_sixteen(Row row, int first_column, u32 low, u32 high) {
  const int lane = threadIdx.x % 4, odd = lane % 2, column = first_column + 8 * odd + 4 * (lane / 2);
  const u32 traded = __shfl_xor_sync(~0u, odd ? low : high, 1);
  if (row.is_there && column < SHAPE_N) __stwb((uint2*)(row.start + 2 * column), odd ? uint2{traded, high} : uint2{low, traded});
}

DEVICE u32 transposed(u32 pairs) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pairs));
  return pairs;
}

// Tokens along P. `put(first column in the tile, values[2 rows][4])` takes 16 columns at a time.
template <class Problem, class Put>
DEVICE void finish_rows(const Problem& problem, const Tile& tile, int wave, const float (&sums)[SUMS], Put put) {
  const int token = first_p_row(wave) + threadIdx.x % 32 / 4;
  const float factors[2] = {factor_of(problem, tile, token), factor_of(problem, tile, token + 8)};
  UNROLL for (int first = 0; first < TILE_COLUMNS; first += 16) {
    if (HAS_HALF_TILES && first == TILE_COLUMNS / 2 && uniform(tile.is_half)) break;
    float values[2][4];
    UNROLL for (int e = 0; e < 8; e++) {
      const int i = first / 2 + e, row = e / 2 % 2, column = tile.column + first + e / 4 * 8 + threadIdx.x % 4 * 2 + e % 2;
      values[row][e / 4 * 2 + e % 2] = finish(problem, tile, factors[row], column, sums[i], sums[(i + SUMS / 2) % SUMS]);
    }
    put(first, values);
  }
}

template <class Problem>
DEVICE void store_rows(const Problem& problem, const Tile& tile, int wave, const float (&sums)[SUMS]) {
  const int token = first_p_row(wave) + threadIdx.x % 32 / 4;
  const Row rows[2] = {output_of(problem, tile, token), output_of(problem, tile, token + 8)};
  finish_rows(problem, tile, wave, sums, [&](int first, const float (&values)[2][4]) {
    UNROLL for (int row = 0; row < 2; row++) {
      const auto& own = values[row];
      if constexpr (WIDE_STORES) {
        store_sixteen(rows[row], tile.column + first, pack<OUTPUT>(own[0], own[1]), pack<OUTPUT>(own[2], own[3]));
      } else {
        UNROLL for (int e = 0; e < 4; e++)
          store_one(rows[row], tile.column + first + e / 2 * 8 + threadIdx.x % 4 * 2 + e % 2, own[e]);
      }
    }
  });
}

// Tokens along Q: the warp has 16 columns of every token. `put(j, values[4])` takes 8 tokens at a time, laid out as sums.
template <class Problem, class Put>
DEVICE void finish_columns(const Problem& problem, const Tile& tile, int wave, const float (&sums)[SUMS], const float (&up)[SUMS], Put put) {
  const int lane = threadIdx.x % 32, first = tile.column + first_p_row(wave), tokens = uniform(tile.tokens);
  UNROLL for (int j = 0; j < SUMS / 4; j++) {
    if (j % 4 == 0 && 8 * j >= tokens) break;  // Between branches, the loads of several steps overlap.
    float values[4];
    UNROLL for (int e = 0; e < 4; e++) {
      const float token = factor_of(problem, tile, 8 * j + lane % 4 * 2 + e % 2);
      values[e] = finish(problem, tile, token, first + lane / 4 + e / 2 * 8, sums[4 * j + e], up[4 * j + e]);
    }
    put(j, values);
  }
}

template <class Problem>
DEVICE void store_columns(const Problem& problem, const Tile& tile, int wave, const float (&sums)[SUMS], const float (&up)[SUMS]) {
  const int lane = threadIdx.x % 32, first = tile.column + first_p_row(wave);
  finish_columns(problem, tile, wave, sums, up, [&](int j, const float (&values)[4]) {
    if constexpr (WIDE_STORES) {
      const u32 low = transposed(pack<OUTPUT>(values[0], values[1])), high = transposed(pack<OUTPUT>(values[2], values[3]));
      store_sixteen(output_of(problem, tile, 8 * j + lane / 4), first, low, high);
    } else {
      UNROLL for (int e = 0; e < 4; e++) store_one(output_of(problem, tile, 8 * j + lane % 4 * 2 + e % 2), first + lane / 4 + e / 2 * 8, values[e]);
    }
  });
}

// Gathered rows that no box of the output's map covers are not staged.
DEVICE bool is_scattered(const Tile& tile) { return GATHERS_RUNS && uniform(tile.run) < 0; }

// As `finish_rows`, with the values as the four matrices of `stage_sixteen`.
template <class Problem, class Put>
DEVICE void finish_pairs(const Problem& problem, const Tile& tile, int wave, const float (&sums)[SUMS], Put put) {
  finish_rows(problem, tile, wave, sums, [&](int first, const float (&v)[2][4]) {
    u32 pairs[4];
    UNROLL for (int i = 0; i < 4; i++) pairs[i] = pack<OUTPUT>(v[i % 2][i / 2 * 2], v[i % 2][i / 2 * 2 + 1]);
    put(first, pairs);
  });
}

DEVICE void store_blocks(u32 to, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]));
}

DEVICE void stage_sixteen(int wave, int first, const u32 (&pairs)[4]) {
  store_blocks(staged_at(first_p_row(wave) + threadIdx.x % 16, first / 8 + threadIdx.x % 32 / 16), pairs);
}

#if STAGED_COLUMNS
static_assert(OUTPUT != F32 && SHAPE_N % 8 == 0 && SPLIT_K == 1, "rows leave in multiples of 16 bytes");
static_assert(!SWAP || STAGED_COLUMNS == TILE_COLUMNS, "a swapped tile is staged whole");

// Stores the first columns, and leaves the rest in shared memory for the storing warps.
template <class Problem>
DEVICE void stage_rows(const Problem& problem, const Tile& tile, int wave, const float (&sums)[SUMS]) {
  constexpr int DIRECT = TILE_COLUMNS - STAGED_COLUMNS;
  const int token = first_p_row(wave) + threadIdx.x % 32 / 4;
  Row rows[2];
  if constexpr (DIRECT > 0) rows[0] = output_of(problem, tile, token), rows[1] = output_of(problem, tile, token + 8);
  finish_pairs(problem, tile, wave, sums, [&](int first, const u32 (&pairs)[4]) {
    if (first >= DIRECT) return stage_sixteen(wave, first - DIRECT, pairs);
    UNROLL for (int i = 0; i < 2; i++) store_sixteen(rows[i], tile.column + first, pairs[i], pairs[2 + i]);
  });
}

template <class Problem>
DEVICE void stage_columns(const Problem& problem, const Tile& tile, int wave, const float (&sums)[SUMS], const float (&up)[SUMS]) {
  const int lane = threadIdx.x % 32;
  const u32 staged = staged_at(lane % 8, first_p_row(wave) / 8 + lane / 8 % 2);
  finish_columns(problem, tile, wave, sums, up, [&](int j, const float (&v)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(staged + 8 * j * (OUTPUT_MAP ? 128 : STAGING_PITCH)),
                 "r"(pack<OUTPUT>(v[0], v[1])), "r"(pack<OUTPUT>(v[2], v[3])));
  });
}
#endif

#if !QUANTISES
template <class Problem>
DEVICE void store_tile(const Problem& problem, const Tile& tile, const float (&sums)[WAVES][SUMS]) {
  UNROLL for (int wave = 0; wave < (SWAP && GATED ? 1 : WAVES); wave++) {
    if (!SWAP && !has_rows(tile, wave)) break;
#if SWAP && STAGED_COLUMNS
    if (is_scattered(tile)) store_columns(problem, tile, wave, sums[wave], sums[WAVES - 1]);
    else stage_columns(problem, tile, wave, sums[wave], sums[WAVES - 1]);
#elif SWAP
    store_columns(problem, tile, wave, sums[wave], sums[WAVES - 1]);
#elif STAGED_COLUMNS
    if (is_scattered(tile)) store_rows(problem, tile, wave, sums[wave]);
    else stage_rows(problem, tile, wave, sums[wave]);
#else
    store_rows(problem, tile, wave, sums[wave]);
#endif
  }
}
#endif
