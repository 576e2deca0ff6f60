// out = sum over k of (G_k' x) W_k'. A tile's joints are mixed by one subset's graph into scratch memory,
// which then meets that subset's weight.
#include "cpu/simd/blocks.h"
#include "cpu/simd/int8.h"

namespace astm::ASTM_ISA {
namespace {

// The frames that a tile shares with a segment.
struct Piece {
  Index segment, row, frames;  // `row` counts from the tile's first
  bool opens_segment;
};

struct Graphs {
  const float* data;
  Index subsets, segments, frames, joints, side = padded_joints(joints);

  Index offset(Index body, Index subset, Index segment) const {
    return ((body * subsets + subset) * segments + segment) * side * side;
  }
  In of(Index body, Index subset, Index segment) const {
    return {data + offset(body, subset, segment), side};
  }

  template <class F>
  void each_piece(const Tile& tile, const F& f) const {
    for (Index frame = tile.frames.begin; frame < tile.frames.end;) {
      const Index segment = ((frame + 1) * segments - 1) / frames;
      const Span whole = share(frames, segments, segment), piece = whole.within(tile.frames);
      f(Piece{segment, (frame - tile.frames.begin) * joints, piece.size(), frame == whole.begin});
      frame = piece.end;
    }
  }

  // to[t, v] = sum over u of from[t, u] * graph[u, v]. The frames of `to` are its batch.
  void mix(const Tile& tile, Index subset, PairedIn from, Index channels, Result to) const {
    each_piece(tile, [&](const Piece& piece) {
      const Index frame = piece.row / joints;
      Result rest = to;
      rest.data += frame * to.batch;
      multiply(transposed(of(tile.body, subset, piece.segment)),
               right(from.from(frame * elements(joints)), elements(joints)), rest,
               {joints, channels, joints, piece.frames});
    });
  }
};

// A tile of the result. Rounded to bfloat16, all subsets' mixed joints fit the cache and share one product.
void aggregate(const Graphs& graphs, const Tile& tile, PairedIn x, const Weight& weight, const Panels& panels,
               Out out) {
  const Index rows = tile.frames.size() * graphs.joints, together = Floating::kRounds ? graphs.subsets : 1;
  Scratch scratch;
  const RoundedOut mixed = take_rounded(scratch, together * rows, weight.c_in);
  for (Index first = 0; first < graphs.subsets; first += together) {
    for (Index k = 0; k < together; ++k) {
      graphs.mix(tile, first + k, x, weight.c_in, into_rounded(mixed.from(k * rows), graphs.joints));
    }
    multiply(left(mixed, rows).summed(), panels.tap(first, 1), into(out, first > 0),
             {rows, weight.c_out, weight.c_in, 1, together});
  }
}

// The same for a split weight.
void aggregate_split(const Graphs& graphs, const Tile& tile, PairedIn x, const Weight& weight,
                     const Panels& panels, Out out) {
  const Index rows = tile.frames.size() * graphs.joints;
  Scratch scratch;
  const Out mixed = take_matrix(scratch, rows, weight.c_in);
  const Blocks in_blocks(scratch, true, Role::kInput, rows, weight.c_in);
  const Blocks out_blocks(scratch, true, Role::kOutput, rows, weight.c_out);
  for (Index k = 0; k < graphs.subsets; ++k) {
    graphs.mix(tile, k, x, weight.c_in, into(mixed, false, graphs.joints));
    in_blocks.spread(mixed);
    multiply(in_blocks, panels, k, out_blocks, k > 0);
  }
  out_blocks.gather(out);
}

// The same for a weight in eight bits. A few frames at a time are mixed in float32, and quantised while they
// are in L1.
void aggregate_int8(const Graphs& graphs, const Tile& tile, PairedIn x, const Weight& weight, const Panels&,
                    Out out) {
  constexpr Index kFloats = 6144;  // half of L1
  const Index joints = graphs.joints, subsets = graphs.subsets, rows = tile.frames.size() * joints;
  const Index step = max(kFloats / (subsets * joints * weight.c_in), 1);
  Scratch scratch;
  const QuantisedOut bytes = take_quantised(scratch, subsets * rows, weight.c_in);
  const Out mixed = take_matrix(scratch, subsets * step * joints, weight.c_in);
  for (Index frame = tile.frames.begin; frame < tile.frames.end; frame += step) {
    const Tile some{tile.body, Span{frame, frame + step}.within(tile.frames), tile.weight};
    const Index first = (frame - tile.frames.begin) * joints, count = some.frames.size() * joints;
    for (Index k = 0; k < subsets; ++k) {
      graphs.mix(some, k, x.from(first), weight.c_in, into(mixed.from(k * count), false, joints));
    }
    quantise(mixed, count, weight.c_in, subsets, kByteSteps, bytes.from(first), rows);
  }
  multiply(left(bytes, rows).summed(), Int8Panels(weight).tap(0, 1), into(out),
           {rows, weight.c_out, weight.c_in, 1, subsets});
}

// The gradient of the graphs. The thread that opens a segment owns it. A thread that starts in the middle of
// one sums its share apart, and these shares are added at the end, in order.
class GraphGradient {
 public:
  GraphGradient(Scratch& scratch, const Batch& batch, const Graphs& graphs, float* dgraph)
      : batch_(batch),
        graphs_(graphs),
        dgraph_(dgraph),
        size_(graphs.side * graphs.side),
        shares_(scratch, batch.threads, graphs.subsets * size_),
        shared_segment_(take<Index>(scratch, batch.threads)) {
    clear_skipped(batch, dgraph, graphs.offset(1, 0, 0));
  }

  void begin(Index part) const {
    shared_segment_[part] = kNotStarted;
    shares_.cleared(part);
  }

  // Adds `piece_sum`, which is transposed.
  void add(Index part, Index body, Index subset, const Piece& piece, In piece_sum) const {
    const Index segment = graphs_.offset(body, 0, piece.segment);
    Index& shared = shared_segment_[part];
    if (shared == kNotStarted) shared = piece.opens_segment ? kNone : segment;
    float* to = segment == shared ? shares_.of(part) + subset * size_
                                  : dgraph_ + graphs_.offset(body, subset, piece.segment);
    if (piece.opens_segment) {
      clear(to, size_);
      return transpose(piece_sum, graphs_.joints, graphs_.joints, {to, graphs_.side});
    }
    for (Index u = 0; u < graphs_.joints; ++u) {
      for (Index v = 0; v < graphs_.joints; ++v) to[u * graphs_.side + v] += *piece_sum.at(v, u);
    }
  }

  void add_shares() const {
    for (Index part = 0; part < batch_.threads; ++part) {
      for (Index subset = 0; shared_segment_[part] >= 0 && subset < graphs_.subsets; ++subset) {
        float* to = dgraph_ + shared_segment_[part] + graphs_.offset(0, subset, 0);
        for (Index i = 0; i < size_; ++i) to[i] += shares_.of(part)[subset * size_ + i];
      }
    }
  }

 private:
  static constexpr Index kNotStarted = -2, kNone = -1;

  const Batch& batch_;
  const Graphs& graphs_;
  float* dgraph_;
  Index size_;
  Partials<float> shares_;
  Index* shared_segment_;  // for each part, the offset of the segment that it starts within
};

// Adds the `size` values of `bias` to each frame.
void add_to_frames(const float* bias, Index size, Index frames, float* to) {
  for (Index t = 0; t < frames; ++t, to += size) {
    each_vector(size, [&](auto v, Index i) { add_to(to + i, load<decltype(v)>(bias + i)); });
  }
}

}  // namespace

void graph_aggregate(Batch batch, const float* x, const float* graph, Index segments, Weight weight,
                     const float* joint_bias, Activation after, float* out, float* moments) {
  const Index c_in = weight.c_in, c_out = weight.c_out, limit = tile_frames(batch.joints, max(c_in, c_out));
  const Graphs graphs{graph, weight.taps, segments, batch.frames, batch.joints};
  const Slice input{batch.frames, batch.joints, c_in}, output{batch.frames, batch.joints, c_out};
  Scratch shared;
  const bool split = splits_forward(batch, weight);
  const Panels panels = forward_blocks(shared, split, weight, batch.threads);
  const auto aggregate_tile = is_int8(weight) ? aggregate_int8 : split ? aggregate_split : aggregate;
  parallel(batch.threads, [&](Index part) {
    Scratch scratch;
    Epilogue epilogue(scratch, part, c_out, after, out, moments);
    for (Tiles tiles(batch, part, batch.frames, limit); tiles.next();) {
      const Region region = output.region(*tiles);
      const Tile next = tiles.upcoming();
      Prefetch prefetch;
      prefetch.add(region, after.residual);
      prefetch.add(input.region(next), x);
      prefetch.add(output.region(next), out);
      Scratch of_tile;
      const PairedIn rows =
          paired(of_tile, input.region(*tiles).of(x), tiles->frames.size(), batch.joints, c_in);
      aggregate_tile(graphs, *tiles, rows, weight, panels, region.of(out));
      if (joint_bias)
        add_to_frames(joint_bias, batch.joints * c_out, tiles->frames.size(), region.of(out).data);
      epilogue.finish(region, tiles->weight);
    }
  });
}

// With q = dy W_k, the gradient of the mixed joints: dx += G_k q, dG_k = sum over t of x q', and
// dW_k = dy' (G_k' x).
void graph_aggregate_backward(Batch batch, Gradient grad, const float* x, const float* graph, Index segments,
                              Weight weight, float* dx, float* dgraph, float* dweight) {
  const Index c_in = weight.c_in, c_out = weight.c_out, joints = batch.joints;
  const Index limit = tile_frames(joints, max(c_in, c_out));
  const Graphs graphs{graph, weight.taps, segments, batch.frames, joints};
  const Slice input{batch.frames, joints, c_in}, output{batch.frames, joints, c_out};
  Scratch shared;
  const bool split = splits_backward(batch, weight);
  const Panels panels = backward_blocks(shared, split, weight, batch.threads);
  const Partials<float> dweights(shared, batch.threads, dweight ? weight.taps * c_out * c_in : 0);
  const GraphGradient dgraphs(shared, batch, graphs, dgraph);
  parallel(batch.threads, [&](Index part) {
    Scratch scratch;
    const RoundedOut q = take_rounded(scratch, limit * joints, c_in);
    const Index depth = elements(c_in), paired_joints = elements(joints);
    const auto x_by_channel = take_matrix<Element>(scratch, limit * depth, graphs.side);
    const Out piece_sum = take_matrix(scratch, joints, graphs.side);
    clear(x_by_channel.data, limit * depth * x_by_channel.stride);
    const WeightGradient my_dweight(scratch, split, weight, dweights.of(part));
    dgraphs.begin(part);
    for (Tiles tiles(batch, part, batch.frames, limit); tiles.next();) {
      const Tile& tile = *tiles;
      const Region region = input.region(tile);
      const Tile next = tiles.upcoming();
      Prefetch prefetch;
      prefetch.add(output.region(next), grad.grad, grad.raw);
      prefetch.add(input.region(next), x, dx);
      const Index frames = tile.frames.size();
      Scratch of_tile;
      const Operand dy = gradient_operand(of_tile, grad, tile.weight, output.region(tile), joints);
      for (Index t = 0; t < frames; ++t) {
        transpose_paired(region.of(x).from(t * joints), joints, c_in, x_by_channel.from(t * depth));
      }
      const Blocks dy_blocks(of_tile, split, Role::kOutput, region.rows, c_out);
      const Blocks q_blocks(of_tile, split, Role::kInput, region.rows, c_in);
      if (split) dy_blocks.spread(as_floats(dy.rows));
      for (Index k = 0; k < graphs.subsets; ++k) {
        if (split) {
          multiply(dy_blocks, panels, k, q_blocks, false);
          q_blocks.gather(as_floats(q));
        } else {
          multiply(left(dy.rows), panels.tap(k), into_rounded(q), {region.rows, c_in, c_out});
        }
        Scratch of_subset;
        const PairedIn q_pairs = paired(of_subset, q, frames, joints, c_in);
        graphs.each_piece(tile, [&](const Piece& piece) {
          multiply(left(graphs.of(tile.body, k, piece.segment)),
                   right(q_pairs.from(piece.row / joints * paired_joints), paired_joints),
                   into(region.of(dx).from(piece.row), k > 0, joints), {joints, c_in, joints, piece.frames});
          multiply(left(q.from(piece.row), joints).summed(),
                   right(x_by_channel.from(piece.row / joints * depth), depth).summed(), into(piece_sum),
                   {joints, graphs.side, c_in, 1, piece.frames});
          dgraphs.add(part, tile.body, k, piece, piece_sum);
        });
      }
      if (!dweight) continue;
      const PairedIn x_pairs = paired(of_tile, region.of(x), frames, joints, c_in);
      for (Index k = 0; k < graphs.subsets; ++k) {
        graphs.mix(tile, k, x_pairs, c_in, into_rounded(q, joints));  // q is free again
        if (split) {
          q_blocks.spread(as_floats(q));
          my_dweight.add(dy_blocks, q_blocks, k);
        } else {
          Scratch of_subset;
          my_dweight.add(dy.pairs, paired(of_subset, q, frames, joints, c_in), frames * padded_depth(joints),
                         k);
        }
      }
    }
  });
  dweights.write(dweight);
  dgraphs.add_shares();
}

}  // namespace astm::ASTM_ISA
