// What every kernel shares. Offsets and strides count elements, and all have 64 bits.
typedef long long i64;
typedef unsigned long long u64;

#define each_position(position, count)                                            \
  for (i64 position = (i64)blockIdx.x * THREADS + threadIdx.x; position < (count); \
       position += (i64)gridDim.x * THREADS)

__device__ __forceinline__ i64 least(i64 a, i64 b) { return a < b ? a : b; }

// Hides where a condition comes from. NVRTC turns x < 0 ? x : 0 into min.f32, which gives -0 for -0.
__device__ __forceinline__ bool opaque(int condition) {
  asm("" : "+r"(condition));
  return condition;
}

// Finds a row-major position in N arrays at once.
template <int N>
struct Walk {
  i64 axes;
  struct {
    i64 size, stride[N];
  } axis[AXES];  // the fastest first

  __device__ __forceinline__ void locate(i64 position, i64* offset) const {
#pragma unroll
    for (int i = 0; i < N; i++) offset[i] = 0;
#pragma unroll
    for (int d = 0; d < AXES; d++) {
      if (d < axes) {
        const i64 rest = d + 1 < axes ? position / axis[d].size : 0;
#pragma unroll
        for (int i = 0; i < N; i++) offset[i] += (position - rest * axis[d].size) * axis[d].stride[i];
        position = rest;
      }
    }
  }
};

// Each row's live columns. With no bounds, all are live.
struct Spans {
  const i64* bounds;
  i64 rows, period;

  __device__ __forceinline__ i64 first(i64 row) const { return bounds ? bounds[row % rows * 2] : 0; }
  __device__ __forceinline__ i64 stop(i64 row, i64 columns) const {
    return bounds ? bounds[row % rows * 2 + 1] : columns;
  }
  __device__ __forceinline__ bool covers(i64 row, i64 column) const {
    return !bounds || (first(row) <= column && column < stop(row, 0));
  }
};

// Takes sign-and-magnitude bits to ranks, and ranks back to bits.
__device__ __forceinline__ int flip_negatives(int bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; }

// The contract's order: -inf ... -0, +0 ... +inf, NaN.
__device__ __forceinline__ int rank_of(float x) {
  const int bits = __float_as_int(x);
  return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC00000 : flip_negatives(bits);
}
