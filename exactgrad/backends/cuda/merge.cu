// One pass of a stable merge sort of each row's indices: runs of `width` become twice as long.
// Each element finds its own place by a binary search in the other run.
struct Arguments {
  i64* merged;
  const i64* order;  // not read in the first pass
  const float* x;
  i64 count, columns, stride, width, descending;
  Walk<1> walk;
};

extern "C" __global__ void kernel(const Arguments args) {
  each_position(position, args.count) {
    const i64 at = position % args.columns, row_start = position - at;
    i64 offset;
    args.walk.locate(position / args.columns, &offset);
    auto index = [&](i64 slot) { return args.width == 1 ? slot : args.order[row_start + slot]; };
    auto key = [&](i64 slot) {
      const int rank = rank_of(args.x[offset + index(slot) * args.stride]);
      return args.descending ? ~rank : rank;
    };
    const i64 own = at - at % args.width, other = own ^ args.width;
    const int mine = key(at);
    i64 low = other, high = least(other + args.width, args.columns);
    while (low < high) {
      const i64 middle = (low + high) / 2;
      const int theirs = key(middle);
      if (theirs < mine || (theirs == mine && other < own)) low = middle + 1;
      else high = middle;
    }
    args.merged[row_start + least(own, other) + (at - own) + (low - other)] = index(at);
  }
}
