// LoRA's shrink: each token times its adapter's A matrix.
//
//   output[m, n] = sum over k of input[m, k] * weights[slot of m, n, k]
//
// input is [M, K], weights is [SLOTS, N, K] and output is [M, N], all row-major, where N is the slices times RANK. An
// adapter of rank r has meaning only in its first slices * r rows, and so in as many output columns. Rows of rank 0 are
// not written. It is the GEMM core on gathered rows, with a run for a segment.

struct Shrink : Product {
  Batch batch;

  static constexpr bool FORESEEN = false;
  DEVICE void survey() const { runs.find(batch, CLUSTER_M); }
  DEVICE int row_tiles() const { return runs.tiles(); }
  DEVICE Segment segment(int tile) const {
    const int slot = runs.slot_of(tile);
    return {slot, runs.begin[slot], runs.end[slot] - runs.begin[slot], runs.first_tile[slot]};
  }
  DEVICE int input_row(const Segment& run, int token) const { return __ldg(batch.permutation + run.first_row + token); }
  DEVICE int output_row(const Segment& run, int token) const { return input_row(run, token); }
};

GEMM_KERNEL lora_shrink(const __grid_constant__ TensorMap weight_map, const u8* input, const u8* weights, void* output, int group_m,
                        const int* bounds, const int* adapters, const int* ranks, const int* permutation, int segments) {
  runs.clear();
  gemm(Shrink{{nullptr, &weight_map, input, weights, nullptr, nullptr, 0, 0, output, 0, group_m}, {bounds, adapters, ranks, permutation, segments}});
}
