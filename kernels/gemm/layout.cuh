// The GEMM core: out[token, column] = sum over k of input[token, k] * weights[column, k]. Both are K-major.
//
// A block computes BLOCK_M tokens by BLOCK_N weight rows, in stages of 128 bytes of input along K. Tensor cores see the
// tile as P x Q, where P comes in slabs of 64 rows and Q in steps of 8. P is the tokens or, with SWAP, the weights, which
// lets a small batch use a tile of only 8 tokens. Warpgroup g computes slabs g and g + WARPGROUPS: its "waves".
//
// Within a slab, warp w has rows 16 w to 16 w + 15, and a lane's sums are
//
//   sums[4 j + e] = (P row lane / 4 + 8 (e / 2), Q row 8 j + 2 (lane % 4) + e % 2)
//
// With GATED, the weights are N gate rows and then N up rows, a tile takes half its rows from each, and the output is
// silu(gate) * up. With SCALE_K, the sums of each SCALE_K columns are multiplied by one scale for the token and one for
// each SCALE_N weight rows before they are added. PACKED weights have 4 bits, and are always P.
//
// The host defines the shape (SHAPE_N, SHAPE_K, INPUT, WEIGHTS, OUTPUT, GATED, GATHER, SCALE_N, SCALE_K, QUANTISES,
// OUTPUT_MAP) and the tile; see `NativeGemm` in the space crate, which also adds up the shared memory below.

constexpr __device__ int least(int a, int b) { return a < b ? a : b; }
constexpr __device__ int common_factor(int a, int b) { return b ? common_factor(b, a % b) : a; }

enum Pair { ALONE, SHARE_WEIGHTS, SHARE_INPUT };

constexpr int P_ROWS = SWAP ? BLOCK_N : BLOCK_M, Q_ROWS = SWAP ? BLOCK_M : BLOCK_N;
constexpr int WAVES = P_ROWS / 64 / WARPGROUPS, SUMS = Q_ROWS / 2;
// A wide swapped tile multiplies only as many steps of WIDTH_STEP of its Q rows as it has tokens for.
constexpr bool NARROWS = SWAP && WIDTH_STEP < Q_ROWS;
constexpr int MATH_WARPS = 4 * WARPGROUPS;
constexpr int HALVES = GATED ? 2 : 1, TILE_COLUMNS = BLOCK_N / HALVES;
constexpr int BLOCK_K = 128 / bytes_of(INPUT), K_TILES = cdiv(SHAPE_K, BLOCK_K);
constexpr int WEIGHT_PITCH = BLOCK_K * bytes_of(WEIGHTS);
constexpr int STAGE_WEIGHT_BYTES = PACKED ? BLOCK_N / 64 * SLAB_BYTES : BLOCK_N * WEIGHT_PITCH;

// The blocks of a cluster either split K, or are a pair of neighbours that load one operand together.
constexpr int CLUSTER = PAIR == ALONE ? SPLIT_K : 2;
constexpr int CLUSTER_M = PAIR == SHARE_WEIGHTS ? 2 * BLOCK_M : BLOCK_M;
constexpr int CLUSTER_COLUMNS = PAIR == SHARE_INPUT ? 2 * TILE_COLUMNS : TILE_COLUMNS;

// Gathered rows that often follow one another, and then pass through tensor maps, in and out.
constexpr bool GATHERS_RUNS = GATHER && OUTPUT_MAP;

constexpr bool BLOCK_SCALED = SCALE_K > 0;
constexpr int SCALE_DEPTH = BLOCK_SCALED ? SCALE_K : BLOCK_K, SCALE_WIDTH = BLOCK_SCALED ? SCALE_N : TILE_COLUMNS;
constexpr int SCALES_PER_STAGE = cdiv(BLOCK_K, SCALE_DEPTH), K_BLOCKS = cdiv(SHAPE_K, SCALE_DEPTH);
// No scale block ends within ALIKE columns. A stage has a weight scale for each SCALE_SPAN columns: for each such run if
// they are few, and otherwise for each block that the tile may touch.
constexpr int ALIKE = common_factor(TILE_COLUMNS, SCALE_WIDTH), SCALE_SPAN = TILE_COLUMNS / ALIKE <= 4 ? ALIKE : SCALE_WIDTH;
constexpr bool TILES_STRADDLE = TILE_COLUMNS % SCALE_SPAN && SCALE_SPAN % TILE_COLUMNS;
constexpr int TILE_SCALES = cdiv(TILE_COLUMNS, SCALE_SPAN) + TILES_STRADDLE;

// The last wave may be cut into tiles of half the columns, where a half is one box of weights and one product.
constexpr bool HAS_HALF_TILES = HOPPER && !SWAP && !GATED && !GATHER && PAIR == SHARE_WEIGHTS && BLOCK_N == 256 && SCALE_N == 128;

static_assert(WAVES * WARPGROUPS * 64 == P_ROWS && Q_ROWS % 8 == 0 && TILE_COLUMNS % 16 == 0, "no such tile");
static_assert(!(GATED && SWAP) || WAVES == 2, "a lane must hold gate and up of the same column");
static_assert(!PACKED || SWAP && PAIR != SHARE_WEIGHTS && !BLOCK_SCALED && BLOCK_K == 64, "a slab is unpacked by one warpgroup");
static_assert(SHAPE_K * bytes_of(WEIGHTS) % 16 == 0, "rows are copied 16 bytes at a time");

struct alignas(16) Scales {
  float token[BLOCK_M + 4];  // From `Tile::skew_at` on.
  float weight[HALVES][TILE_SCALES];
};

// A tile's last STAGED_COLUMNS columns leave through shared memory. With OUTPUT_MAP they lie as boxes of 64 swizzled
// columns, and otherwise in rows of an odd number of 16 bytes, so that either way they fall in different banks.
constexpr int STAGING_PITCH = 2 * STAGED_COLUMNS + (OUTPUT_MAP ? 0 : 16);
constexpr int OWNED_WARPS = cdiv(MATH_WARPS, SPLIT_K);

// The loading warps run at most STAGES stages ahead of the math warps, and those a tile ahead of the storing ones.
constexpr int TURN_SLOTS = cdiv(STAGES, K_TILES) + 4;

// In both operands, the 16-byte chunks of a row are permuted as `swizzled` says, as TMA's 128-byte swizzle does.
struct Shared {
  u8 input[STAGES][BLOCK_M * 128];
  u8 weights[STAGES][STAGE_WEIGHT_BYTES];
  // Finished rows on their way out, each warp's peak for each token, or the partial sums that the cluster's other blocks send.
  float4 outbox[STAGED_COLUMNS ? BLOCK_M * STAGING_PITCH / 16 : QUANTISES && SWAP ? 2 * BLOCK_M : 1 + (SPLIT_K - 1) * OWNED_WARPS * WAVES * SUMS * 8];
  Scales scales[BLOCK_SCALED ? STAGES : 1][SCALES_PER_STAGE];
  int4 tiles[TURN_SLOTS];  // What `post_tile` tells the math warps.
  union {
    u64 claims[TURN_SLOTS];  // A turn in the high half, and its tile in the low.
    int runs[TURN_SLOTS];    // `Tile::run`, with GATHERS_RUNS.
  };
  u64 full[STAGES], empty[STAGES], staged[2], drained;
  union {
    u64 summed;  // With a split along K.
    u64 led;     // With a LAG.
  };
};
static_assert(!OUTPUT_MAP || STAGED_COLUMNS % 64 == 0 && STAGE_WEIGHT_BYTES % 1024 == 0, "boxes start where the swizzle does");
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's count of shared memory is too low");

// The host gives a large tile of gathered runs all the shared memory that a block can have, for remnant.cuh.
constexpr int SPARE_BYTES = SHARED_BYTES - sizeof(Shared);
constexpr bool HAS_SPARE_RING = SPARE_BYTES >= 14 << 10;
constexpr bool HAS_REMNANT = IS_LARGE_RUN && INPUT != FP8 && SHAPE_K % BLOCK_K == 0 && SHAPE_N >= 32 && (HAS_SPARE_RING || STAGED_COLUMNS);

DEVICE Shared& block_memory() {
  extern __shared__ __align__(1024) u8 memory[];
  return *(Shared*)memory;
}

template <int PITCH>
DEVICE int swizzled(int row, int chunk) {
  return row * PITCH + 16 * (chunk ^ (PITCH == 128 ? row % 8 : row / 2 % 4));
}

// Four blocks of 8 rows by 16 bytes, as a fragment has them. Each lane names one row.
DEVICE void load_blocks(u32 (&blocks)[4], const u8* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3]) : "r"(shared_address(row)) : "memory");
}

// Where 8 staged columns of a token lie.
DEVICE u32 staged_at(u32 token, u32 chunk) {
  const int offset = OUTPUT_MAP ? chunk / 8 * BLOCK_M * 128 + swizzled<128>(token, chunk % 8) : token * STAGING_PITCH + 16 * chunk;
  return shared_address(block_memory().outbox) + offset;
}

// The block along K of one of a stage's scales.
DEVICE int k_block(int k_tile, int part) {
  return SCALE_DEPTH == BLOCK_K ? k_tile : min(k_tile * BLOCK_K / SCALE_DEPTH + part, K_BLOCKS - 1);
}

// The first P row of this warp in a wave. The math warps come first in a block.
DEVICE int first_p_row(int wave) { return 64 * WARPGROUPS * wave + threadIdx.x / 32 * 16; }

// The shuffle tells ptxas that a warp branches as one on this. A branch that it thinks may diverge takes the whole main
// loop off the uniform registers, or serialises its products.
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// This one keeps it from working a value out again in every step of a loop.
DEVICE u32 kept(u32 value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

struct alignas(64) TensorMap {
  u64 opaque[16];
};
