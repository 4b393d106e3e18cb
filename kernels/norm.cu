// A residual sum, an RMS norm and the quantiser in one pass. A block takes a row.
//
//   sum = x + residual        normed = weight * sum / sqrt(mean(sum^2) + epsilon)        q, scales = quantise(normed)
//
// Everything is row-major with COLUMNS columns, but the scales, one for each 128 columns, are column-major. `residual`
// and `sum` may both be null, and an output may be an input. The host defines COLUMNS, THREADS and INPUT.

constexpr int CHUNKS = COLUMNS / 8, OWN = cdiv(CHUNKS, THREADS);

static_assert(COLUMNS % 8 == 0 && THREADS % 32 == 0, "a thread loads 8 columns, and half a warp a group");

DEVICE void add_eight(uint4 words, float (&values)[8]) {
  const u32 pairs[4] = {words.x, words.y, words.z, words.w};
  UNROLL for (int i = 0; i < 8; i++) values[i] += widen<INPUT>(pairs[i / 2] >> i % 2 * 16);
}

DEVICE uint4 pack_eight(const float (&v)[8]) {
  return {pack<INPUT>(v[0], v[1]), pack<INPUT>(v[2], v[3]), pack<INPUT>(v[4], v[5]), pack<INPUT>(v[6], v[7])};
}

DEVICE float block_sum(float value) {
  __shared__ float totals[THREADS / 32];
  value = warp_sum(value);
  if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(threadIdx.x % 32 < THREADS / 32 ? totals[threadIdx.x % 32] : 0.f);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    rms_norm(const uint4* x, const uint4* residual, const uint4* weight, float epsilon, uint4* sum, uint4* normed, uint2* q, float* scales) {
  const u64 start = (u64)blockIdx.x * CHUNKS;
  const auto chunk = [](int i) { return i * THREADS + (int)threadIdx.x; };
  const auto inside = [&](int i) { return CHUNKS % THREADS == 0 || chunk(i) < CHUNKS; };
  if (blockIdx.x == 0 && threadIdx.x * 8 < CHUNKS) asm volatile("prefetch.global.L2 [%0];" ::"l"(weight + threadIdx.x * 8));
  admit_next_kernel();  // The product that follows can then load its weights meanwhile.
  await_earlier_kernels();

  uint4 given[OWN][3];
  UNROLL for (int i = 0; i < OWN; i++) {
    given[i][0] = inside(i) ? x[start + chunk(i)] : uint4{};
    given[i][1] = inside(i) && residual ? residual[start + chunk(i)] : uint4{};
    given[i][2] = inside(i) ? weight[chunk(i)] : uint4{};
  }
  float values[OWN][8] = {}, squares = 0.f;
  UNROLL for (int i = 0; i < OWN; i++) {
    add_eight(given[i][0], values[i]), add_eight(given[i][1], values[i]);
    UNROLL for (float value : values[i]) squares += value * value;
    if (inside(i) && sum) sum[start + chunk(i)] = pack_eight(values[i]);
  }

  const float factor = rsqrtf(block_sum(squares) * (1.f / COLUMNS) + epsilon);
  UNROLL for (int i = 0; i < OWN; i++) {
    float weights[8] = {};
    add_eight(given[i][2], weights);
    UNROLL for (int e = 0; e < 8; e++) values[i][e] *= factor * weights[e];
    const uint4 pairs = pack_eight(values[i]);
    const Fp8Scale group(shared_peak<16>(raised<INPUT>(0.f, pairs)));
    if (!inside(i)) continue;
    normed[start + chunk(i)] = pairs;
    q[start + chunk(i)] = group.bytes<INPUT>(pairs);
    if (threadIdx.x % 16 == 0) scales[(u64)(chunk(i) / 16) * gridDim.x + blockIdx.x] = group.scale;
  }
}
