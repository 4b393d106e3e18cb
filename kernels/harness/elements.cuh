// Reading and writing one element of any type that the harness knows, as a float.
//
// Plain bit arithmetic, so that it needs no header and runs on every GPU from SM 7.0.

typedef unsigned long long u64;
typedef unsigned int u32;

// The order of `Dtype` in tensor.rs.
enum Dtype : u32 { BF16, F16, F32, FP8, I8, U8, I32, I64 };

__device__ inline float from_fp8(u32 bits) {
  // Moving e4m3's fields under those of a float leaves only the bias, 127 - 7, to correct. Subnormals work too.
  return __uint_as_float((bits & 0x80) << 24 | (bits & 0x7f) << 20) * 0x1p120f;
}

// Rounds toward zero; only test data is written.
__device__ inline unsigned char to_fp8(float value) {
  u32 bits = __float_as_uint(fminf(fmaxf(value, -448.f), 448.f) * 0x1p-120f);
  return (bits >> 24 & 0x80) | (bits >> 20 & 0x7f);
}

__device__ inline float load(const void* data, Dtype dtype, u64 index) {
  switch (dtype) {
    case BF16: return __uint_as_float((u32)((const unsigned short*)data)[index] << 16);
    case F16: {
      float value;
      asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(((const unsigned short*)data)[index]));
      return value;
    }
    case FP8: return from_fp8(((const unsigned char*)data)[index]);
    case I8: return ((const signed char*)data)[index];
    case U8: return ((const unsigned char*)data)[index];
    default: return ((const float*)data)[index];
  }
}

__device__ inline void store(void* data, Dtype dtype, u64 index, float value) {
  switch (dtype) {
    case BF16: ((unsigned short*)data)[index] = __float_as_uint(value) >> 16; break;
    case F16: asm("cvt.rn.f16.f32 %0, %1;" : "=h"(((unsigned short*)data)[index]) : "f"(value)); break;
    case FP8: ((unsigned char*)data)[index] = to_fp8(value); break;
    case I8: ((signed char*)data)[index] = __float2int_rn(fminf(fmaxf(value, -127.f), 127.f)); break;
    case U8: ((unsigned char*)data)[index] = __float2int_rd(fminf(fmaxf(value, 0.f), 255.f)); break;
    default: ((float*)data)[index] = value;
  }
}

#define FOR_EACH_INDEX(index, count) \
  for (u64 index = (u64)blockIdx.x * blockDim.x + threadIdx.x; index < (count); index += (u64)gridDim.x * blockDim.x)
