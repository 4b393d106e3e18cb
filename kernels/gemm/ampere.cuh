// The pipeline for SM 8.0 and later: every thread copies with `cp.async` and multiplies with `mma.sync`, on the same
// tiles and with the same layout of sums as Hopper's.
//
// Operands that the tensor cores lack are widened in registers: int8 and 4-bit weights to the input's type, and, without
// FP8_MMA, e4m3 to half precision.

constexpr int THREADS = 32 * MATH_WARPS;
constexpr bool WIDENS_FP8 = INPUT == FP8 && !FP8_MMA;

static_assert(CLUSTER == 1 && !STAGED_COLUMNS && !QUANTISES, "not on this path");

#define GEMM_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)

// Four blocks of 8 rows by 16 input bytes: rows +0 and +8 of chunk 2 * step, then of the chunk after it. A tile of only
// 8 rows gives its rows twice.
template <Dtype T, int ROWS>
DEVICE void load_fragment(const u8* tile, int first_row, int step, u32 (&blocks)[4]) {
  const int lane = threadIdx.x % 32;
  if constexpr (T == I8) {
    UNROLL for (int i = 0; i < 4; i++) {
      const char2 pair = *(const char2*)(tile + swizzled<64>(first_row + i % 2 * 8 + lane / 4, step) + i / 2 * 8 + lane % 4 * 2);
      blocks[i] = pack<INPUT>(pair.x, pair.y);
    }
  } else {
    const int row = first_row + lane % (first_row + 16 <= ROWS ? 16 : 8);
    load_blocks(blocks, tile + swizzled<128>(row, 2 * step + lane / 16));
  }
}

// Bytes 1 and 3, or with `even` 0 and 2, as two halves. Both operands take their bytes in the same order, so the sum is
// the same. Moving the fields leaves each value 256 times too small.
DEVICE u32 fp8_as_halves(u32 bytes, bool even) {
  const u32 high = even ? bytes << 8 : bytes, small = (high & 0x80008000) | (high & 0x7f007f00) >> 1;
  u32 halves;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(small), "r"(0x5c005c00));
  return halves;
}

DEVICE void multiply_blocks(float* sums, const u32 (&p)[4], u32 q0, u32 q1) {
  if constexpr (WIDENS_FP8) {
    UNROLL for (int even = 0; even < 2; even++) {
      const auto wide = [&](u32 bytes) { return fp8_as_halves(bytes, even); };
      mma_sync<F16>(sums, wide(p[0]), wide(p[1]), wide(p[2]), wide(p[3]), wide(q0), wide(q1));
    }
  } else {
    mma_sync<INPUT>(sums, p[0], p[1], p[2], p[3], q0, q1);
  }
}

// Adds COUNT waves from `first_wave` over one step of 32 input bytes along K.
template <int COUNT>
DEVICE void multiply_step(const Shared& memory, int stage, int first_wave, int step, float (&sums)[COUNT][SUMS], const Slab* slabs = nullptr) {
  const u8 *p_tile = SWAP ? memory.weights[stage] : memory.input[stage], *q_tile = SWAP ? memory.input[stage] : memory.weights[stage];
  u32 p[COUNT][4], q[4];
  UNROLL for (int wave = 0; wave < COUNT; wave++) {
    if constexpr (PACKED) slabs[wave].unpack(step, p[wave]);
    else load_fragment<SWAP ? WEIGHTS : INPUT, 1 << 30>(p_tile, first_p_row(first_wave + wave), step, p[wave]);
  }
  UNROLL for (int row = 0; row < Q_ROWS; row += 16) {
    load_fragment<SWAP ? INPUT : WEIGHTS, Q_ROWS>(q_tile, row, step, q);
    UNROLL for (int wave = 0; wave < COUNT; wave++) {
      multiply_blocks(&sums[wave][row / 2], p[wave], q[0], q[2]);
      if (row + 8 < Q_ROWS) multiply_blocks(&sums[wave][row / 2 + 4], p[wave], q[1], q[3]);
    }
  }
}

DEVICE void multiply_stage(const Shared& memory, const Tile& tile, int k_tile, float (&sums)[WAVES][SUMS]) {
  constexpr int STEPS = 4 / SCALES_PER_STAGE;
  const int stage = k_tile % STAGES;
  if constexpr (BLOCK_SCALED) {
    UNROLL for (int wave = 0; wave < WAVES; wave++)
      UNROLL for (int part = 0; part < SCALES_PER_STAGE; part++) {
        float partial[1][SUMS] = {};
        UNROLL for (int i = 0; i < STEPS; i++) multiply_step(memory, stage, wave, part * STEPS + i, partial);
        Scaling(memory.scales[stage][part], tile, wave, 0).add<SUMS>(sums[wave], partial[0]);
      }
  } else {
    Slab slabs[WAVES];
    UNROLL for (int wave = 0; PACKED && wave < WAVES; wave++) slabs[wave] = slab_in(memory, stage, wave, k_tile);
    UNROLL for (int step = 0; step < 4; step++) multiply_step(memory, stage, 0, step, sums, slabs);
  }
}

template <class Problem>
DEVICE void gemm(const Problem& problem) {
  Shared& memory = block_memory();
  await_earlier_kernels();
  problem.survey();
  for (Deal deal(problem); deal.goes_on(); deal.advance()) {
    const Tile tile = tile_at(problem, deal.index);
    const auto input = input_copier<THREADS>(problem, tile, threadIdx.x);
    const auto weights = weight_copier<THREADS>(problem, tile, threadIdx.x);
    const ScaleCopier<THREADS> scales(problem, tile, threadIdx.x);
    float sums[WAVES][SUMS] = {};
    // Each pass starts the copies of a later stage, into the buffer that the pass before it has just read.
    _Pragma("unroll 1") for (int k_tile = 1 - STAGES; k_tile < K_TILES; k_tile++) {
      asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
      __syncthreads();
      if (const int ahead = k_tile + STAGES - 1; ahead < K_TILES) {
        input.copy(memory.input[ahead % STAGES], ahead);
        weights.copy(memory.weights[ahead % STAGES], ahead);
        scales.copy_tokens(memory, ahead % STAGES, ahead), scales.copy_weights(memory, ahead % STAGES, ahead);
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
      if (k_tile >= 0 && (SWAP || first_p_row(0) < tile.tokens)) multiply_stage(memory, tile, k_tile, sums);
    }
    store_tile(problem, tile, sums);
  }
}
