// Activations to e4m3, with one fp32 scale for each row and GROUP columns.
//
//   scale[row, g] = max |x[row, g * GROUP ...]| / 448        q[row, k] = round(x[row, k] / scale[row, k / GROUP])
//
// x and q are row-major with COLUMNS columns; scale[row, g] is at row * row_stride + g * group_stride. LANES threads
// share a group, and each takes 8 columns at a time. The host defines COLUMNS, GROUP, LANES, INPUT and ADMITS_EARLY,
// with which the next kernel may start before the one ahead has ended.

static_assert(COLUMNS % 8 == 0 && GROUP % 8 == 0, "a thread loads 8 columns");

constexpr int GROUPS = cdiv(COLUMNS, GROUP);

DEVICE void quantise_block(u32 block, const u16* x, u8* q, float* scales, int rows, int row_stride, int group_stride) {
  const u64 team = ((u64)block * blockDim.x + threadIdx.x) / LANES, row = team / GROUPS;
  const int group = team % GROUPS, first = group * GROUP + threadIdx.x % LANES * 8;
  const int end = row < rows ? min(COLUMNS, (group + 1) * GROUP) : 0;

  uint4 pairs;
  float peak = 0.f;
  for (int column = first; column < end; column += 8 * LANES) peak = raised<INPUT>(peak, pairs = *(const uint4*)(x + row * COLUMNS + column));
  const Fp8Scale own(shared_peak<LANES>(peak));
  for (int column = first; column < end; column += 8 * LANES) {
    if (GROUP > 8 * LANES) pairs = *(const uint4*)(x + row * COLUMNS + column);
    *(uint2*)(q + row * COLUMNS + column) = own.bytes<INPUT>(pairs);
  }
  if (end && threadIdx.x % LANES == 0) scales[row * row_stride + (u64)group * group_stride] = own.scale;
}

extern "C" __global__ void __launch_bounds__(256)
    quantise(const u16* x, u8* q, float* scales, int rows, int row_stride, int group_stride) {
  if constexpr (ADMITS_EARLY) admit_next_kernel();
  await_earlier_kernels();
  quantise_block(blockIdx.x, x, q, scales, rows, row_stride, group_stride);
}
