// From a warp's sums to the output, which is row-major with SHAPE_N columns.

// A token's factors for its sums and for the bias.
struct Factors {
  float sum, bias;
};

// One output from its sums; `up` is used only with GATED.
template <class Problem>
DEVICE float finish(const Problem& problem, const Tile& tile, Factors token, int column, float sum, float up) {
  const auto scaled = [&](float value, int half) {
    const int row = half * SHAPE_N + (SHAPE_N % CLUSTER_COLUMNS ? min(column, SHAPE_N - 1) : column);
    return value * (token.sum * problem.weight_factor(tile.segment, row)) + problem.bias(tile.segment, row) * token.bias;
  };
  return problem.activate(scaled(sum, 0), GATED ? scaled(up, 1) : 0.f);
}

template <class Problem>
DEVICE u8* output_of(const Problem& problem, const Tile& tile, int token) {
  if (token >= tile.tokens) return nullptr;
  return (u8*)problem.output + (u64)problem.output_row(tile.segment, tile.token + token) * SHAPE_N * bytes_of(OUTPUT);
}

template <class Problem>
DEVICE Factors factors_of(const Problem& problem, const Tile& tile, int token) {
  const int own = tile.token + min(token, tile.tokens - 1);
  return {problem.token_factor(tile.segment, own), problem.bias_factor(tile.segment, own)};
}

// Whether this warp has any token in a wave of an unswapped tile.
DEVICE bool has_rows(const Tile& tile, int wave) { return uniform(tile.tokens - first_p_row(wave)) > 0; }

constexpr bool WIDE_STORES = OUTPUT != F32 && SHAPE_N % 4 == 0;

DEVICE void store_one(u8* row, int column, float value) {
  if (!row || column >= SHAPE_N) return;
  if constexpr (OUTPUT == F32) ((float*)row)[column] = value;
  else ((u16*)row)[column] = pack<OUTPUT>(value, 0.f);
}

// Four lanes hold 16 columns of a row, two in `low` and two in `high` each. They trade halves, so that each stores 8
// bytes and together they fill a sector.
DEVICE void store_sixteen(u8* row, int first_column, u32 low, u32 high) {
  const int lane = threadIdx.x % 4, odd = lane % 2, column = first_column + 8 * odd + 4 * (lane / 2);
  const u32 traded = __shfl_xor_sync(~0u, odd ? low : high, 1);
  if (row && column < SHAPE_N) __stwb((uint2*)(row + 2 * column), odd ? uint2{traded, high} : uint2{low, traded});
}

DEVICE u32 transposed(u32 pairs) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pairs));
  return pairs;
}

// Tokens along P. `put(first column in the tile, values[2 rows][4])` takes 16 columns at a time.
template <class Problem, class Put>
DEVICE void finish_rows(const Problem& problem, const Tile& tile, int wave, const float (&sums)[SUMS], Put put) {
  const int token = first_p_row(wave) + threadIdx.x % 32 / 4;
  const Factors factors[2] = {factors_of(problem, tile, token), factors_of(problem, tile, token + 8)};
  UNROLL for (int first = 0; first < TILE_COLUMNS; first += 16) {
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
  u8* const rows[2] = {output_of(problem, tile, token), output_of(problem, tile, token + 8)};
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
  const int lane = threadIdx.x % 32, first = tile.column + first_p_row(wave);
  UNROLL for (int j = 0; j < SUMS / 4; j++) {
    if (j % 4 == 0 && 8 * j >= tile.tokens) break;  // Between branches, the loads of several steps overlap.
    float values[4];
    UNROLL for (int e = 0; e < 4; e++) {
      const Factors token = factors_of(problem, tile, 8 * j + lane % 4 * 2 + e % 2);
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

#if STAGED_COLUMNS
static_assert(!SWAP && OUTPUT != F32 && SHAPE_N % 8 == 0 && SPLIT_K == 1, "rows leave in multiples of 16 bytes");

DEVICE void await_staged_rows() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Stores the first columns, and leaves the rest in shared memory for the copy engine, so that the next tile starts while
// they go out.
template <class Problem>
DEVICE void stage_rows(const Problem& problem, const Tile& tile, int wave, const float (&sums)[SUMS]) {
  constexpr int DIRECT = TILE_COLUMNS - STAGED_COLUMNS;
  const int lane = threadIdx.x % 32, token = first_p_row(wave) + lane % 16, column = tile.column + DIRECT;
  const u32 staged = shared_address(block_memory().outbox) + token * STAGING_PITCH;
  u8* const row = output_of(problem, tile, token);
  u8* rows[2];
  UNROLL for (int i = 0; i < 2; i++) rows[i] = (u8*)__shfl_sync(~0u, (u64)row, lane / 4 + 8 * i);
  if (wave == 0) await_staged_rows();
  __syncwarp();
  finish_rows(problem, tile, wave, sums, [&](int first, const float (&v)[2][4]) {
    const u32 low[2] = {pack<OUTPUT>(v[0][0], v[0][1]), pack<OUTPUT>(v[1][0], v[1][1])};
    const u32 high[2] = {pack<OUTPUT>(v[0][2], v[0][3]), pack<OUTPUT>(v[1][2], v[1][3])};
    if (first < DIRECT) {
      UNROLL for (int i = 0; i < 2; i++) store_sixteen(rows[i], tile.column + first, low[i], high[i]);
    } else {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(staged + 2 * (first - DIRECT) + lane / 16 * 16),
                   "r"(low[0]), "r"(low[1]), "r"(high[0]), "r"(high[1]));
    }
  });
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
  if (row && lane < 16 && column < SHAPE_N) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n cp.async.bulk.commit_group;" ::"l"(row + 2 * column),
                 "r"(staged), "r"(2 * min(STAGED_COLUMNS, SHAPE_N - column)) : "memory");
  }
}
#endif

#if !QUANTISES
template <class Problem>
DEVICE void store_tile(const Problem& problem, const Tile& tile, const float (&sums)[WAVES][SUMS]) {
  UNROLL for (int wave = 0; wave < (SWAP && GATED ? 1 : WAVES); wave++) {
    if (!SWAP && !has_rows(tile, wave)) break;
#if SWAP
    store_columns(problem, tile, wave, sums[wave], sums[WAVES - 1]);
#elif STAGED_COLUMNS
    stage_rows(problem, tile, wave, sums[wave]);
#else
    store_rows(problem, tile, wave, sums[wave]);
#endif
  }
}
#endif
