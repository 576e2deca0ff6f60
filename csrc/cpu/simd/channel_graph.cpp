// A body's graphs are one product for each subset: its pairs' relations times the expansion. They are built
// for a few channels at a time, and applied to all frames while they are in L2.
//
// A source is a joint and a subset, in this order, which makes `z` a matrix (frames * sources, channels).
#include "cpu/simd/lanes.h"
#include "cpu/simd/lanewise.h"
#include "cpu/simd/product.h"

namespace astm::ASTM_ISA {
namespace {

constexpr Index whole_vectors(Index channels) { return ceil_div(channels, kLanes) * kLanes; }

struct Sizes {
  Index joints, subsets, channels, depth;
  Index pairs = joints * joints, sources = joints * subsets;
  Index features = depth + 2;  // of a pair: tanh(p - q), then `base`, then the 1 that meets `graph_bias`
  Index padded = whole_vectors(channels);

  // The channels whose graphs are held at once. The limits are a judgement, to keep them in L2.
  Index held() const {
    constexpr Index kFloats = 1 << (kLanes > 8 ? 17 : 16), kMost = 64;
    const Index fitting = min(max(kFloats / (pairs * subsets) / kLanes, 1) * kLanes, kMost);
    return whole_vectors(even_piece(channels, fitting));
  }
};

// Calls `f(piece)` for `all`, cut evenly into pieces of at most `limit`.
template <class F>
void each_piece(Span all, Index limit, const F& f) {
  for (Span piece{0, all.begin}; piece.end < all.end;) {
    piece = {piece.end, piece.end + even_piece(all.end - piece.end, limit)};
    f(piece);
  }
}

// Calls `f(piece)` for pieces of `all` that have `size`, but for the last.
template <class F>
void each_step(Span all, Index size, const F& f) {
  for (Index first = all.begin; first < all.end; first += size) f(Span{first, min(first + size, all.end)});
}

// For each subset (features, padded): `expand` transposed, then ones, then `graph_bias`. The padding is 0.
In make_expansion(Scratch& scratch, const Sizes& sizes, const Topology& topology) {
  const Out all = take_matrix(scratch, sizes.subsets * sizes.features, sizes.padded);
  clear(all.data, sizes.subsets * sizes.features * all.stride);
  for (Index k = 0; k < sizes.subsets; ++k) {
    const Out rows = all.from(k * sizes.features);
    const In expand{topology.expand + k * sizes.channels * sizes.depth, sizes.depth};
    transpose(expand, sizes.channels, sizes.depth, rows);
    for (Index c = 0; c < sizes.channels; ++c) {
      *rows.at(sizes.depth, c) = 1;
      *rows.at(sizes.depth + 1, c) = topology.graph_bias[k * sizes.channels + c];
    }
  }
  return all;
}

// One thread's graphs, for one body and a few channels at a time.
class Graphs {
 public:
  Graphs(Scratch& scratch, const Sizes& sizes, const Topology& topology, In expansion)
      : sizes_(sizes),
        bias_(topology.embedding_bias),
        expansion_(expansion),
        relations_{take(scratch, sizes.subsets * sizes.pairs * sizes.features), sizes.features},
        held_(sizes.held()),
        graphs_(take(scratch, sizes.pairs * sizes.subsets * held_)) {
    each_pair([&](Index k, Index target, Index source, Index row) {
      *relations_.at(row, sizes.depth) = topology.base[k * sizes.pairs + source * sizes.joints + target];
      *relations_.at(row, sizes.depth + 1) = 1;
    });
  }

  // Calls `f(subset, target, source joint, row among the relations)`.
  template <class F>
  void each_pair(const F& f) const {
    for (Index k = 0, row = 0; k < sizes_.subsets; ++k) {
      for (Index target = 0; target < sizes_.joints; ++target) {
        for (Index source = 0; source < sizes_.joints; ++source) f(k, target, source, row++);
      }
    }
  }

  // `e` is the body's (joints, 2 * subsets * depth).
  void relate(In e) const {
    const Index depth = sizes_.depth, half = sizes_.subsets * depth;
    each_pair([&](Index k, Index target, Index source, Index row) {
      each_vector(depth, [&](auto v, Index i) {
        using V = decltype(v);
        const Index c = k * depth + i;
        const V p = load<V>(e.at(target, c)) + load<V>(bias_ + c);
        const V q = load<V>(e.at(source, half + c)) + load<V>(bias_ + half + c);
        store(relations_.at(row, i), tanh(p - q));
      });
    });
  }

  void build(Span channels) const {
    for (Index k = 0; k < sizes_.subsets; ++k) {
      multiply(left(relations(k)), right(expansion_.from(k * sizes_.features, channels.begin)),
               into(of_subset(k)), {sizes_.pairs, whole_vectors(channels.size()), sizes_.features});
    }
  }

  // (pairs, features)
  In relations(Index k) const { return relations_.from(k * sizes_.pairs); }
  // (pairs, held channels)
  Out of_subset(Index k) const { return {graphs_ + k * held_, sizes_.subsets * held_}; }
  // (targets, sources), for the vector of channels that starts this far into the held ones.
  Lanewise<float> of_channels(Index first) const { return {graphs_ + first, sizes_.sources * held_, held_}; }

 private:
  const Sizes& sizes_;
  const float* bias_;
  In expansion_;
  Out relations_;
  Index held_;
  float* graphs_;
};

// One vector of channels of `z + value_bias`, side by side in `to`: in `z` they share a few cache sets.
// Returns (sources, frames).
Lanewise<float> pack_values(const Sizes& sizes, In z, const float* bias, Index frames, Span channels,
                            float* to) {
  const Index subsets = sizes.subsets, rows = frames * sizes.sources;
  if (channels.size() < kLanes) clear(to, rows * kLanes);
  each_lanes(channels.size(), [=](auto lanes, Index lane) {
    const In from = z.from(0, channels.begin + lane);
    for (Index k = 0; k < subsets; ++k) {
      const auto shift = lanes.load(bias + k * sizes.channels + channels.begin + lane);
#pragma GCC unroll 4
      for (Index row = k; row < rows; row += subsets)
        lanes.store(to + row * kLanes + lane, lanes.load(from.at(row)) + shift);
    }
  });
  return {to, kLanes, sizes.sources * kLanes};
}

// `to = a b` for `count` channels, where `to` has `rows` for each frame. Part of a vector goes through
// `spare`.
void mix(Lanewise<const float> a, Lanewise<const float> b, Index rows, Index frames, Index depth, Index count,
         Out to, float* spare, In ahead) {
  const Out whole = count == kLanes ? to : Out{spare, kLanes};
  multiply_lanewise(a, b, {whole.data, whole.stride, rows * whole.stride}, rows, frames, depth, false, ahead);
  if (count < kLanes) copy_rows(whole, frames * rows, count, to);
}

// The frames whose values stay in L1 while the graphs pass by, and those that a pass over the graphs'
// gradient adds up.
constexpr Index kMixedFrames = kLanewiseColumns * (kLanes > 8 ? 1 : 2), kSummedFrames = 16;

// One thread's sums over its bodies.
struct Sums {
  float *base, *embedding_bias, *value_bias;
  Out expansion;
};

// One thread's backward pass. The graphs of some channels give `dz`, and then their gradient takes their
// place.
class Backward {
 public:
  Backward(Scratch& scratch, const Sizes& sizes, const Topology& topology, In expansion, const Gradient& grad,
           Index frames, const Sums& sums)
      : sizes_(sizes),
        value_bias_(topology.value_bias),
        grad_(grad),
        output_{frames, sizes.joints, sizes.channels},
        sums_(sums),
        graphs_(scratch, sizes, topology, expansion),
        turned_(take_matrix(scratch, sizes.subsets * sizes.padded, sizes.features)),
        drelations_(take_matrix(scratch, sizes.subsets * sizes.pairs, whole_vectors(sizes.depth + 1))),
        dy_{take(scratch, kSummedFrames * sizes.joints * (sizes.held() + kLanes)), sizes.held() + kLanes},
        values_(take(scratch, kSummedFrames * sizes.sources * kLanes)) {
    for (Index k = 0; k < sizes.subsets; ++k) {
      transpose(expansion.from(k * sizes.features), sizes.features, sizes.padded,
                turned_.from(k * sizes.padded));
    }
  }

  // The tensors are those of one body.
  void run(const Tile& body, In z, In e, Out dz, Out de) const {
    graphs_.relate(e);
    each_step({0, sizes_.channels}, sizes_.held(), [&](Span channels) {
      graphs_.build(channels);
      value_gradient(body, channels, dz);
      graph_gradient(body, channels, z);
      through_expansion(channels);
    });
    through_relations(de);
  }

 private:
  void load_dy(const Tile& body, Span frames, Span channels) const {
    const Region region = output_.channels(channels.begin, channels.size()).region(body.body, frames);
    apply_gradient(grad_, body.weight, region, dy_);
    clear_rows(region.rows, whole_vectors(region.columns) - region.columns, dy_.from(0, region.columns));
  }

  // (targets, frames)
  Lanewise<float> dy_of(Index column) const {
    return {dy_.at(0, column), dy_.stride, sizes_.joints * dy_.stride};
  }

  void value_gradient(const Tile& body, Span channels, Out dz) const {
    const Index sources = sizes_.sources, subsets = sizes_.subsets;
    each_piece({0, output_.frames}, kMixedFrames, [&](Span frames) {
      load_dy(body, frames, channels);
      const Index rows = frames.size() * sources;
      each_step(channels, kLanes, [&](Span some) {
        const Index column = some.begin - channels.begin;
        const Out to = dz.from(frames.begin * sources, some.begin);
        mix(graphs_.of_channels(column).transposed(), dy_of(column), sources, frames.size(), sizes_.joints,
            some.size(), to, values_, to.from(rows));
      });
      for (Index k = 0; k < subsets; ++k) {
        const In written{dz.at(frames.begin * sources + k, channels.begin), subsets * dz.stride};
        each_strip(rows / subsets, channels.size(), [&](auto sum, Index c, Index first, Index end) {
          for (Index row = first; row < end; ++row) sum += load<decltype(sum)>(written.at(row, c));
          add_to(sums_.value_bias + k * sizes_.channels + channels.begin + c, sum);
        });
      }
    });
  }

  void graph_gradient(const Tile& body, Span channels, In z) const {
    each_piece({0, output_.frames}, kSummedFrames, [&](Span frames) {
      load_dy(body, frames, channels);
      const In now = z.from(frames.begin * sizes_.sources), next = z.from(frames.end * sizes_.sources);
      each_step(channels, kLanes, [&](Span some) {
        const Index column = some.begin - channels.begin;
        const In ahead = some.end < channels.end ? now.from(0, some.end) : next.from(0, channels.begin);
        multiply_lanewise(pack_values(sizes_, now, value_bias_, frames.size(), some, values_),
                          dy_of(column).transposed(), graphs_.of_channels(column).transposed(),
                          sizes_.sources, sizes_.joints, frames.size(), frames.begin > 0, ahead);
      });
    });
  }

  void through_expansion(Span channels) const {
    for (Index k = 0; k < sizes_.subsets; ++k) {
      const In dgraph = graphs_.of_subset(k);
      multiply(transposed(graphs_.relations(k)), right(dgraph),
               into(sums_.expansion.from(k * sizes_.features, channels.begin), true),
               {sizes_.features, channels.size(), sizes_.pairs});
      multiply(left(dgraph), right(turned_.from(k * sizes_.padded + channels.begin)),
               into(drelations_.from(k * sizes_.pairs), channels.begin > 0),
               {sizes_.pairs, sizes_.depth + 1, channels.size()});
    }
  }

  void through_relations(Out de) const {
    const Index depth = sizes_.depth, half = sizes_.subsets * depth;
    const In relations = graphs_.relations(0);
    clear_rows(sizes_.joints, 2 * half, de);
    graphs_.each_pair([&](Index k, Index target, Index source, Index row) {
      sums_.base[k * sizes_.pairs + source * sizes_.joints + target] += *drelations_.at(row, depth);
      each_vector(depth, [&](auto v, Index i) {
        using V = decltype(v);
        const V relation = load<V>(relations.at(row, i));
        const V ddifference = load<V>(drelations_.at(row, i)) * (1.f - relation * relation);
        add_to(de.at(target, k * depth + i), ddifference);
        add_to(de.at(source, half + k * depth + i), -ddifference);
      });
    });
    each_vector(2 * half, [&](auto sum, Index c) {
      for (Index joint = 0; joint < sizes_.joints; ++joint) sum += load<decltype(sum)>(de.at(joint, c));
      add_to(sums_.embedding_bias + c, sum);
    });
  }

  const Sizes& sizes_;
  const float* value_bias_;
  const Gradient& grad_;
  Slice output_;
  Sums sums_;
  Graphs graphs_;
  Out turned_;  // the expansion, transposed
  Out drelations_, dy_;
  float* values_;
};

}  // namespace

// A unit of work is a joint.
void frame_mean(Batch batch, Index channels, const float* x, float* out) {
  const Index frame = batch.joints * channels;
  parallel(batch.threads, [&](Index part) {
    for (Tiles joints(batch, part, batch.joints, batch.joints); joints.next();) {
      const Index first = joints->frames.begin * channels, columns = joints->frames.size() * channels;
      const In from{x + joints->body * batch.frames * frame + first, frame};
      float* mean = out + joints->body * frame + first;
      clear(mean, columns);
      each_step({0, batch.frames}, 4, [&](Span frames) {
        each_vector(columns, [&](auto sum, Index c) {
          for (Index t = frames.begin; t < frames.end; ++t) sum += load<decltype(sum)>(from.at(t, c));
          add_to(mean + c, sum * (1.f / batch.frames));
        });
      });
    }
  });
}

void channel_graph(Batch batch, const float* z, const float* e, Topology topology, Activation after,
                   float* out, float* moments) {
  const Sizes sizes{batch.joints, topology.subsets, topology.channels, topology.depth};
  const Slice input{batch.frames, sizes.sources, sizes.channels};
  const Slice output{batch.frames, sizes.joints, sizes.channels};
  const Slice embeddings{1, sizes.joints, 2 * sizes.subsets * sizes.depth};
  Scratch shared;
  const In expansion = make_expansion(shared, sizes, topology);
  parallel(batch.threads, [&](Index part) {
    Scratch scratch;
    const Graphs graphs(scratch, sizes, topology, expansion);
    float* const packed = take(scratch, kMixedFrames * sizes.sources * kLanes);
    float* const spare = take(scratch, kMixedFrames * sizes.joints * kLanes);
    Epilogue epilogue(scratch, part, sizes.channels, after, out, moments);
    for (Tiles tiles(batch, part, batch.frames, batch.frames); tiles.next();) {
      graphs.relate(embeddings.region(tiles->body, {0, 1}).of(e));
      each_step({0, sizes.channels}, sizes.held(), [&](Span channels) {
        graphs.build(channels);
        each_piece(tiles->frames, kMixedFrames, [&](Span frames) {
          const Region from = input.region(tiles->body, frames), to = output.region(tiles->body, frames);
          each_step(channels, kLanes, [&](Span some) {
            const auto values =
                pack_values(sizes, from.of(z), topology.value_bias, frames.size(), some, packed);
            mix(graphs.of_channels(some.begin - channels.begin), values, sizes.joints, frames.size(),
                sizes.sources, some.size(), to.of(out).from(0, some.begin), spare,
                from.of(z).from(from.rows, some.begin));
          });
          if (channels.end == sizes.channels) epilogue.finish(to, tiles->weight);
        });
      });
    }
  });
}

// A unit of work is a body, since every frame and channel adds to its `de`.
void channel_graph_backward(Batch batch, Gradient grad, const float* z, const float* e, Topology topology,
                            float* dz, float* de, TopologyGradient dtopology) {
  const Sizes sizes{batch.joints, topology.subsets, topology.channels, topology.depth};
  const Slice input{batch.frames, sizes.sources, sizes.channels};
  const Slice embeddings{1, sizes.joints, 2 * sizes.subsets * sizes.depth};
  const Index subsets = sizes.subsets, channels = sizes.channels, depth = sizes.depth;
  Scratch shared;
  const In expansion = make_expansion(shared, sizes, topology);
  const Partials<float> dbase(shared, batch.threads, subsets * sizes.pairs);
  const Partials<float> dembedding_bias(shared, batch.threads, embeddings.width);
  const Partials<float> dvalue_bias(shared, batch.threads, subsets * channels);
  const Partials<float> dexpansion(shared, batch.threads, subsets * sizes.features * channels);
  parallel(batch.threads, [&](Index part) {
    Scratch scratch;
    const Sums sums{dbase.cleared(part), dembedding_bias.cleared(part), dvalue_bias.cleared(part),
                    Out{dexpansion.cleared(part), channels}};
    const Backward backward(scratch, sizes, topology, expansion, grad, batch.frames, sums);
    for (Tiles bodies(batch, part, 1, 1); bodies.next();) {
      const Region values = input.region(bodies->body, {0, batch.frames}), means = embeddings.region(*bodies);
      backward.run(*bodies, values.of(z), means.of(e), values.of(dz), means.of(de));
    }
  });
  dbase.write(dtopology.base);
  dembedding_bias.write(dtopology.embedding_bias);
  dvalue_bias.write(dtopology.value_bias);
  const Out totals{take(shared, subsets * sizes.features * channels), channels};
  dexpansion.write(totals.data);
  for (Index k = 0; k < subsets; ++k) {
    const In rows = totals.from(k * sizes.features);
    transpose(rows, depth, channels, {dtopology.expand + k * channels * depth, depth});
    copy_rows(rows.from(depth + 1), 1, channels, {dtopology.graph_bias + k * channels, channels});
  }
}

}  // namespace astm::ASTM_ISA
