// A block computes a TILE x TILE square of the result, and each thread EACH x EACH sums of it in
// registers. Slabs of both operands pass through shared memory, the next while one is in use.
// A sum belongs to one thread from its first term to its last, and the depth is never padded.
constexpr int TILE = SIDE * EACH;
constexpr int SLAB = 8;                        // terms at a time; it divides a run
constexpr int LOADS = TILE * SLAB / THREADS;   // of each operand, for each thread
constexpr int GROUP = EACH < 4 ? EACH : 4;     // neighbours that one vector load brings

struct Arguments {
  float* y;
  const float *a, *b, *start;
  i64 m, n, depth, run, offset;
  i64 a_row, a_term, b_term, b_column, start_row, start_column;
  Spans terms, wanted;
  Walk<3> walk;  // over the batch
};

typedef float Slab[SLAB][TILE + 4];

// One thread's share of bringing in an operand. A line is a row of a or a column of b.
struct Loader {
  const float* next;
  i64 term_stride, line_step;
  int term, line, line_gap, lines;
  float held[LOADS];

  __device__ __forceinline__ Loader(const float* corner, i64 line_stride, i64 stride, i64 left) {
    // Neighbouring threads go along the axis whose elements are adjacent.
    const bool along_terms = stride == 1;
    term = along_terms ? threadIdx.x % SLAB : threadIdx.x / (THREADS / SLAB);
    line = along_terms ? threadIdx.x / SLAB : threadIdx.x % (THREADS / SLAB);
    line_gap = THREADS / SLAB;
    lines = (int)least(left, TILE);
    next = corner + line * line_stride + term * stride;
    term_stride = stride;
    line_step = line_gap * line_stride;
  }

  __device__ __forceinline__ void fetch(i64 terms_left) {
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      held[i] = term < terms_left && line + i * line_gap < lines ? next[i * line_step] : 0.0f;
    next += SLAB * term_stride;
  }

  __device__ __forceinline__ void deliver(Slab& slab) const {
#pragma unroll
    for (int i = 0; i < LOADS; i++) slab[term][line + i * line_gap] = held[i];
  }
};

// Where in the tile a thread's i-th row or column lies.
__device__ __forceinline__ int place(int thread, int i) {
  return i / GROUP * (SIDE * GROUP) + thread * GROUP + i % GROUP;
}

#define each_sum(i, j)                           \
  _Pragma("unroll") for (int i = 0; i < EACH; i++) \
  _Pragma("unroll") for (int j = 0; j < EACH; j++)

extern "C" __global__ void __launch_bounds__(THREADS, MASKED ? 1 : 2) kernel(const Arguments args) {
  __shared__ __align__(16) Slab lefts[2], rights[2];
  const i64 across = (args.n + TILE - 1) / TILE, down = (args.m + TILE - 1) / TILE;
  const i64 matrix = blockIdx.x / (across * down);
  const i64 top = blockIdx.x / across % down * TILE, left = blockIdx.x % across * TILE;
  const int ty = threadIdx.x / SIDE, tx = threadIdx.x % SIDE;
  const int rows = (int)least(args.m - top, TILE), columns = (int)least(args.n - left, TILE);
  i64 offset[3];
  args.walk.locate(matrix, offset);
  float* const y = args.y + (matrix * args.m + top) * args.n + left;

  float sums[EACH][EACH] = {};
  if (args.start) each_sum(i, j) {
    const int row = place(ty, i), column = place(tx, j);
    const i64 at = offset[2] + (top + row) * args.start_row + (left + column) * args.start_column;
    if (row < rows && column < columns) sums[i][j] = args.start[at];
  }
  i64 first[EACH], stop[EACH], phase = 0;
  if (MASKED) {
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      first[i] = args.terms.first(top + place(ty, i));
      stop[i] = args.terms.stop(top + place(ty, i), 0);
    }
    if (args.depth) phase = args.offset % args.terms.period;
  }

  auto add_term = [&](int side, int k) {
    float a[EACH], b[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      a[i] = lefts[side][k][place(ty, i)];
      b[i] = rights[side][k][place(tx, i)];
    }
    each_sum(i, j) {
      const bool is_live = !MASKED || (first[i] <= phase && phase < stop[i]);
      if (FUSED) sums[i][j] = is_live ? __fmaf_rn(a[i], b[j], sums[i][j]) : sums[i][j] + 0.0f;
      else sums[i][j] = sums[i][j] + (is_live ? a[i] * b[j] : 0.0f);
    }
    if (MASKED && ++phase == args.terms.period) phase = 0;
  };

  Loader a(args.a + offset[0] + top * args.a_row, args.a_row, args.a_term, rows);
  Loader b(args.b + offset[1] + left * args.b_column, args.b_column, args.b_term, columns);
  a.fetch(args.depth);
  b.fetch(args.depth);
  i64 done = 0;
  int side = 0;
  do {
    const bool is_first_run = done == 0;
    const i64 run_stop = args.run ? least(done + args.run, args.depth) : args.depth;
    for (; done < run_stop; done += SLAB, side ^= 1) {
      // One barrier is enough: whoever writes this side again has passed the next one.
      a.deliver(lefts[side]);
      b.deliver(rights[side]);
      __syncthreads();
      a.fetch(args.depth - done - SLAB);
      b.fetch(args.depth - done - SLAB);
      if (done + SLAB <= run_stop) {
#pragma unroll
        for (int k = 0; k < SLAB; k++) add_term(side, k);
      } else {
#pragma unroll 1
        for (int k = 0; k < run_stop - done; k++) add_term(side, k);
      }
    }
    // The total of the runs so far waits in the result, which halves the registers.
    each_sum(i, j) {
      const int row = place(ty, i), column = place(tx, j);
      if (row < rows && column < columns) {
        float& total = y[row * args.n + column];
        total = is_first_run ? sums[i][j] : total + sums[i][j];
        if (FUSED && !is_first_run) total = total + 0.0f;  // fused runs can all give -0
      }
      sums[i][j] = 0.0f;
    }
  } while (done < args.depth);

  if (args.wanted.bounds)
    for (int i = 0; i < EACH; i++)
      for (int j = 0; j < EACH; j++) {
        const int row = place(ty, i), column = place(tx, j);
        if (row < rows && column < columns && !args.wanted.covers(top + row, left + column))
          y[row * args.n + column] = 0.0f;
      }
}
