// From a router's logits, or a caller's choices, to the lists that products.cu reads.
//
//   choose:  ids[t, j] = choice j of token t, or -1 if another rank has that expert; weights[t, j] = its weight
//   sort:    slots = the slots t * TOP_K + j by expert, ascending within each; and for each product the table of its
//            row tiles
//
// It is a counting sort. A block takes a chunk of tokens, and `counts[block, expert]` goes from the first step to the
// second, so they are two launches unless one block has all the tokens. Blocks after the last chunk's are spare: see spare.cuh.
// The host defines EXPERTS (those of this rank), ALL_EXPERTS, TOP_K, RENORMALISE, MOST_CHUNKS, INPUT, which is the type
// of 16-bit logits, and for FP8 what quantise.cu needs.
//
// The whole GPU waits for these few SMs, whose time goes into issuing instructions. So no warp runs any for nothing.

constexpr int THREADS = 1024, WARPS = THREADS / 32, EXPERT_WARPS = cdiv(EXPERTS, 32);
enum Step : u32 { CHOOSE = 1, SORT = 2 };
enum Given : u32 { CHOICES, WIDE_LOGITS, NARROW_LOGITS };

static_assert(ALL_EXPERTS <= THREADS && TOP_K <= 32, "a thread for each expert, and a lane for each choice");

// For each expert: its slots in all, where this block's next one goes, and in a byte each how many the warps have in hand.
__shared__ int total[EXPERTS], next[EXPERTS];
__shared__ uint4 in_hand[EXPERTS][2];

DEVICE void empty_hands(int expert) { in_hand[expert][0] = in_hand[expert][1] = {}; }

// An expert's slots in the hands of the first so many warps.
DEVICE int in_first_hands(int expert, int warps) {
  const uint4 low = in_hand[expert][0], high = in_hand[expert][1];
  const u32 words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  u32 sum = 0;
  UNROLL for (int i = 0; i < 8; i++) sum = __dp4a(words[i], __funnelshift_lc(0x01010101, 0, 8 * max(warps - 4 * i, 0)), sum);
  return sum;
}

// Teams of one thread for each expert take the chunks in turn.
DEVICE void add_up_chunks(const int* counts, int chunks) {
  constexpr int TEAMS = THREADS / EXPERTS;
  const int team = threadIdx.x / EXPERTS, expert = threadIdx.x % EXPERTS;
  if (team >= min(TEAMS, chunks)) return;
  int all = 0, earlier = 0;
  _Pragma("unroll 16") for (int turn = 0; turn < cdiv(MOST_CHUNKS, TEAMS); turn++) {
    const int chunk = turn * TEAMS + team, count = chunk < chunks ? counts[chunk * EXPERTS + expert] : 0;
    all += count, earlier += chunk < blockIdx.x ? count : 0;
  }
  atomicAdd(&total[expert], all), atomicAdd(&next[expert], earlier);
}

// Replaces each expert's values with the sums of those of the experts before it.
DEVICE void scan(int (&values)[3]) {
  __shared__ int totals[3][EXPERT_WARPS];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  if (warp < EXPERT_WARPS) UNROLL for (int i = 0; i < 3; i++) {
    int sum = values[i];
    UNROLL for (int step = 1; step < 32; step *= 2) {
      const int earlier = __shfl_up_sync(~0u, sum, step);
      sum += lane >= step ? earlier : 0;
    }
    if (lane == 31) totals[i][warp] = sum;
    values[i] = sum - values[i];
  }
  __syncthreads();
  if (warp < EXPERT_WARPS) UNROLL for (int i = 0; i < 3; i++) values[i] += __reduce_add_sync(~0u, lane < warp ? totals[i][lane] : 0);
}

// One expert's part of a table. The blocks share its entries among them.
DEVICE void list_tiles(int4* tiles, int first_row, int rows, int first_tile, int count, int chunks) {
  _Pragma("unroll 1") for (int tile = blockIdx.x; tile < count; tile += chunks)
    tiles[1 + first_tile + tile] = {(int)threadIdx.x, first_row, rows, first_tile};
  if (blockIdx.x == 0 && threadIdx.x == EXPERTS - 1) *tiles = {first_tile + count, 0, 0, 0};
}

// `source` holds the logits or, with `given_weights`, the caller's ids.
DEVICE Choice choice_of(Given given, const void* source, const float* given_weights, int token) {
  if (given != CHOICES) return given == NARROW_LOGITS ? top_choice<false>(source, token) : top_choice<true>(source, token);
  const int slot = token * TOP_K + min((int)threadIdx.x % 32, TOP_K - 1);
  return {((const u32*)source)[slot], given_weights[slot]};
}

// A token that `padding` marks takes no expert. An expert has `expert_units` times 16 bytes of `gate_up`.
extern "C" __global__ void __launch_bounds__(THREADS)
    route(u32 steps, Given given, const void* source, const float* given_weights, u32 first_expert, int tokens, int chunk, int* ids,
          float* weights, int* counts, int* slots, int4* up_tiles, u32 up_rows, int4* down_tiles, u32 down_rows,
          const u8* padding, int chunks, const u16* input, u8* quantised, float* input_scales, int quantising_turns,
          int fetching_blocks, const u8* gate_up, u32 expert_units, u32 piece) {
  const int spare = blockIdx.x - chunks;
#ifdef LANES
  if (spare >= fetching_blocks) {
    // A second launch starts only once the first has waited for the input.
    if (steps & CHOOSE) await_earlier_kernels();
    else admit_next_kernel();
    return quantise_blocks(spare - fetching_blocks, quantising_turns, input, quantised, input_scales, tokens);
  }
#endif
  if (spare >= 0) {
    if (threadIdx.x >= 32) return;
    await_earlier_kernels();
    const u32 expert = __shfl_sync(~0u, choice_of(given, source, given_weights, 0).expert, spare % TOP_K);
    return Fetch{gate_up, 16ull * expert_units, piece}.start(spare, expert - first_expert);
  }
  __shared__ int first_ids[THREADS];
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
  const int first = blockIdx.x * chunk, end = min(first + chunk, tokens), first_slot = first * TOP_K, end_slot = end * TOP_K;
  if (thread < EXPERTS) total[thread] = next[thread] = 0, empty_hands(thread);
  __syncthreads();
  await_earlier_kernels();

  if (steps & CHOOSE) {
    _Pragma("unroll 1") for (int token = first + warp; token < end; token += WARPS) {
      const int slot = token * TOP_K + min(lane, TOP_K - 1);
      const bool is_padding = padding && padding[token];
      const Choice choice = choice_of(given, source, given_weights, token);
      const int id = !is_padding && choice.expert - first_expert < EXPERTS ? choice.expert - first_expert : -1;
      if (lane >= TOP_K) continue;
      ids[slot] = id, weights[slot] = choice.weight;
      if (slot - first_slot < THREADS) first_ids[slot - first_slot] = id;
      if (id >= 0) atomicAdd(&total[id], 1);
    }
  } else {
    const int id = ids[min(first_slot + thread, end_slot - 1)];
    add_up_chunks(counts, chunks);
    first_ids[thread] = id;
  }
  __syncthreads();
  if (warp >= EXPERT_WARPS && first_slot + 32 * warp >= end_slot) return;
  const u32 rows = thread < EXPERTS ? total[thread] : 0;
  if (!(steps & SORT)) {
    if (thread < EXPERTS) counts[blockIdx.x * EXPERTS + thread] = rows;
    return;
  }

  const int up_count = rows ? (rows - 1) / up_rows + 1 : 0, down_count = rows ? (rows - 1) / down_rows + 1 : 0;
  int before[3] = {(int)rows, up_count, down_count};
  scan(before);
  if (thread < EXPERTS) {
    next[thread] += before[0];
    list_tiles(up_tiles, before[0], rows, before[1], up_count, chunks);
    list_tiles(down_tiles, before[0], rows, before[2], down_count, chunks);
  }

  // A slot's place follows from the slots before it, and never from timing.
  _Pragma("unroll 1") for (int start = first_slot;; start += THREADS) {
    const int slot = start + thread, expert = slot >= end_slot ? -1 : start == first_slot ? first_ids[thread] : ids[slot];
    const u32 alike = __match_any_sync(~0u, expert);
    const int in_warp = __popc(alike & ((1u << lane) - 1));
    if (expert >= 0 && in_warp == 0) ((u8*)in_hand[expert])[warp] = __popc(alike);
    __syncthreads();
    if (expert >= 0) slots[next[expert] + in_first_hands(expert, warp) + in_warp] = slot;
    if (start + THREADS >= end_slot) return;
    __syncthreads();
    if (thread < EXPERTS) next[thread] += in_first_hands(thread, WARPS), empty_hands(thread);
    __syncthreads();
  }
}
