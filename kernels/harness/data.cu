// Test data, made on the device, and the cache eviction that precedes a timed sample.
//
// Element i of a tensor is a function of (seed, i) alone. So copies are identical, a longer tensor starts like a
// shorter one, and a tensor can be made with its rows in another order.

// SplitMix64's output function.
__device__ inline u64 scramble(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

// Each element is `offset + spread * x`. x is uniform on [0, 1) or, with `bell`, a sum of four such numbers moved to
// mean 0 and variance 1. With `rows`, row r of `width` elements is what row rows[r] would have been.
extern "C" __global__ void fill(void* data, Dtype dtype, u64 count, u64 seed, u32 bell, float offset, float spread,
                                const int* rows, u32 width) {
  FOR_EACH_INDEX(index, count) {
    u64 source = rows ? (u64)rows[index / width] * width + index % width : index;
    u64 bits = scramble(seed + source * 0x9e3779b97f4a7c15ull);
    float x = (bits & 0xffff) * 0x1p-16f;
    if (bell) x = (x + ((bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48)) * 0x1p-16f - 2.f) * 1.7320508f;
    store(data, dtype, index, offset + spread * x);
  }
}

// Reads a zeroed buffer larger than L2. Writing it instead would leave dirty lines for the timed kernel to flush.
extern "C" __global__ void evict(uint4* zeros, u64 count) {
  u32 seen = 0;
  FOR_EACH_INDEX(index, count) {
    uint4 words = zeros[index];
    seen |= words.x | words.y | words.z | words.w;
  }
  if (seen) zeros->x = 0;  // Never taken, but the loads must stay.
}
