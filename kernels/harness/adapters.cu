// What the experts' adapters must leave in an output: both of a LoRA's products, for a kernel that fuses them.
//
//   expected[pair, slice * N + n] = before + factor[pair] * sum over r of B[n, r] * (A[r, :] . x[pair / FAN])
//
// A pair is a token and one of its experts, and takes a block. `matrices[pair]` counts its A and B among the MATRICES
// of each slice, or is negative. The slices of A lie one after another, and those of B side by side. The host defines
// INPUT, K, N, RANK, SLICES, MATRICES and FAN.

extern "C" __global__ void adapted(const u16* x, const u16* a, const u16* b, const u16* before, const int* matrices,
                                   const float* factors, float* expected) {
  __shared__ float narrow[SLICES * RANK];
  const u64 pair = blockIdx.x;
  const int matrix = matrices[pair], lane = threadIdx.x % 32;
  for (int at = threadIdx.x / 32; matrix >= 0 && at < SLICES * RANK; at += blockDim.x / 32) {
    const u16* row = a + (((u64)(at / RANK) * MATRICES + matrix) * RANK + at % RANK) * K;
    float sum = 0.f;
    for (int k = lane; k < K; k += 32) sum += widen<INPUT>(row[k]) * widen<INPUT>(x[pair / FAN * K + k]);
    for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (lane == 0) narrow[at] = sum;
  }
  __syncthreads();
  for (int column = threadIdx.x; column < SLICES * N; column += blockDim.x) {
    float sum = 0.f;
    for (int r = 0; matrix >= 0 && r < RANK; r++)
      sum += widen<INPUT>(b[((u64)matrix * SLICES * N + column) * RANK + r]) * narrow[column / N * RANK + r];
    const u64 at = pair * SLICES * N + column;
    expected[at] = widen<INPUT>(before[at]) + (factors ? factors[pair] : 1.f) * sum;
  }
}
