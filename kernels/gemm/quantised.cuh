// The epilogue of a tile of 128 columns whose output is the next product's input: e4m3, with a scale for each token.
// Values are rounded to OUTPUT first, so the bits are those of the plain epilogue and then the quantiser.

static_assert(TILE_COLUMNS == 128 && SHAPE_N % 128 == 0 && SPLIT_K == 1 && !STAGED_COLUMNS && OUTPUT != F32, "a block has a whole group");

// Where a token's part of this tile goes. Of the threads that have the token, number 0 stores its scale.
template <class Problem>
DEVICE Row quantised_row(const Problem& problem, const Tile& tile, int token, const Fp8Scale& group, int number) {
  const bool is_there = token < tile.tokens && tile.column < SHAPE_N;
  const u64 row = problem.output_row(tile.segment, tile.token + min(token, tile.tokens - 1));
  if (is_there && number == 0) problem.output_scales[(u64)(tile.column / 128) * problem.output_rows + row] = group.scale;
  return {(u8*)problem.output + row * SHAPE_N + tile.column, is_there};
}

// Four lanes have two bytes each of four runs of 8 columns. Each gets one whole run.
DEVICE uint2 whole_run(u32 first_two, u32 last_two) {
  const bool later = threadIdx.x & 2, odd = threadIdx.x & 1;
  const u32 got = __shfl_xor_sync(~0u, later ? first_two : last_two, 2), low = later ? got : first_two, high = later ? last_two : got;
  const u32 kept = __byte_perm(low, high, odd ? 0x7632 : 0x5410), traded = __shfl_xor_sync(~0u, __byte_perm(low, high, odd ? 0x5410 : 0x7632), 1);
  return {__byte_perm(kept, traded, odd ? 0x1054 : 0x5410), __byte_perm(kept, traded, odd ? 0x3276 : 0x7632)};
}

// Tokens along P: four lanes have all of a token's columns.
template <class Problem>
DEVICE void quantise_rows(const Problem& problem, const Tile& tile, int wave, const float (&sums)[SUMS]) {
  u32 pairs[2][16];
  finish_rows(problem, tile, wave, sums, [&](int first, const float (&values)[2][4]) {
    UNROLL for (int e = 0; e < 4; e++) pairs[e / 2][first / 8 + e % 2] = pack<OUTPUT>(values[e / 2][e % 2 * 2], values[e / 2][e % 2 * 2 + 1]);
  });
  UNROLL for (int i = 0; i < 2; i++) {
    float peak = 0.f;
    UNROLL for (u32 pair : pairs[i]) peak = raised<OUTPUT>(peak, pair);
    const Fp8Scale group(shared_peak<4>(peak));
    const Row row = quantised_row(problem, tile, first_p_row(wave) + threadIdx.x % 32 / 4 + 8 * i, group, threadIdx.x % 4);
    UNROLL for (int run = 0; run < 16; run += 4) {
      const uint2 own = group.bytes<OUTPUT>(uint4{pairs[i][run], pairs[i][run + 1], pairs[i][run + 2], pairs[i][run + 3]});
      const uint2 whole = whole_run(own.x, own.y);
      if (row.is_there) __stwb((uint2*)row.start + run + threadIdx.x % 4, whole);
    }
  }
}

// The other warps come too, as their own waits are bounded.
DEVICE void meet_math_warps() { asm volatile("bar.sync 3, %0;" ::"n"(32 * MATH_WARPS) : "memory"); }

// Tokens along Q: each of 8 warps has 16 of a token's columns, and they tell each other their peaks.
template <class Problem>
DEVICE void quantise_columns(const Problem& problem, const Tile& tile, const float (&sums)[SUMS], const float (&up)[SUMS]) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  float* const peaks = (float*)block_memory().outbox + lane / 4 * 8;
  u32 pairs[SUMS / 4][2];
  finish_columns(problem, tile, 0, sums, up, [&](int j, const float (&values)[4]) {
    UNROLL for (int i = 0; i < 2; i++) pairs[j][i] = transposed(pack<OUTPUT>(values[2 * i], values[2 * i + 1]));
    const float peak = shared_peak<4>(raised<OUTPUT>(raised<OUTPUT>(0.f, pairs[j][0]), pairs[j][1]));
    if (lane % 4 == 0) peaks[64 * j + warp] = peak;
  });
  meet_math_warps();
  UNROLL for (int j = 0; j < SUMS / 4; j++) {
    if (j % 4 == 0 && 8 * j >= uniform(tile.tokens)) break;
    const float2 two = ((const float2*)(peaks + 64 * j))[lane % 4];
    const Fp8Scale group(shared_peak<4>(fmaxf(two.x, two.y)));
    const Row row = quantised_row(problem, tile, 8 * j + lane / 4, group, warp + lane % 4);
    const u32 own = group.bytes<OUTPUT>(pairs[j][0]) | group.bytes<OUTPUT>(pairs[j][1]) << 16, traded = __shfl_xor_sync(~0u, own, 1);
    if (row.is_there) __stwb((u32*)row.start + 4 * warp + lane % 2 * 2 + lane % 4 / 2, __byte_perm(own, traded, lane % 2 ? 0x3276 : 0x5410));
  }
  meet_math_warps();
}

template <class Problem>
DEVICE void store_tile(const Problem& problem, const Tile& tile, const float (&sums)[WAVES][SUMS]) {
#if SWAP
  quantise_columns(problem, tile, sums[0], sums[WAVES - 1]);
#else
  UNROLL for (int wave = 0; wave < WAVES && has_rows(tile, wave); wave++) quantise_rows(problem, tile, wave, sums[wave]);
#endif
}
