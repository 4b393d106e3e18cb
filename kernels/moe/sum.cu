// The end of an expert layer: each token's weighted results, added in fp32 in the order of its choices.
//
//   output[t, n] = factor * sum over j with ids[t, j] >= 0 of weights[t, j] * partial[t * TOP_K + j, n]
//
// Both are row-major with HIDDEN columns, and a thread takes 8. The host defines HIDDEN, TOP_K and INPUT. With
// `discards`, rows are whole lines of L2, which is told that it need not write them to memory once they are read.

static_assert(HIDDEN % 8 == 0, "a thread loads 8 columns");

// Unless it is told that 16 blocks will do, ptxas saves registers by waiting for each load before it starts the next.
extern "C" __global__ void __launch_bounds__(64, 16)
    sum(const uint4* partial, const int* ids, const float* weights, uint4* output, int tokens, float factor, u32 discards) {
  constexpr int CHUNKS = HIDDEN / 8;
  const u64 index = (u64)blockIdx.x * blockDim.x + threadIdx.x, token = index / CHUNKS, first = min(token, (u64)tokens - 1) * TOP_K;
  // The routing ended before the products did.
  bool is_here[TOP_K];
  float own[TOP_K];
  UNROLL for (int j = 0; j < TOP_K; j++) {
    is_here[j] = (int)load_fresh(ids + first + j) >= 0;
    own[j] = __uint_as_float(load_fresh(weights + first + j));
  }
  await_earlier_kernels();
  if (token >= tokens) return;

  uint4 parts[TOP_K];
  UNROLL for (int j = 0; j < TOP_K; j++) parts[j] = is_here[j] ? __ldlu(partial + (first + j) * CHUNKS + index % CHUNKS) : uint4{};
  float sums[8] = {};
  UNROLL for (int j = 0; j < TOP_K; j++) {
    const u32 pairs[4] = {parts[j].x, parts[j].y, parts[j].z, parts[j].w};
    UNROLL for (int i = 0; i < 8; i++) sums[i] += (is_here[j] ? own[j] : 0.f) * widen<INPUT>(pairs[i / 2] >> i % 2 * 16);
  }
  UNROLL for (float& each : sums) each *= factor;
  output[index] = {pack<INPUT>(sums[0], sums[1]), pack<INPUT>(sums[2], sums[3]), pack<INPUT>(sums[4], sums[5]), pack<INPUT>(sums[6], sums[7])};
  if (!discards) return;
  __syncwarp();
  UNROLL for (int j = threadIdx.x % 8; j < TOP_K; j += 8)
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(partial + (first + j) * CHUNKS + index % CHUNKS / 8 * 8) : "memory");
}
