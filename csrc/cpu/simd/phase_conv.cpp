// Nine taps at stride 1 or 2 in inference, in 15 products where four frames would need 36: Winograd's F(4,
// 5).
//
// The even taps read every other frame, and the odd taps the frames between. So each of these two phases is a
// convolution of at most five taps, in which eight frames give four. Those frames and the taps are evaluated
// at eight points, multiplied point by point, and added up over the phases; the four results follow from
// that. A run of eight input frames has one such quartet of outputs at stride 2, and two at stride 1.
#include "cpu/simd/temporal_conv.h"

namespace astm::ASTM_ISA {
namespace {

constexpr int kTaps = 9, kPhaseTaps = 5, kQuartet = 4, kPoints = 8, kRun = 2 * kQuartet;
// The last point is infinity. It only meets a phase's fifth tap, which the odd phase lacks.
constexpr int kInfinity = kPoints - 1, kFactors = 2 * kPoints - 1;
// These amplify rounding about four times, and no others do much better.
constexpr double kFinite[kInfinity] = {0, 1, -1, 2, -2, 0.5, -0.5};

// For each point, the coefficients of the frames that it reads, of a phase's taps, and of the results.
struct Scheme {
  float frames[kPoints][kPoints] = {}, results[kQuartet][kPoints] = {};
  float taps[kPoints][kPhaseTaps] = {};

  constexpr Scheme() {
    for (int point = 0; point < kInfinity; ++point) {
      double power = 1, scale = 1;
      for (int other = 0; other < kInfinity; ++other)
        scale *= other == point ? 1 : kFinite[point] - kFinite[other];
      for (int i = 0; i < kPhaseTaps; ++i, power *= kFinite[point]) {
        taps[point][i] = power / scale;
        if (i < kQuartet) results[i][point] = power;
      }
    }
    taps[kInfinity][kPhaseTaps - 1] = results[kQuartet - 1][kInfinity] = 1;
    // The polynomial whose roots are the other finite points.
    for (int point = 0; point < kPoints; ++point) {
      float* polynomial = frames[point];
      polynomial[0] = 1;
      for (int other = 0; other < kInfinity; ++other) {
        for (int i = kPoints - 1; other != point && i >= 0; --i) {
          polynomial[i] = (i ? polynomial[i - 1] : 0) - kFinite[other] * polynomial[i];
        }
      }
    }
  }
};

constexpr Scheme kScheme;

// to[i] = sum over j of coefficients[i][j] from[j], for matrices of one frame.
template <int Count>
[[gnu::always_inline]] inline void combine(const float (&coefficients)[Count][kPoints],
                                           const In (&from)[kPoints], Index joints, Index columns,
                                           const Out (&to)[Count]) {
  for (Index joint = 0; joint < joints; ++joint) {
    each_vector(columns, [&](auto zero, Index c) __attribute__((always_inline)) {
      using V = decltype(zero);
      V values[kPoints];
#pragma GCC unroll 8
      for (int j = 0; j < kPoints; ++j) values[j] = load<V>(from[j].at(joint, c));
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i) {
        V sum = -zero;  // the compiler may drop an addition of -0, but not one of +0
#pragma GCC unroll 8
        for (int j = 0; j < kPoints; ++j) {
          if (coefficients[i][j] != 0) sum += coefficients[i][j] * values[j];
        }
        store(to[i].at(joint, c), sum);
      }
    });
  }
}

// A matrix for each point, one below the other.
struct AtPoints {
  Out all;
  Index rows;

  AtPoints(Scratch& scratch, Index rows, Index columns)
      : all(take_matrix(scratch, kPoints * rows, columns)), rows(rows) {}
  Out at(Index point, Index row = 0) const { return all.from(point * rows + row); }
};

// Evaluates every other frame from `first` on. `zeros` is a row that stands in for the padding.
void evaluate(const Frames& x, Index first, const float* zeros, const AtPoints& to, Index row) {
  In frames[kPoints];
  Out points[kPoints];
  for (int i = 0; i < kPoints; ++i) {
    const float* frame = x.at(first + 2 * i, 0);
    frames[i] = frame ? In{frame, x.rows.stride} : In{zeros, 0};
    points[i] = to.at(i, row);
  }
  combine(kScheme.frames, frames, x.joints, x.columns, points);
}

// Writes the outputs that are centred on every other input frame from `first` on. `spare` is a row that takes
// those beyond the clip.
void interpolate(const AtPoints& from, Index row, const Window& window, Index body, Index first, float* spare,
                 float* out) {
  In points[kPoints];
  Out frames[kQuartet];
  for (int i = 0; i < kPoints; ++i) points[i] = from.at(i, row);
  for (int i = 0; i < kQuartet; ++i) {
    const Index frame = (first + 2 * i) / window.stride;
    const bool exists = frame < window.output.frames;
    frames[i] = exists ? window.output.region(body, {frame, frame + 1}).of(out) : Out{spare, 0};
  }
  combine(kScheme.results, points, window.output.joints, window.output.columns, frames);
}

Span outputs_of(const Window& window, Span runs) {
  const Index frames = kRun / window.stride;
  return {runs.begin * frames, min(runs.end * frames, window.output.frames)};
}

// Rows go by the first frame's offset within a run, then by run. The odd phase of one quartet so reads what
// the even phase of the next one does.
void convolve_runs(const Window& window, const Tile& tile, const Frames& x, const Panels& factors,
                   float* out) {
  const Index quartets = 2 / window.stride, rows = tile.frames.size() * x.joints;
  const Index c_in = x.columns, c_out = window.output.columns;
  const auto each_offset = [&](Index offsets, const auto& f) {
    for (Index run = 0; run < tile.frames.size(); ++run) {
      for (Index offset = 0; offset < offsets; ++offset) {
        f((tile.frames.begin + run) * kRun + offset, offset * rows + run * x.joints);
      }
    }
  };
  Scratch scratch;
  const AtPoints inputs(scratch, (quartets + 1) * rows, c_in), products(scratch, quartets * rows, c_out);
  float* const spare = take(scratch, max(c_in, c_out));
  clear(spare, c_in);
  each_offset(quartets + 1,
              [&](Index frame, Index row) { evaluate(x, frame - kTaps / 2, spare, inputs, row); });
  for (Index point = 0; point < kPoints; ++point) {
    Prefetch next;  // a point has too few rows to hide its factors' way from memory
    const Index done = min(2 * point + 2, kFactors);
    if (point < kInfinity)
      next.add_range(factors.data + done * factors.distance, min(2, kFactors - done) * factors.distance);
    multiply(left(inputs.at(point), rows).summed(), factors.tap(2 * point, 1), into(products.at(point)),
             {quartets * rows, c_out, c_in, 1, done - 2 * point});
  }
  each_offset(quartets, [&](Index frame, Index row) {
    interpolate(products, row, window, tile.body, frame, spare, out);
  });
}

}  // namespace

// In bfloat16 the sums would cost too much precision.
Index phase_factors_size(const Weight& weight) {
  if (Floating::kRounds || weight.taps != kTaps || min(weight.c_in, weight.c_out) < kWinogradChannels)
    return 0;
  return kFactors * ceil_div(weight.c_out, kPanel) * weight.c_in * kPanel;
}

void pack_phase_factors(const Weight& weight, Index threads, float* packed) {
  const Index size = phase_factors_size(weight) / kFactors;
  float* const factors = packed + Panels::size(weight);
  parallel(threads, [&](Index part) {
    const Span mine = share(size / kLanes, threads, part);
    for (Index at = mine.begin * kLanes; at < mine.end * kLanes; at += kLanes) {
      for (int factor = 0; factor < kFactors; ++factor) {
        Vector<kLanes> sum{};
        for (int tap = factor % 2; tap < kTaps; tap += 2) {
          sum += kScheme.taps[factor / 2][tap / 2] * load<Vector<kLanes>>(packed + tap * size + at);
        }
        store(factors + factor * size + at, sum);
      }
    }
  });
}

// A clip's last run is computed whole, and threads share no run.
bool suits_phases(const Batch& batch, const Window& window, const Weight& weight) {
  const Index runs = ceil_div(batch.frames, kRun);
  const bool fills = 4 * batch.frames >= 3 * runs * kRun && batch.bodies * runs >= batch.threads;
  return weight.packed && phase_factors_size(weight) && window.stride <= 2 && window.dilation == 1 && fills;
}

void phase_conv(const Batch& batch, const Window& window, const float* x, const Activation& before,
                const Weight& weight, const Activation& after, float* out, float* moments) {
  constexpr Index kRows = 96;  // of a product; a judgement, between filling tiles and staying in L2
  const Index limit = ceil_div(kRows * window.stride, 2 * batch.joints);
  const Panels factors{weight.packed + Panels::size(weight), weight.c_in,
                       phase_factors_size(weight) / kFactors};
  parallel(batch.threads, [&](Index part) {
    Scratch outer;
    Epilogue epilogue(outer, part, weight.c_out, after, out, moments);
    for (Tiles runs(batch, part, ceil_div(batch.frames, kRun), limit); runs.next();) {
      const Span span = outputs_of(window, runs->frames), sources = window.sources(span);
      const Region region = window.output.region(runs->body, span);
      const Tile next = runs.upcoming();
      Prefetch prefetch;
      prefetch.add(region, out, after.residual);
      prefetch.add(window.input.region(next.body, window.sources(outputs_of(window, next.frames))), x);
      Scratch scratch;
      const In input = activated(scratch, x, before, window.input.region(runs->body, sources));
      convolve_runs(window, *runs, {input, sources, batch.joints, weight.c_in}, factors, out);
      epilogue.finish(region, runs->weight);
    }
  });
}

}  // namespace astm::ASTM_ISA
