// A thread adds one run of one row, in order. Where a row's terms are adjacent, the block fetches
// them together through shared memory, so that neighbouring threads read neighbouring addresses.
constexpr int BATCH = 32;  // terms of each run at a time

struct Arguments {
  float* totals;  // [runs, rows]
  const float *a, *b, *start;
  i64 rows, runs, columns, run, a_stride, b_stride;
  Spans spans;
  Walk<3> walk;
};

// Its terms 0 ... length - 1 exist, and first ... stop - 1 are live.
struct Run {
  i64 a, b, length, first, stop;
};

__device__ __forceinline__ float term_of(const Arguments& args, const Run& run, i64 k) {
  if (k < run.first || k >= run.stop) return 0.0f;
  const float a = args.a[run.a + k * args.a_stride];
  return args.b ? a * args.b[run.b + k * args.b_stride] : a;
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const Arguments args) {
  __shared__ Run runs[THREADS];
  __shared__ float terms[THREADS][BATCH + 1];  // the spare column spreads them over the banks
  const int me = threadIdx.x;
  const i64 block_first = (i64)blockIdx.x * THREADS, number = block_first + me;
  const int busy = (int)least(args.rows * args.runs - block_first, THREADS);
  Run own = {};
  float total = 0.0f;
  if (me < busy) {
    const i64 row = number % args.rows, from = number / args.rows * args.run;
    i64 offset[3];
    args.walk.locate(row, offset);
    own.a = offset[0] + from * args.a_stride;
    own.b = offset[1] + from * args.b_stride;
    own.length = least(args.columns - from, args.run);
    own.first = args.spans.first(row) - from;
    own.stop = least(args.spans.stop(row, args.columns) - from, own.length);
    if (args.start && from == 0) total = args.start[offset[2]];
  }
  if (FUSED) {
    for (i64 k = 0; k < own.length; k++) {
      if (k < own.first || k >= own.stop) total = total + 0.0f;
      else total = __fmaf_rn(args.a[own.a + k * args.a_stride], args.b[own.b + k * args.b_stride], total);
    }
  } else if (args.a_stride == 1 && args.columns > BATCH) {
    runs[me] = own;
    for (i64 done = 0; done < least(args.columns, args.run); done += BATCH) {
      __syncthreads();
      for (int other = me / BATCH; other < busy; other += THREADS / BATCH)
        terms[other][me % BATCH] = term_of(args, runs[other], done + me % BATCH);
      __syncthreads();
      for (int k = 0; k < least(own.length - done, BATCH); k++) total = total + terms[me][k];
    }
  } else {
    for (i64 k = 0; k < own.length; k++) total = total + term_of(args, own, k);
  }
  if (me < busy) args.totals[number] = total;
}
