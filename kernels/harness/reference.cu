// The reference that every kernel is held to, and the comparison with it.
//
//   expected[out_row, out_column + j] = before + factor * row_factor[out_row] * (bias[w_row + j] + dot(j))
//   dot(j) = sum over i < k of A[a_row, a_column + i] * W[group, w_row + j, i]
//
// A gated product takes two launches: the second, with `gates`, activates the first's result with its own.
//
// A and W are dequantised element by element and multiplied in fp32, with no tensor core, so nothing is shared with
// the kernels under test. A block computes 64 x 64 outputs of one `Strip`; a thread computes 4 x 4.

// Row-major values, in groups of `rows_per_group` rows. The layout of `Operand` in reference.rs.
struct Operand {
  const void* values;
  const void* scales;               // One for each block of scale_rows x scale_columns in a group, or null.
  const unsigned char* zeros;       // One for each scale, or null. For 4-bit values, those of `zero_rows` rows are neighbours.
  const void* bias;                 // One for each row, or null.
  const float* factors;             // One for each `factor_rows` rows, or null.
  Dtype dtype, scale_dtype, bias_dtype;
  u32 nibbles;                      // Two values in a byte, the even column in the low half.
  u32 rows_per_group, columns, scale_rows, scale_columns;
  float zero;                       // Subtracted when there is no `zeros`.
  u32 scales_by_column;             // Only for a single matrix with a scale for each row.
  u32 biases_apart;                 // Each group has a bias of its own.
  u32 floats;                       // The nibbles are E2M1, and a scale of type U8 is a power of two.
  u32 zero_rows, factor_rows;
};

// The layout of `Curve` in reference.rs.
struct Curve {
  enum Kind : u32 { NONE, SILU, GELU, GELU_TANH, CLAMPED, RELU_SQUARED } kind;
  float limit, alpha, beta;

  __device__ float at(float x, float up) const {
    switch (kind) {
      case SILU: return x / (1.f + expf(-x)) * up;
      case GELU: return x * normcdff(x) * up;
      case GELU_TANH: return 0.5f * x * (1.f + tanhf(0.79788456f * (x + 0.044715f * x * x * x))) * up;
      case CLAMPED:
        x = x > limit ? limit : x, up = fabsf(up) > limit ? copysignf(limit, up) : up;
        return x / (1.f + expf(-alpha * x)) * (up + beta);
      case RELU_SQUARED: return x * fmaxf(x, 0.f);
      default: return x;
    }
  }
};

__device__ inline float from_e2m1(u32 bits) {
  const float size = bits & 6 ? ldexpf(2 + (bits & 1), (int)(bits >> 1 & 3) - 2) : 0.5f * (bits & 1);
  return bits & 8 ? -size : size;
}

// At most 64 rows that meet the same weights. The layout of `Strip` in reference.rs.
struct Strip {
  u32 first, count;  // Its entries in the list of (a_row, out_row) pairs.
  u32 group, a_column, k, w_row, out_column, n;
  float factor;
};

__device__ inline u32 blocks_of(u32 size, u32 block) { return (size - 1) / block + 1; }

// One row of an operand, with the index arithmetic that does not depend on the column done once.
struct Row {
  u64 values, scales, zeros;
  u32 zero_shift;
  float factor;

  __device__ void seek(const Operand& m, u32 group, u32 row) {
    u64 whole_row = (u64)group * m.rows_per_group + row;
    u32 scales_per_row = blocks_of(m.columns, m.scale_columns);
    values = whole_row * m.columns;
    scales = ((u64)group * blocks_of(m.rows_per_group, m.scale_rows) + row / m.scale_rows) * scales_per_row;
    if (m.scales_by_column) scales = row;
    zeros = m.nibbles ? (whole_row / m.zero_rows * scales_per_row * m.zero_rows + row % m.zero_rows) / 2 : scales;
    zero_shift = row % 2 * 4;
    factor = m.factors ? m.factors[whole_row / m.factor_rows] : 1.f;
  }

  __device__ float at(const Operand& m, u32 column, u32 scale_column) const {
    u64 index = values + column;
    float value = m.nibbles ? ((const unsigned char*)m.values)[index / 2] >> index % 2 * 4 & 15
                            : load(m.values, m.dtype, index);
    float zero = m.zero;
    if (m.zeros) zero = m.nibbles ? m.zeros[zeros + scale_column * (m.zero_rows / 2)] >> zero_shift & 15 : m.zeros[zeros + scale_column];
    u64 scale = scales + (u64)scale_column * (m.scales_by_column ? m.rows_per_group : 1);
    if (!m.scales) return value;
    const float stored = load(m.scales, m.scale_dtype, scale);
    if (m.floats) return from_e2m1(value) * (m.scale_dtype == U8 ? ldexpf(1.f, (int)stored - 127) : stored) * factor;
    return (value - zero) * stored;
  }
};

extern "C" __global__ void __launch_bounds__(256)
    multiply(Operand a, Operand w, const Strip* strips, const uint2* pairs, const float* row_factors, float* expected,
             u32 width, u32 accumulates, u32 gates, Curve curve) {
  const Strip strip = strips[blockIdx.x];
  const u32 first_column = blockIdx.y * 64, x = threadIdx.x % 16, y = threadIdx.x / 16;
  if (first_column >= strip.n) return;

  // Rows beyond the edge repeat the last one, and are not stored.
  Row a_rows[4], w_rows[4];
#pragma unroll
  for (u32 i = 0; i < 4; i++) {
    a_rows[i].seek(a, 0, pairs[strip.first + min(y + 16 * i, strip.count - 1)].x);
    w_rows[i].seek(w, strip.group, strip.w_row + min(first_column + y + 16 * i, strip.n - 1));
  }

  __shared__ float a_tile[16][65], w_tile[16][65];
  float sums[4][4] = {};
  for (u32 start = 0; start < strip.k; start += 16) {
    const u32 k = start + x, a_scale = (strip.a_column + k) / a.scale_columns, w_scale = k / w.scale_columns;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      a_tile[x][y + 16 * i] = k < strip.k ? a_rows[i].at(a, strip.a_column + k, a_scale) : 0.f;
      w_tile[x][y + 16 * i] = k < strip.k ? w_rows[i].at(w, k, w_scale) : 0.f;
    }
    __syncthreads();
#pragma unroll
    for (u32 step = 0; step < 16; step++)
#pragma unroll
      for (u32 i = 0; i < 4; i++)
#pragma unroll
        for (u32 j = 0; j < 4; j++) sums[i][j] += a_tile[step][y + 16 * i] * w_tile[step][x + 16 * j];
    __syncthreads();
  }

#pragma unroll
  for (u32 i = 0; i < 4; i++)
#pragma unroll
    for (u32 j = 0; j < 4; j++) {
      const u32 row = y + 16 * i, column = first_column + x + 16 * j;
      if (row >= strip.count || column >= strip.n) continue;
      const u32 out_row = pairs[strip.first + row].y;
      const u64 first_bias = w.biases_apart ? (u64)strip.group * w.rows_per_group : 0;
      float value = sums[i][j] + (w.bias ? load(w.bias, w.bias_dtype, first_bias + strip.w_row + column) : 0.f);
      value *= strip.factor * (row_factors ? row_factors[out_row] : 1.f);
      float* target = expected + (u64)out_row * width + strip.out_column + column;
      if (gates) *target = curve.at(*target, value);
      else *target = accumulates ? *target + value : curve.at(value, 1.f);
    }
}

extern "C" __global__ void widen(const void* data, Dtype dtype, u64 count, float* wide) {
  FOR_EACH_INDEX(index, count) wide[index] = load(data, dtype, index);
}

// The layout of `Totals` in reference.rs.
struct Totals {
  float squared_error, squared_expected, compared, not_finite;
  float worst;  // The largest error left after allowing each element 1% of its own size.
};

// Expected row r is output row places[r], or row r if there are no places. An element that the kernel need not write
// is NaN in `expected`; a row that it need not write has a negative place. An FP8 output has column-major
// `scales`, and an element of it is off by its distance from the values that round to it.
extern "C" __global__ void compare(const void* output, Dtype dtype, const int* places, const float* expected, u32 rows,
                                   u32 width, const float* scales, Totals* totals) {
  float sums[4] = {}, worst = 0.f;
  for (u32 row = blockIdx.y; row < rows; row += gridDim.y) {
    const long long place = places ? places[row] : (long long)row;
    if (place < 0) continue;
#pragma unroll 4
    FOR_EACH_INDEX(column, width) {
      const float want = expected[(u64)row * width + column], got = load(output, dtype, place * width + column);
      if (isnan(want)) continue;
      const float scale = scales ? scales[column / 128 * rows + place] : 1.f;
      const float half_step = scales ? fmaxf(__uint_as_float(__float_as_uint(got) & 0x7f800000), 0x1p-6f) / 16.f : 0.f;
      const float error = isfinite(got * scale) ? fmaxf(fabsf(got * scale - want) - half_step * scale, 0.f) : 0.f;
      sums[0] += error * error;
      sums[1] += want * want;
      sums[2] += 1.f;
      sums[3] += isfinite(got * scale) ? 0.f : 1.f;
      worst = fmaxf(worst, fabsf(error) - 0.01f * fabsf(want));
    }
  }
  for (int lane = 16; lane; lane /= 2) {
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] += __shfl_xor_sync(~0u, sums[i], lane);
    worst = fmaxf(worst, __shfl_xor_sync(~0u, worst, lane));
  }
  if (threadIdx.x % 32 == 0 && sums[2] > 0.f) {
#pragma unroll
    for (int i = 0; i < 4; i++) atomicAdd(&totals->squared_error + i, sums[i]);
    atomicMax((int*)&totals->worst, __float_as_int(worst));  // Floats that are not negative order as integers do.
  }
}
