// From a router's logits, or a caller's choices, to the lists that products.cu reads.
//
//   choose:  ids[t, j] = the expert with the j-th largest logit of token t (the lowest, among equals), or -1 if another
//            rank has it; weights[t, j] = its softmax, over all experts or, with RENORMALISE, over the chosen
//   group:   slots = the slots t * TOP_K + j by expert, ascending within each; and for each product the table of its
//            row tiles
//
// It is a counting sort. A block takes a chunk of tokens, and `counts[block, expert]` goes from the first step to the
// second, so they are two launches unless one block has all the tokens. The host defines EXPERTS (those of this rank),
// ALL_EXPERTS, TOP_K, RENORMALISE and INPUT, the type of 16-bit logits.

constexpr int THREADS = 1024, WARPS = THREADS / 32;
enum Step : u32 { CHOOSE = 1, GROUP = 2 };
enum Given : u32 { CHOICES, WIDE_LOGITS, NARROW_LOGITS };

static_assert(EXPERTS <= THREADS && TOP_K <= 32, "a thread for each expert, and a lane for each choice");

struct Choice {
  int expert;
  float weight;
};

// Floats as integers of the same order, above 0, which is left to mean "taken".
DEVICE u32 to_key(float value) {
  const u32 bits = __float_as_uint(value + 0.f);
  return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}
DEVICE float from_key(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

// A warp takes one token, and lane j gets its choice j.
DEVICE Choice top_choice(const void* logits, bool wide, u64 token) {
  constexpr int OWN = cdiv(ALL_EXPERTS, 32);
  const int lane = threadIdx.x % 32;
  u32 keys[OWN];
  UNROLL for (int i = 0; i < OWN; i++) {
    const u64 at = token * ALL_EXPERTS + min(32 * i + lane, ALL_EXPERTS - 1);
    const float logit = wide ? ((const float*)logits)[at] : widen<INPUT>(((const u16*)logits)[at]);
    keys[i] = 32 * i + lane < ALL_EXPERTS ? to_key(logit) : 0;
  }
  Choice own = {-1, 0.f};
  float largest = 0.f;
  UNROLL for (int choice = 0; choice < TOP_K; choice++) {
    u32 key = 0, expert = 0;
    UNROLL for (int i = 0; i < OWN; i++)
      if (keys[i] > key) key = keys[i], expert = 32 * i + lane;
    const u32 best = __reduce_max_sync(~0u, key);
    expert = __reduce_min_sync(~0u, key == best ? expert : ~0u);
    UNROLL for (int i = 0; i < OWN; i++) keys[i] = 32 * i + lane == expert ? 0 : keys[i];
    if (choice == 0) largest = from_key(best);
    if (lane == choice) own = {(int)expert, __expf(from_key(best) - largest)};
  }
  float total = own.weight;
  if constexpr (!RENORMALISE) {
    UNROLL for (u32 key : keys) total += key ? __expf(from_key(key) - largest) : 0.f;
  }
  return {own.expert, own.weight / warp_sum(total)};
}

// Replaces each thread's values with the sums of those of the threads before it.
DEVICE void scan(int (&values)[3]) {
  __shared__ int totals[3][WARPS];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  UNROLL for (int i = 0; i < 3; i++) {
    int sum = values[i];
    UNROLL for (int step = 1; step < 32; step *= 2) {
      const int earlier = __shfl_up_sync(~0u, sum, step);
      sum += lane >= step ? earlier : 0;
    }
    if (lane == 31) totals[i][warp] = sum;
    values[i] = sum - values[i];
  }
  __syncthreads();
  UNROLL for (int i = 0; i < 3; i++) values[i] += __reduce_add_sync(~0u, lane < warp ? totals[i][lane] : 0);
}

// One expert's part of a table. The blocks share its entries among them.
DEVICE void list_tiles(int4* tiles, int first_row, int rows, int first_tile, int count) {
  for (int tile = blockIdx.x; tile < count; tile += gridDim.x) tiles[1 + first_tile + tile] = {(int)threadIdx.x, first_row, rows, first_tile};
  if (blockIdx.x == 0 && threadIdx.x == EXPERTS - 1) *tiles = {first_tile + count, 0, 0, 0};
}

// `source` holds the logits or, with `given_weights`, the caller's ids. A token that `padding` marks takes no expert.
extern "C" __global__ void __launch_bounds__(THREADS)
    route(u32 steps, Given given, const void* source, const float* given_weights, u32 first_expert, int tokens, int chunk, int* ids,
          float* weights, int* counts, int* slots, int4* up_tiles, int up_rows, int4* down_tiles, int down_rows,
          const u8* padding) {
  // For each expert: its slots in all, and where this block's next one goes.
  __shared__ int total[EXPERTS], next[EXPERTS];
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
  const int first = blockIdx.x * chunk, end = min(first + chunk, tokens);
  if (thread < EXPERTS) total[thread] = next[thread] = 0;
  __syncthreads();
  await_earlier_kernels();

  if (steps & CHOOSE) {
    for (int token = first + warp; token < end; token += WARPS) {
      const int slot = token * TOP_K + min(lane, TOP_K - 1);
      const bool is_padding = padding && padding[token];
      const Choice choice = given == CHOICES ? Choice{((const int*)source)[slot], given_weights[slot]} : top_choice(source, given == WIDE_LOGITS, token);
      const u32 own = is_padding ? EXPERTS : choice.expert - first_expert;
      if (lane >= TOP_K) continue;
      ids[slot] = own < EXPERTS ? own : -1;
      weights[slot] = choice.weight;
      if (own < EXPERTS) atomicAdd(&total[own], 1);
    }
  } else {
    _Pragma("unroll 4") for (int i = thread; i < gridDim.x * EXPERTS; i += THREADS) {
      const int count = counts[i];
      if (count) atomicAdd(&total[i % EXPERTS], count);
      if (count && i / EXPERTS < blockIdx.x) atomicAdd(&next[i % EXPERTS], count);
    }
  }
  __syncthreads();
  const int rows = thread < EXPERTS ? total[thread] : 0;
  if (!(steps & GROUP)) {
    if (thread < EXPERTS) counts[blockIdx.x * EXPERTS + thread] = rows;
    return;
  }

  const int up_count = cdiv(rows, up_rows), down_count = cdiv(rows, down_rows);
  int before[3] = {rows, up_count, down_count};
  scan(before);
  if (thread < EXPERTS) next[thread] += before[0];
  list_tiles(up_tiles, before[0], rows, before[1], up_count);
  list_tiles(down_tiles, before[0], rows, before[2], down_count);

  // The warps take their places in turn, so that the order never depends on timing.
  for (int start = first * TOP_K; start < end * TOP_K; start += THREADS) {
    const int slot = start + thread, count = min(end * TOP_K - start, THREADS);
    const int expert = thread < count ? ids[slot] : -1;
    const u32 alike = __match_any_sync(~0u, expert);
    int place = __popc(alike & ((1u << lane) - 1));
    for (int turn = 0; 32 * turn < count; turn++) {
      __syncthreads();
      if (turn != warp) continue;
      if (expert >= 0) place += next[expert];
      __syncwarp();
      if (expert >= 0 && alike >> lane == 1) next[expert] = place + 1;
    }
    if (expert >= 0) slots[place] = slot;
  }
}
