// LoRA's expand. For a token m whose adapter has rank r, and a column n of slice i,
//
//   output[m, n] += scalings[slot] * sum over k < r of input[m, i * r + k] * weights[slot, n, k]
//
// input is [M, SLICES * RANK], weights is [SLOTS, WIDTH, RANK] and output is [M, WIDTH] with a stride, all row-major.
//
// Nearly all the traffic is the output's, so the kernel is a stream over it with no shared memory and no barriers. A
// warp takes a strip of 64 columns of one slice for a tile of tokens, keeps the strip's weights in registers, and moves
// 8 * GROUPS tokens at a time. Neighbouring warps take neighbouring strips, so whole rows are in flight together.
//
// A product is the same under any numbering of its columns and of k, and the numbering is chosen so that fragments are
// contiguous in memory. With g = lane / 4 and t = lane % 4,
//
//   rows g and g + 8 of product j     are columns 8 g + 2 j and 8 g + 2 j + 1 of the strip,
//   a lane's share of 4 * VECTOR ks   is the VECTOR from VECTOR * t, in both operands.
//
// Four products then leave a lane with 16 contiguous bytes of tokens 2 t and 2 t + 1, and eight lanes fill a cache line.
//
// The host defines TYPE, SLICES, SLICE_OFFSETS (SLICES + 1 multiples of 8), WIDTH, STRIPS, GROUPS, WARPS and BLOCKS_PER_SM.

constexpr int STRIP = 64, STEP = 8 * GROUPS;
constexpr int VECTOR = RANK > 16 ? 8 : 4, SPAN = 4 * VECTOR;
// Registers hold this much of k. For a larger pool the weights are read again at every step.
constexpr int SPANS = RANK > 128 ? 2 : cdiv(RANK, SPAN), DEPTH = SPANS * SPAN;
constexpr bool RESIDENT = RANK <= DEPTH;

static_assert(STEP <= 32, "a lane holds the row of one token of a step");

struct alignas(2 * VECTOR) Fragment {
  u32 pairs[VECTOR / 2];
};

// Elements `first` onwards of a row, with zeros from `rank` on. ALIGNED says that rows and ranks come in whole vectors.
template <bool ALIGNED>
DEVICE Fragment load_fragment(const u16* row, int first, int rank) {
  Fragment fragment = {};
  if constexpr (ALIGNED) {
    if (first < rank) fragment = *(const Fragment*)(row + first);
  } else {
    UNROLL for (int i = 0; i < VECTOR; i++)
      if (first + i < rank) fragment.pairs[i / 2] |= (u32)row[first + i] << i % 2 * 16;
  }
  return fragment;
}

// One warp's work, as one lane sees it. Past the last token or column a lane multiplies the last again, and stores nothing.
struct Strip {
  const u16* __restrict__ input;    // At the slice's first column.
  const u16* __restrict__ weights;  // At the first of the lane's 8 columns.
  u16* output;                      // Likewise.
  const int* __restrict__ rows;
  int tokens, rank;
  u32 stride;
  float scaling;
  bool inside;  // Whether the slice has the lane's columns.

  DEVICE int row_at(int token) const { return rows[min(token, tokens - 1)]; }
};

// Spelt out, so that the compiler neither branches around a store nor sinks a load into that branch.
DEVICE void load_if(bool wanted, const uint4* place, uint4& v) {
  asm volatile("{\n .reg .pred p;\n setp.ne.u32 p, %5, 0;\n @p ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];\n}"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "l"(place), "r"((u32)wanted));
}

DEVICE void store_if(bool wanted, uint4* place, uint4 v) {
  asm volatile("{\n .reg .pred p;\n setp.ne.u32 p, %5, 0;\n @p st.global.v4.u32 [%4], {%0, %1, %2, %3};\n}" ::"r"(v.x), "r"(v.y), "r"(v.z),
               "r"(v.w), "l"(place), "r"((u32)wanted));
}

DEVICE u32 add_pair(u32 old, float scaling, float low, float high) {
  return pack<TYPE>(fmaf(scaling, low, widen<TYPE>(old)), fmaf(scaling, high, widen<TYPE>(old >> 16)));
}

template <bool ALIGNED>
DEVICE void expand_strip(const Strip& strip) {
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  Fragment weights[8][SPANS];
  const auto load_weights = [&](int k) {
    UNROLL for (int i = 0; i < 8; i++)
      UNROLL for (int span = 0; span < SPANS; span++)
        weights[i][span] = load_fragment<ALIGNED>(strip.weights + i * RANK, k + span * SPAN + VECTOR * t, strip.rank);
  };
  int next_row = strip.row_at(lane % STEP);
  if constexpr (RESIDENT) load_weights(0);

  // A step's loads of the output start at the end of the pass before it. Within one pass, the compiler would put some
  // of them after the products, and so after a wait.
  int input_rows[GROUPS];
  uint4 *places[GROUPS][2], old[GROUPS][2] = {};
  const auto holds = [&](int token, int group, int e) { return strip.inside && token + 8 * group + 2 * t + e < strip.tokens; };
  const auto start_step = [&](int token) {
    const int own_row = next_row;
    next_row = strip.row_at(token + STEP + lane % STEP);
    UNROLL for (int group = 0; group < GROUPS; group++) {
      input_rows[group] = __shfl_sync(~0u, own_row, 8 * group + g);
      UNROLL for (int e = 0; e < 2; e++) {
        places[group][e] = (uint4*)(strip.output + (u64)(u32)__shfl_sync(~0u, own_row, 8 * group + 2 * t + e) * strip.stride);
        load_if(holds(token, group, e), places[group][e], old[group][e]);
      }
    }
  };
  start_step(0);

  _Pragma("unroll 1") for (int token = 0; token < strip.tokens; token += STEP) {
    float sums[GROUPS][4][4] = {};
    const auto multiply = [&](int k) {
      Fragment inputs[GROUPS][SPANS];
      UNROLL for (int group = 0; group < GROUPS; group++)
        UNROLL for (int span = 0; span < SPANS; span++) {
          const u16* row = strip.input + (u64)(u32)input_rows[group] * (SLICES * RANK);
          inputs[group][span] = load_fragment<ALIGNED>(row, k + span * SPAN + VECTOR * t, strip.rank);
        }
      UNROLL for (int group = 0; group < GROUPS; group++)
        UNROLL for (int span = 0; span < SPANS; span++)
          UNROLL for (int i = 0; i < VECTOR / 2; i += 2)
            UNROLL for (int j = 0; j < 4; j++) {
              const auto &even = weights[2 * j][span].pairs, &odd = weights[2 * j + 1][span].pairs, &x = inputs[group][span].pairs;
              mma_sync<TYPE>(sums[group][j], even[i], odd[i], even[i + 1], odd[i + 1], x[i], x[i + 1]);
            }
    };
    if constexpr (RESIDENT) multiply(0);
    else for (int k = 0; k < strip.rank; k += DEPTH) load_weights(k), multiply(k);

    UNROLL for (int group = 0; group < GROUPS; group++)
      UNROLL for (int e = 0; e < 2; e++) {
        const auto added = [&](u32 pair, int j) { return add_pair(pair, strip.scaling, sums[group][j][e], sums[group][j][2 + e]); };
        const uint4 was = old[group][e], now = {added(was.x, 0), added(was.y, 1), added(was.z, 2), added(was.w, 3)};
        store_if(holds(token, group, e), places[group][e], now);
      }
    start_step(token + STEP);
  }
}

struct Columns {
  int slice, first, end;
};

// Each slice starts a strip of its own.
DEVICE Columns columns_of(int strip) {
  constexpr int offsets[] = {SLICE_OFFSETS};
  Columns columns;
  UNROLL for (int slice = 0; slice < SLICES; slice++) {
    if (slice == 0 || strip >= 0) columns = {slice, offsets[slice] + STRIP * strip, offsets[slice + 1]};
    strip -= cdiv(offsets[slice + 1] - offsets[slice], STRIP);
  }
  return columns;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS_PER_SM)
    lora_expand(const u16* input, const u16* weights, u16* output, u32 stride, const float* scalings, int block_m,
                const int* bounds, const int* adapters, const int* ranks, const int* permutation, int segments) {
  runs.clear();
  await_earlier_kernels();
  runs.find({bounds, adapters, ranks, permutation, segments}, block_m);

  const u32 count = (u32)runs.tiles() * STRIPS;
  for (u32 index = blockIdx.x * WARPS + __shfl_sync(~0u, threadIdx.x / 32, 0); index < count; index += gridDim.x * WARPS) {
    const int tile = index / STRIPS, slot = runs.slot_of(tile), rank = runs.rank[slot];
    const int position = runs.begin[slot] + (tile - runs.first_tile[slot]) * block_m;
    const Columns columns = columns_of(index % STRIPS);
    const int wanted = columns.first + threadIdx.x % 32 / 4 * 8, column = min(wanted, columns.end - 8);
    const Strip strip = {input + columns.slice * rank, weights + ((u64)slot * WIDTH + column) * RANK, output + column, permutation + position,
                         min(runs.end[slot] - position, block_m), rank, stride, scalings[slot], column == wanted};
    if (RANK % VECTOR == 0 && rank % VECTOR == 0) expand_strip<true>(strip);
    else expand_strip<false>(strip);
  }
}
