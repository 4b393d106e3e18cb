// The Mixture-of-Transformers product: each row of a takes the weights of the list that names it.
//
//   c[m, n] = a_scales[m] * scales[n] * (sum over k of a[m, k] * weights[n, k]) + bias[n]
//
// a is [M, K], both weights are [N, K] and c is [M, N], all row-major. FP8 has a scale for each token, and FP8 and int8
// weights have one for each row or, with a stride of 0, one in all. The host defines HAS_BIAS.
//
// The VAE rows are segment 0 and the text rows segment 1, so that the few text tiles fill the last wave.

struct Side {
  const TensorMap* map;
  const u8* weights;
  const float* scales;
  const u16* bias;
  const long long* rows;
  int count;
};

struct Mot : Product {
  Side vae, text;
  const float* a_scales;
  int scale_stride;

  // As in w8a8.cu; two images still gain by it.
  static constexpr int STREAMED_ROWS = SHAPE_N <= 8192 ? 2048 : CLUSTER_M;

  DEVICE int vae_tiles() const { return cdiv(vae.count, CLUSTER_M); }
  DEVICE int row_tiles() const { return vae_tiles() + cdiv(text.count, CLUSTER_M); }
  DEVICE Segment segment(int tile) const { return tile < vae_tiles() ? Segment{0, 0, vae.count, 0} : Segment{1, 0, text.count, vae_tiles()}; }
  DEVICE int thin_rows() const { return text.count <= BLOCK_M ? text.count : 0; }
  DEVICE int input_row(const Segment& at, int token) const { return __ldg((at.group ? text.rows : vae.rows) + token); }
  DEVICE int output_row(const Segment& at, int token) const { return input_row(at, token); }
  DEVICE int mapped_rows() const { return text.count + vae.count; }
  DEVICE const TensorMap* map_of(const Segment& at) const { return at.group ? text.map : vae.map; }
  DEVICE const u8* stack_of(const Segment& at) const { return at.group ? text.weights : vae.weights; }
  DEVICE int matrix_of(const Segment&) const { return 0; }

  DEVICE float token_factor(const Segment& at, int token) const { return INPUT == FP8 ? __ldg(a_scales + input_row(at, token)) : 1.f; }
  DEVICE float weight_factor(const Segment& at, int row) const {
    return bytes_of(WEIGHTS) == 1 ? __ldg((at.group ? text.scales : vae.scales) + row * scale_stride) : 1.f;
  }
  DEVICE float bias(const Segment& at, int row) const { return HAS_BIAS ? widen<OUTPUT>(__ldg((at.group ? text.bias : vae.bias) + row)) : -0.f; }

  DEVICE void expect(const Tile& tile) const {
    const int column = tile.column + threadIdx.x;
    if (HAS_BIAS && column < SHAPE_N) prefetch((tile.segment.group ? text.bias : vae.bias) + column);
  }
};

GEMM_KERNEL mot(const __grid_constant__ TensorMap text_map, const __grid_constant__ TensorMap vae_map,
                const __grid_constant__ TensorMap a_map, const u8* a, const float* a_scales, void* c, int scale_stride, int group_m,
                const u8* text_weights, const float* text_scales, const u16* text_bias, const long long* text_rows, int text_count,
                const u8* vae_weights, const float* vae_scales, const u16* vae_bias, const long long* vae_rows, int vae_count,
                const __grid_constant__ TensorMap c_map) {
  if (vae_count <= Mot::STREAMED_ROWS) group_m = max(group_m, 8);  // Weights that leave L2 first are not there for a later band.
  gemm(Mot{{&a_map, &vae_map, a, nullptr, nullptr, nullptr, 0, 0, c, 0, group_m, nullptr, 0, &c_map},
           {&vae_map, vae_weights, vae_scales, vae_bias, vae_rows, vae_count},
           {&text_map, text_weights, text_scales, text_bias, text_rows, text_count},
           a_scales,
           scale_stride});
}
