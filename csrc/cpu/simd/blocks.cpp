#include "cpu/simd/blocks.h"

#include "cpu/simd/temporal_conv.h"

namespace astm::ASTM_ISA {
namespace {

constexpr Index kSide = 4, kBlocks = 49;

// One level: for each of the seven products, the signs of the input's, weight's and output's quadrants.
// clang-format off
constexpr int kSigns[7][3][4] = {
    {{ 1, 0, 0,  1}, { 1, 0, 0,  1}, { 1, 0, 0,  1}},
    {{ 0, 0, 1,  1}, { 1, 0, 0,  0}, { 0, 0, 1, -1}},
    {{ 1, 0, 0,  0}, { 0, 0, 1, -1}, { 0, 1, 0,  1}},
    {{ 0, 0, 0,  1}, {-1, 1, 0,  0}, { 1, 0, 1,  0}},
    {{ 1, 1, 0,  0}, { 0, 0, 0,  1}, {-1, 1, 0,  0}},
    {{-1, 0, 1,  0}, { 1, 0, 1,  0}, { 0, 0, 0,  1}},
    {{ 0, 1, 0, -1}, { 0, 1, 0,  1}, { 1, 0, 0,  0}},
};
// clang-format on

constexpr int sign_of(Role role, int product, int row, int column) {
  return role == Role::kTransposedWeight ? kSigns[product][int(Role::kWeight)][2 * column + row]
                                         : kSigns[product][int(role)][2 * row + column];
}

// Converts between a vector of each of the parts and one of each block. `block` walks through the blocks.
template <Role R, bool Spread, int Side, class V>
[[gnu::always_inline]] inline void convert_vectors(V (&parts)[Side][Side], float*& block, Index distance) {
  if constexpr (Side == 1) {
    if constexpr (Spread) {
      store(block, parts[0][0]);
    } else {
      parts[0][0] = load<V>(block);
    }
    block += distance;
  } else {
    constexpr int kHalf = Side / 2;
    // Sums start from -0, since the compiler may drop an addition of that, but not one of +0.
#pragma GCC unroll 16
    for (int i = 0; i < (Spread ? 0 : Side * Side); ++i) parts[i / Side][i % Side] = -V{};
#pragma GCC unroll 7
    for (int product = 0; product < 7; ++product) {
      V sums[kHalf][kHalf];
#pragma GCC unroll 4
      for (int i = 0; i < kHalf * kHalf; ++i) sums[i / kHalf][i % kHalf] = -V{};
      if constexpr (!Spread) convert_vectors<R, Spread>(sums, block, distance);
#pragma GCC unroll 16
      for (int i = 0; i < Side * Side; ++i) {
        const int row = i / Side, column = i % Side, sign = sign_of(R, product, row / kHalf, column / kHalf);
        V &part = parts[row][column], &sum = sums[row % kHalf][column % kHalf];
        V &to = Spread ? sum : part, &from = Spread ? part : sum;
        if (sign != 0) to = sign > 0 ? to + from : to - from;
      }
      if constexpr (Spread) convert_vectors<R, Spread>(sums, block, distance);
    }
  }
}

// The same for four whole rows of the matrix, which make one row of each block. `panel` is as in Right.
template <Role R, bool Spread>
void convert_rows(float* const (&rows)[kSide], Index columns, float* block_row, Index panel, Index distance) {
  each_vector(columns, [&](auto v, Index column) {
    using V = decltype(v);
    V parts[kSide][kSide];
    const auto at = [&](int i) { return rows[i / kSide] + i % kSide * columns + column; };
    float* block = block_row + place(column, panel);
#pragma GCC unroll 16
    for (int i = 0; i < (Spread ? kSide * kSide : 0); ++i) parts[i / kSide][i % kSide] = load<V>(at(i));
    convert_vectors<R, Spread>(parts, block, distance);
#pragma GCC unroll 16
    for (int i = 0; i < (Spread ? 0 : kSide * kSide); ++i) store(at(i), parts[i / kSide][i % kSide]);
  });
}

// An odd number of cache lines, so that the blocks' rows do not compete for the same sets.
Index block_distance(Index size) { return (ceil_div(size, 16) | 1) * 16; }

// The panels of a weight's blocks, with 49 taps for each of its own.
Panels block_panels(const Weight& weight, bool forward, const float* data, bool cold = false) {
  const Index depth = (forward ? weight.c_in : weight.c_out) / kSide;
  const Index panels = ceil_div((forward ? weight.c_out : weight.c_in) / kSide, kPanel);
  return {data, depth, block_distance(panels * depth * kPanel), cold};
}

Index block_panels_size(const Weight& weight, bool forward) {
  return weight.taps * kBlocks * block_panels(weight, forward, nullptr).distance;
}

Panels spread_weight(const Weight& weight, bool forward, Index threads, float* to) {
  const Panels panels = block_panels(weight, forward, to);
  const Index depth = panels.depth, width = forward ? weight.c_out : weight.c_in;
  const auto spread =
      forward ? convert_rows<Role::kTransposedWeight, true> : convert_rows<Role::kWeight, true>;
  constexpr Index kStrip = 8;  // divides the depth
  parallel(threads, [&](Index part) {
    Scratch scratch;
    const Out turned = take_matrix(scratch, kSide * kStrip, width);
    const Span mine = share(weight.taps * depth / kStrip, threads, part);
    for (Index index = mine.begin * kStrip; index < mine.end * kStrip; index += kStrip) {
      const Index tap = index / depth, first = index % depth;
      const Out matrix{const_cast<float*>(weight.value) + tap * weight.c_out * weight.c_in, weight.c_in};
      for (Index i = 0; forward && i < kSide; ++i) {
        transpose(matrix.from(0, i * depth + first), width, kStrip, turned.from(i * kStrip));
      }
      for (Index row = 0; row < kStrip; ++row) {
        const auto at = [&](Index i) {
          return forward ? turned.at(i * kStrip + row) : matrix.at(i * depth + first + row);
        };
        spread({at(0), at(1), at(2), at(3)}, width / kSide,
               to + tap * kBlocks * panels.distance + (first + row) * kPanel, depth * kPanel,
               panels.distance);
      }
    }
  });
  return panels;
}

// The multiplications for each value that is spread or gathered, from which the scheme is the faster way.
// Backward has two products for the same sums. The three are judgements, for which no timings were kept.
constexpr Index kForwardFrom = 112, kBackwardFrom = 64, kWideVectorsFrom = 128;

bool is_wide(const Weight& weight, Index least) {
  if (Floating::kRounds) return false;  // rounded sums of parts would have several times the error
  constexpr Index kMostTaps = 4;        // enough for a graph's subsets; long convolutions have their own way
  const Index depth = weight.taps * weight.c_in;
  return weight.c_in % 32 == 0 && weight.c_out % 32 == 0 && weight.taps <= kMostTaps &&
         depth * weight.c_out >= least * (depth + weight.c_out);
}

// Whether no channel's weights, in or out, are far smaller than another's. Sums of channels would drown such
// a one in rounding, and a pruned one would not stay 0.
bool is_even(const Weight& weight) {
  constexpr float kMostRatio = 64;  // of the channels' norms; a judgement, which gives up 6 of 24 bits
  const Index c_in = weight.c_in, c_out = weight.c_out;
  Scratch scratch;
  float *of_input = take(scratch, c_in + c_out), *of_output = of_input + c_in;
  clear(of_input, c_in + c_out);
  for (Index row = 0; row < weight.taps * c_out; ++row) {
    Vector<kLanes> sum{};
    for (Index c = 0; c < c_in; c += kLanes) {
      const auto value = load<Vector<kLanes>>(weight.value + row * c_in + c);
      add_to(of_input + c, value * value);
      sum += value * value;
    }
    for (int lane = 0; lane < kLanes; ++lane) of_output[row % c_out] += sum[lane];
  }
  const auto are_even = [](const float* squares, Index count) {
    float largest = 0;
    for (Index i = 0; i < count; ++i) largest = maximum(largest, squares[i]);
    Index even = 0;
    for (Index i = 0; i < count; ++i) even += squares[i] * kMostRatio * kMostRatio > largest;
    return even == count;
  };
  return are_even(of_input, c_in) && are_even(of_output, c_out);
}

// A packed weight holds its own panels. A wide one goes on with a cache line that starts with `is_even`, and
// with the panels of its blocks.
constexpr Index kFlagSize = 16;

bool is_worth_splitting(const Batch& batch, const Weight& weight, Index least) {
  // Judgements: a block has a quarter of the rows, and a weight that came unpacked must first be spread.
  constexpr Index kRowsOfBody = 96, kRowsToRepayPacking = 512;
  const Index rows = batch.frames * batch.joints, rows_of_thread = batch.bodies * rows / batch.threads;
  // Wider vectors speed up the products, but not the sums, which wait for the cache.
  if (kLanes > 8) least = max(least, kWideVectorsFrom);
  if (!is_wide(weight, least) || min(rows, rows_of_thread) < kRowsOfBody) return false;
  if (weight.packed) return weight.packed[Panels::size(weight)] != 0;
  return rows_of_thread >= kRowsToRepayPacking && is_even(weight);
}

}  // namespace

bool splits_forward(const Batch& batch, const Weight& weight) {
  return !is_int8(weight) && is_worth_splitting(batch, weight, kForwardFrom);
}

bool splits_backward(const Batch& batch, const Weight& weight) {
  return is_worth_splitting(batch, weight, kBackwardFrom);
}

Blocks::Blocks(Scratch& scratch, bool split, Role role, Index rows, Index columns)
    : count(split ? kBlocks : 0),
      rows(ceil_div(rows, kSide)),
      columns(columns / kSide),
      role_(role),
      matrix_rows_(rows) {
  if (!split) return;
  distance_ = block_distance(this->rows * this->columns);
  first_ = {take(scratch, kBlocks * distance_), this->columns};
  spare_row_ = take(scratch, columns);
}

template <bool Spread>
void Blocks::convert(Out matrix) const {
  if (Floating::kRounds || count == 0) return;
  clear(spare_row_, kSide * columns);
  const auto convert_four =
      role_ == Role::kInput ? convert_rows<Role::kInput, Spread> : convert_rows<Role::kOutput, Spread>;
  const auto at = [&](Index row) { return row < matrix_rows_ ? matrix.at(row) : spare_row_; };
  for (Index row = 0; row < matrix_rows_; row += kSide) {
    convert_four({at(row), at(row + 1), at(row + 2), at(row + 3)}, columns, first_.at(row / kSide), kPanel,
                 distance_);
  }
}

void Blocks::spread(In matrix) const { convert<true>({const_cast<float*>(matrix.data), matrix.stride}); }

void Blocks::gather(Out matrix) const { convert<false>(matrix); }

Index packed_size(Weight weight) {
  const Index more = is_wide(weight, kForwardFrom) ? kFlagSize + block_panels_size(weight, true) : 0;
  return Panels::size(weight) + more + phase_factors_size(weight);
}

void pack(Weight weight, Index threads, float* packed) {
  pack_panels(weight, true, keeps_sums(weight), threads, packed);
  if (phase_factors_size(weight)) pack_phase_factors(weight, threads, packed);
  if (!is_wide(weight, kForwardFrom)) return;
  float* flag = packed + Panels::size(weight);
  *flag = is_even(weight);
  if (*flag != 0) spread_weight(weight, true, threads, flag + kFlagSize);
}

Panels forward_blocks(Scratch& scratch, bool split, const Weight& weight, Index threads) {
  if (Floating::kRounds || !split) return Panels::forward(scratch, weight, threads);
  if (weight.packed)
    return block_panels(weight, true, weight.packed + Panels::size(weight) + kFlagSize, true);
  return spread_weight(weight, true, threads, take(scratch, block_panels_size(weight, true)));
}

Panels backward_blocks(Scratch& scratch, bool split, const Weight& weight, Index threads) {
  if (Floating::kRounds || !split) return Panels::backward(scratch, weight, threads);
  return spread_weight(weight, false, threads, take(scratch, block_panels_size(weight, false)));
}

void multiply(const Blocks& a, const Panels& weight, Index tap, const Blocks& c, bool accumulate) {
  for (Index block = 0; block < a.count; ++block) {
    Prefetch next;  // a block has too few rows to hide its weight's way from memory
    if (weight.cold && block + 1 < a.count)
      next.add_range(weight.data + (tap * a.count + block + 1) * weight.distance, weight.distance);
    multiply(left(a[block]), weight.tap(tap * a.count + block), into(c[block], accumulate),
             {a.rows, c.columns, a.columns});
  }
}

WeightGradient::WeightGradient(Scratch& scratch, bool split, const Weight& weight, float* sum)
    : sum(sum), weight_(weight), blocks_(sum), distance_(weight.c_out * weight.c_in) {
  if (!sum) return;
  if (split) distance_ = block_distance(distance_ / (kSide * kSide));
  const Index size = weight.taps * (split ? kBlocks : 1) * distance_;
  if (split) blocks_ = take(scratch, size);
  clear(blocks_, size);
}

WeightGradient::~WeightGradient() {
  const Index rows = weight_.c_out / kSide, columns = weight_.c_in / kSide;
  for (Index tap = 0; blocks_ != sum && tap < weight_.taps; ++tap) {
    const Out matrix{sum + tap * weight_.c_out * weight_.c_in, weight_.c_in};
    for (Index row = 0; row < rows; ++row) {
      const auto at = [&](Index i) { return matrix.at(i * rows + row); };
      convert_rows<Role::kWeight, false>({at(0), at(1), at(2), at(3)}, columns,
                                         blocks_ + tap * kBlocks * distance_ + row * columns, kPanel,
                                         distance_);
    }
  }
}

void WeightGradient::add(PairedIn dy, PairedIn x, Index rows, Index tap) const {
  const Out to{sum + tap * distance_, weight_.c_in};
  multiply(transposed(dy), right(x), into(to, true), {weight_.c_out, weight_.c_in, rows});
}

void WeightGradient::add(const Blocks& dy, const Blocks& x, Index tap) const {
  for (Index block = 0; block < x.count; ++block) {
    const Out to{blocks_ + (tap * x.count + block) * distance_, x.columns};
    multiply(transposed(dy[block]), right(x[block]), into(to, true), {dy.columns, x.columns, x.rows});
  }
}

}  // namespace astm::ASTM_ISA
