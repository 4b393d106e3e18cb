// The block-scaled FP8 product: the GEMM core as it stands.
//
//   c[m, n] = sum over blocks g of a_scales[m, g] * b_scales[n / SCALE_N, g] * (sum over k in g of a[m, k] * b[n, k])
//
// a is [M, K] and b is [N, K], both e4m3 and row-major, as are b_scales and c. a_scales has the strides given. With GATED,
// b has 2 N rows, and with QUANTISES c is e4m3 and has column-major scales.

struct Linear : Product {
  bool settled;

  // Narrow weights have so few tiles that those which share them run at the same time.
  static constexpr int STREAMED_ROWS = HALVES * SHAPE_N <= 8192 ? 1024 : CLUSTER_M;
  DEVICE bool is_settled() const { return settled; }
  DEVICE bool admits_early() const { return settled; }
};

GEMM_KERNEL w8a8(const __grid_constant__ TensorMap a_map, const __grid_constant__ TensorMap b_map, const u8* a, const u8* b,
                 const float* a_scales, const float* b_scales, int scale_row_stride, int scale_k_stride, void* c, int m,
                 int group_m, float* c_scales, u32 settled, const __grid_constant__ TensorMap c_map) {
  gemm(Linear{{&a_map, &b_map, a, b, a_scales, b_scales, scale_row_stride, scale_k_stride, c, m, group_m, c_scales, m, &c_map},
              settled != 0});
}
