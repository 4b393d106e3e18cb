// What a family tells the core, and the order in which tiles are dealt out.
//
// Tokens come in segments, each with one weight matrix: one segment in a plain product, two in MoT, one for each expert
// in MoE. A segment is cut into row tiles of CLUSTER_M tokens, and the row tiles of all segments are numbered in a row.

struct Segment {
  int group;       // Which weights.
  int first_row;   // Where its tokens start: in the input, unless they are gathered.
  int rows;
  int first_tile;  // The number of its first row tile.
};

// One block's part of the work.
struct Tile {
  Segment segment;
  int token, tokens;  // Its first token in the segment, and how many it has; 0 or less for an idle half of a pair.
  int column;
  int k_begin, k_end;  // In stages.
  bool apart;          // Whether the blocks of a pair have different weights after all.
  bool is_half = false, is_backwards = false;
  int run = 0;  // Of gathered rows: the first if the others follow it, or -1.
  u32 skew = 0, skew_step = 0;

  // The stage of K that a step takes.
  DEVICE int k_at(int step) const { return is_backwards ? K_TILES - 1 - step : step; }

  // Where a stage has the first token's scale. A bulk copy starts at a multiple of 16 bytes.
  DEVICE u32 skew_at(int k_tile, int part) const { return (skew + k_block(k_tile, part) * skew_step) % 4; }
};

// value * sigmoid(gate). Special functions bound a gated epilogue, so FP8, which is far coarser than `tanh`, takes only one.
DEVICE float swish(float value, float gate) {
  float curve;
  if constexpr (INPUT == FP8) {
    asm("tanh.approx.f32 %0, %1;" : "=f"(curve) : "f"(0.5f * gate));
    return 0.5f * value * curve + 0.5f * value;
  }
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(curve) : "f"(-1.44269504f * gate));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(curve) : "f"(1.f + curve));
  return value * curve;
}

// See handover.cuh.
struct Handover {
  u32* counter;  // It starts and ends at 0.
  int groups;    // 0 for no handover.
  u32 blocks;    // Of the first product.
};

// A plain product. A family derives from this and hides whatever differs.
struct Product {
  const TensorMap *input_map, *weight_map;
  const u8 *input, *weights;
  const float *input_scales, *weight_scales;  // The block scales.
  int scale_row_stride, scale_k_stride;       // Of `input_scales`.
  void* output;
  int rows;
  int group_m;  // Row tiles that run side by side, so that they share weights in L2.
  // With QUANTISES: the output's scales, column-major with so many rows.
  float* output_scales = nullptr;
  int output_rows = 0;
  const TensorMap* output_map = nullptr;

  // The whole block calls this once, after earlier kernels have ended and before it asks for a tile.
  DEVICE void survey() const {}

  // The weights of a segment of up to so many rows leave L2 first, to keep the input or the output there.
  static constexpr int STREAMED_ROWS = 0;
  DEVICE bool streams() const { return true; }

  // Whether the tiles follow from the launch's arguments alone, and so are known before earlier kernels end.
  static constexpr bool FORESEEN = true;

  // If they do not: whether memory is idle meanwhile, so that a guess at the first tile's weights costs nothing.
  DEVICE bool guesses() const { return false; }

  // Whether no running kernel writes the weights, or what the tiles follow from. The weights then load without waiting.
  DEVICE bool is_settled() const { return false; }
  // Whether the next kernel may start before those ahead of this one have ended.
  DEVICE bool admits_early() const { return false; }

  // Whether this may be the first or the second product of handover.cuh. It then has a `handover`.
  static constexpr bool HANDS_OVER = false, TAKES_OVER = false;

  // A counter from which clusters claim tiles as they become free, for tiles of unequal cost. It starts and ends at 0.
  static constexpr bool CLAIMS = false;
  DEVICE u32* claim_counter() const { return nullptr; }

  DEVICE int row_tiles() const { return cdiv(rows, CLUSTER_M); }
  DEVICE Segment segment(int row_tile) const { return {0, 0, rows, 0}; }
  // The tokens of the last row tile, if it is a segment of its own with at most BLOCK_M of them: a thin tail. A pair that
  // shares weights would have an idle block there, so each of the two takes a column tile instead.
  DEVICE int thin_rows() const { return 0; }
  DEVICE int input_row(const Segment& segment, int token) const { return segment.first_row + token; }
  DEVICE int output_row(const Segment& segment, int token) const { return segment.first_row + token; }
  // With GATHERS_RUNS: the rows that `input_map` covers.
  DEVICE int mapped_rows() const { return 0; }

  // A segment's weights, as a matrix in a stack of them.
  DEVICE const TensorMap* map_of(const Segment&) const { return weight_map; }
  DEVICE const u8* stack_of(const Segment&) const { return weights; }
  DEVICE int matrix_of(const Segment& segment) const { return segment.group; }

  // output = activate(sum * token_factor * weight_factor + bias). `up` is used only with GATED.
  DEVICE float token_factor(const Segment&, int token) const { return 1.f; }
  DEVICE float weight_factor(const Segment&, int weight_row) const { return 1.f; }
  DEVICE float bias(const Segment&, int weight_row) const { return -0.f; }
  static DEVICE float activate(float value, float up) { return GATED ? swish(value, value) * up : value; }

  // Each math thread calls this as a tile starts, to prefetch what the epilogue reads.
  DEVICE void expect(const Tile&) const {}
};

constexpr int COLUMN_TILES = cdiv(SHAPE_N, CLUSTER_COLUMNS);

DEVICE int cluster_rank() { return blockIdx.x % CLUSTER; }

// Where a block's part of K starts, or with `ahead` of 1 where it ends.
DEVICE int k_bound(int ahead) { return ((SPLIT_K > 1 ? cluster_rank() : 0) + ahead) * K_TILES / SPLIT_K; }

DEVICE int clusters() { return gridDim.x / CLUSTER; }

// The tiles of a last wave that would leave half the clusters idle, and so are cut in two.
template <class Problem>
DEVICE int halved_tiles(const Problem& problem) {
  if constexpr (!HAS_HALF_TILES || !Problem::FORESEEN) return 0;
  const int rest = problem.row_tiles() * COLUMN_TILES % clusters();
  return 2 * rest <= clusters() ? rest : 0;
}

// A band of row tiles takes the columns the other way from the band before it, and so starts on weights that L2 has.
template <class Problem>
DEVICE Tile tile_at(const Problem& problem, int index) {
  Tile tile;
  const int half = HAS_HALF_TILES && Problem::FORESEEN ? index - problem.row_tiles() * COLUMN_TILES + halved_tiles(problem) : -1;
  tile.is_half = half >= 0;
  if (tile.is_half) index -= (half + 1) / 2;
  tile.segment = problem.segment(index / COLUMN_TILES);
  const u32 own = index - tile.segment.first_tile * COLUMN_TILES, band_tiles = problem.group_m * COLUMN_TILES;
  const u32 band_start = own / band_tiles * problem.group_m, within = own % band_tiles;
  const u32 height = min((u32)problem.group_m, cdiv(tile.segment.rows, CLUSTER_M) - band_start);
  const int rank = cluster_rank();
  const u32 row_tile = band_start + within % height;
  tile.token = row_tile * CLUSTER_M;
  tile.tokens = min(tile.segment.rows - tile.token, CLUSTER_M);
  if constexpr (NARROWS) {
    // A thin tile would stream its weights for little, so all of a segment's blocks share its tokens evenly.
    constexpr int SHARERS = CLUSTER_M / BLOCK_M;
    const u32 steps = cdiv(tile.segment.rows, WIDTH_STEP), blocks = SHARERS * cdiv(tile.segment.rows, CLUSTER_M);
    const u32 block = SHARERS * row_tile + rank % SHARERS, fewest = steps / blocks, fuller = steps % blocks;
    tile.token = (block * fewest + min(block, fuller)) * WIDTH_STEP;
    tile.tokens = min(tile.segment.rows - tile.token, (int)(fewest + (block < fuller)) * WIDTH_STEP);
  } else if constexpr (PAIR == SHARE_WEIGHTS) {
    // A pair is as slow as its fuller half, so the two share the tokens evenly.
    constexpr int STEP = SWAP ? 8 : 64;
    const int half = cdiv(tile.tokens, 2 * STEP) * STEP;
    tile.token += rank * half;
    tile.tokens = min(tile.tokens - rank * half, half);
  }
  const int column_tile = Problem::FORESEEN && own / band_tiles % 2 ? COLUMN_TILES - 1 - within / height : within / height;
  tile.column = column_tile * CLUSTER_COLUMNS + (PAIR == SHARE_INPUT ? rank * TILE_COLUMNS : 0);
  if (tile.is_half) tile.column += half % 2 * TILE_COLUMNS / 2;
  tile.apart = PAIR == SHARE_WEIGHTS && problem.thin_rows() > 0 && index / COLUMN_TILES == problem.row_tiles() - 1;
  if (tile.apart) {
    tile.column = (2 * own + rank) * TILE_COLUMNS;
    tile.token = 0;
    tile.tokens = tile.column < SHAPE_N ? tile.segment.rows : 0;
  }
  tile.k_begin = k_bound(0), tile.k_end = k_bound(1);
  return tile;
}

// A thin tile does little but wait for its weights. So many of them take less time than a full tile and one more.
constexpr int THIN_TURNS = cdiv(BLOCK_M * BLOCK_N, 20480), THIN_COLUMNS = CLUSTER * TILE_COLUMNS;

// The groups of 4 weight rows in a block's share of a remnant. Each count is a loop in the binary, so a shape has two.
constexpr __device__ int share_groups(int tokens) { return SHAPE_N > 4096 ? (tokens <= 2 ? 8 : 5) : tokens <= 2 ? 6 : 4; }

// Blocks stay and take tile after tile, in turn. With a split along K, the grid has a cluster for every tile. The thin
// tiles all go to the clusters that the last wave of full ones leaves idle, if those can manage in THIN_TURNS. For a
// tail of very few tokens they take one each, if what that leaves is little enough for a remnant.
struct Deal {
  int index = blockIdx.x / CLUSTER, count, full, idle;

  template <class Problem>
  DEVICE Deal(const Problem& problem)
      : full((problem.row_tiles() - (problem.thin_rows() > 0)) * COLUMN_TILES + halved_tiles(problem)) {
    const int rows = problem.thin_rows();
    count = full + (rows > 0) * cdiv(COLUMN_TILES, CLUSTER_M / BLOCK_M);
    idle = clusters() - full % clusters();
    const int spare = idle < clusters() ? idle : 0, most_share = 4 * share_groups(rows);
    if (HAS_REMNANT && rows <= 4 && SHAPE_N - spare * THIN_COLUMNS <= most_share * (int)gridDim.x) count = min(count, full + spare);
  }

  DEVICE bool goes_on() const { return index < count; }

  DEVICE bool is_last() const {
    Deal next = *this;
    next.advance();
    return !next.goes_on();
  }

  DEVICE void advance() {
    if (count == full || count > full + THIN_TURNS * idle || index + clusters() < full + idle) index += clusters();
    else index = index < full ? count : index + idle;
  }
};
