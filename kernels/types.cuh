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

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// On SM 9.0 and later a kernel may start while the one ahead of it still runs. It must call this before it touches
// memory; the next kernel may then start in its turn.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
