// From SGLang's segments to row tiles.
//
// Segment s holds the grouped positions bounds[s] up to bounds[s + 1] and uses slot adapters[s]. Segments are short,
// often 16 tokens, and a tile for each would read the adapter's weights from L2 again for every 16 tokens. But the
// segments of one adapter are neighbours, so every block first joins them into one run for each slot, and then cuts the
// runs into tiles of whatever height suits it. Empty segments and runs of rank 0 get no tiles.
//
// The host defines SLOTS, the size of the adapter pool, and RANK, its largest rank.

struct Batch {
  const int *bounds, *adapters, *ranks, *permutation;
  int segments;
};

struct Runs {
  int begin[SLOTS], end[SLOTS];  // Grouped positions.
  int rank[SLOTS];
  int first_tile[SLOTS + 1];  // While segments are being joined, the tokens seen.

  // Touches no device memory, so it may precede the wait for earlier kernels.
  DEVICE void clear() {
    for (int slot = threadIdx.x; slot < SLOTS; slot += blockDim.x) begin[slot] = 0x7fffffff, end[slot] = first_tile[slot] = 0;
    __syncthreads();
  }

  // The whole block calls this. It traps on a slot outside the pool, or one whose segments are not neighbours.
  DEVICE void find(const Batch& batch, int tile_rows) {
    const int own_rank = threadIdx.x < SLOTS ? batch.ranks[threadIdx.x] : 0;
    join(batch);
    for (int slot = threadIdx.x; slot < SLOTS; slot += blockDim.x) rank[slot] = min(slot == threadIdx.x ? own_rank : batch.ranks[slot], RANK);
    __syncthreads();
    if (threadIdx.x < 32) number_tiles(tile_rows);
    __syncthreads();
  }

  DEVICE int tiles() const { return first_tile[SLOTS]; }

  DEVICE int slot_of(int tile) const {
    int slot = 0;
    UNROLL for (int step = 1024; step > 0; step /= 2)
      if (step < SLOTS && slot + step < SLOTS && first_tile[slot + step] <= tile) slot += step;
    return slot;
  }

 private:
  // A warp takes 32 segments at a time, and only the lanes at either end of a stretch of one slot report.
  DEVICE void join(const Batch& batch) {
    constexpr int IN_FLIGHT = 8;
    const int lane = threadIdx.x % 32;
    for (int first = threadIdx.x - lane; first < batch.segments; first += IN_FLIGHT * blockDim.x) {
      int slots[IN_FLIGHT], lows[IN_FLIGHT], highs[IN_FLIGHT];
      UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
        const int segment = first + i * blockDim.x + lane;
        slots[i] = lows[i] = highs[i] = 0;
        if (segment < batch.segments) slots[i] = batch.adapters[segment], lows[i] = batch.bounds[segment], highs[i] = batch.bounds[segment + 1];
      }
      UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
        if (first + i * blockDim.x >= batch.segments) break;
        const bool used = lows[i] < highs[i];
        const int slot = used ? slots[i] : -1, before = __shfl_up_sync(~0u, slot, 1), after = __shfl_down_sync(~0u, slot, 1);
        if (!used) continue;
        if ((u32)slot >= SLOTS) __trap();
        if (lane == 0 || before != slot) atomicMin(&begin[slot], lows[i]), atomicSub(&first_tile[slot], lows[i]);
        if (lane == 31 || after != slot) atomicMax(&end[slot], highs[i]), atomicAdd(&first_tile[slot], highs[i]);
      }
    }
  }

  // A running sum over the slots, by one warp.
  DEVICE void number_tiles(u32 tile_rows) {
    int earlier = 0;
    for (int slot = threadIdx.x; slot < cdiv(SLOTS, 32) * 32; slot += 32) {
      const int tokens = slot < SLOTS ? first_tile[slot] : 0;
      if (tokens > 0 && tokens != end[slot] - begin[slot]) __trap();
      const int own = tokens > 0 && rank[slot] > 0 ? (tokens + tile_rows - 1) / tile_rows : 0;
      int sum = own;
      UNROLL for (int step = 1; step < SLOTS && step < 32; step *= 2) {
        const int other = __shfl_up_sync(~0u, sum, step);
        if (threadIdx.x >= step) sum += other;
      }
      if (slot < SLOTS) first_tile[slot] = earlier + sum - own;
      if (slot == SLOTS - 1) first_tile[SLOTS] = earlier + sum;
      if constexpr (SLOTS > 32) earlier += __shfl_sync(~0u, sum, 31);
    }
  }
};

static_assert(SLOTS <= 2048, "`slot_of` searches no further");
__shared__ Runs runs;
