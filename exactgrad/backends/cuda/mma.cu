// A named chip's tensor-core product, in integers, so that any GPU gives that chip's bits.
// A thread takes one result through its blocks. softfloat/tensor_cores.py is the definition.
constexpr int MAGNITUDE = 0x7FFFFFFF, INFINITE = 0x7F800000, NONE = -1000;
constexpr int RISES = 1, FALLS = 2;  // what a term that is not finite adds; both make NaN

struct Arguments {
  float* y;
  const float *a, *b, *live;
  i64 count, m, n, depth, a_row, a_term, b_term, b_column;
  i64 length, fraction_bits, floor, least_exponent, result_bits;
  Walk<2> walk;  // over the batch
};

// Its value is significand * 2^quantum, and `exponent` is what aligns it.
struct Term {
  bool negative;
  u64 significand;
  int quantum, exponent;
};

__device__ __forceinline__ int most(int a, int b) { return a > b ? a : b; }

__device__ __forceinline__ Term term_of(int bits, int least_exponent) {
  const int field = bits >> 23 & 0xFF, own = most(field, 1) - 127;
  const u64 significand = (bits & 0x7FFFFF) | (field ? 0x800000 : 0);
  return {bits < 0, significand, own - 23, significand ? most(own, least_exponent) : NONE};
}

__device__ __forceinline__ u64 shifted(u64 x, int up) {
  return up <= -64 || !x ? 0 : up < 0 ? x >> -up : x << up;
}

__device__ __forceinline__ i64 in_units(const Term& term, int unit) {
  const i64 whole = shifted(term.significand, term.quantum - unit);
  return term.negative ? -whole : whole;
}

// The pattern of total * 2^unit, cut toward zero to so many significant bits.
__device__ __forceinline__ int cut(i64 total, int unit, int kept) {
  if (!total) return 0;
  const u64 size = total < 0 ? -total : total;
  const int length = 64 - __clzll(size), dropped = most(length - kept, 0);
  const int quantum = most(unit + length - 24, -149);
  const i64 bits = ((i64)(quantum + 149) << 23) + shifted(size >> dropped << dropped, unit - quantum);
  return (int)least(bits, INFINITE) | (total < 0 ? ~MAGNITUDE : 0);
}

extern "C" __global__ void kernel(const Arguments args) {
  each_position(position, args.count) {
    const i64 row = position / args.n % args.m, column = position % args.n;
    i64 offset[2];
    args.walk.locate(position / (args.m * args.n), offset);
    const float* const a = args.a + offset[0] + row * args.a_row;
    const float* const b = args.b + offset[1] + column * args.b_column;
    int c = 0, non_finite = 0;
    auto product = [&](i64 k) -> Term {
      if (args.live && !__float_as_int(args.live[row * args.depth + k])) return {false, 0, 0, NONE};
      const int left = __float_as_int(a[k * args.a_term]), right = __float_as_int(b[k * args.b_term]);
      const Term x = term_of(left, args.least_exponent), y = term_of(right, args.least_exponent);
      const Term term = {x.negative != y.negative, x.significand * y.significand,
                         x.quantum + y.quantum, x.exponent + y.exponent};
      const int larger = most(left & MAGNITUDE, right & MAGNITUDE);
      if (larger >= INFINITE)
        non_finite |= larger > INFINITE || !term.significand ? RISES | FALLS : term.negative ? FALLS : RISES;
      return term;
    };
    for (i64 first = 0; first < args.depth; first += args.length) {
      const i64 stop = least(first + args.length, args.depth);
      const Term own = term_of(c, -126);
      int top = most(own.exponent, args.floor);
      for (i64 k = first; k < stop; k++) top = most(top, product(k).exponent);
      const int unit = top - args.fraction_bits;
      i64 total = in_units(own, unit);
      for (i64 k = first; k < stop; k++) total += in_units(product(k), unit);
      c = cut(total, unit, args.result_bits);
      if (!non_finite && (c & MAGNITUDE) == INFINITE) non_finite = c < 0 ? FALLS : RISES;
    }
    if (non_finite) c = non_finite == RISES ? INFINITE : non_finite == FALLS ? ~MAGNITUDE | INFINITE : 0x7FC00000;
    args.y[position] = __uint_as_float(c);
  }
}
