// Number types and small helpers that every native kernel uses. NVRTC has no headers, so conversions are spelt out.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

// The order of `Dtype` in tensor.rs.
enum Dtype : u32 { BF16, F16, F32, FP8, I8 };

constexpr __device__ int bytes_of(Dtype dtype) { return dtype == F32 ? 4 : dtype <= F16 ? 2 : 1; }
constexpr __device__ int cdiv(int size, int block) { return (size + block - 1) / block; }

// Two floats rounded to a 16-bit type, the first in the low half.
template <Dtype T>
DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (T == BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <Dtype T>
DEVICE float widen(u16 bits) {
  float value = __uint_as_float((u32)bits << 16);
  if constexpr (T == F16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Adds 16 rows by 8 columns of sums, over 32 bytes of K.
template <Dtype T>
DEVICE void mma_sync(float* sums, u32 p0, u32 p1, u32 p2, u32 p3, u32 q0, u32 q1) {
#define MMA_SYNC(SHAPE, TYPE)                                                                                    \
  asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};"                                                                                        \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                               \
      : "r"(p0), "r"(p1), "r"(p2), "r"(p3), "r"(q0), "r"(q1))
  if constexpr (T == BF16) MMA_SYNC("m16n8k16", "bf16");
  else if constexpr (T == F16) MMA_SYNC("m16n8k16", "f16");
  else MMA_SYNC("m16n8k32", "e4m3");
}

DEVICE float warp_sum(float value) {
  UNROLL for (int lane = 16; lane; lane /= 2) value += __shfl_xor_sync(~0u, value, lane);
  return value;
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// On SM 9.0 and later the next kernel may start once every warp of this one has called this, or has ended.
DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// So a kernel must call this before it writes memory, or reads what another may write. The next kernel can then count on
// all but this one having ended, unless this one admitted it sooner.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  admit_next_kernel();
}

// For what is read ahead of that wait, when L1 may hold what an earlier kernel has since changed.
DEVICE u32 load_fresh(const void* word) {
  u32 value;
  asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
