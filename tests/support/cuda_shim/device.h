// What CUDA C adds to C++, as far as the kernels use it. No includes: they would slow each build.
#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// One block runs at a time. The section lets it start from poison, not from the last block's data.
#define __shared__ static __attribute__((section("shared_memory")))

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
static void (*__syncthreads)();

#define sqrtf __builtin_sqrtf
#define sqrt __builtin_sqrt
#define __fmaf_rn __builtin_fmaf
#define __clzll __builtin_clzll
#define fabsf __builtin_fabsf
#define fabs __builtin_fabs
static __forceinline__ float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
static __forceinline__ int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
static __forceinline__ unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static __forceinline__ double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
static __forceinline__ long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }

static __forceinline__ unsigned long long atomicAdd(unsigned long long* total, unsigned long long x) {
  return (*total += x) - x;
}
