// A segment's scores are one product: each joint's features in all its frames form a row of `left` and of
// `right`, and S = left right'.
#include "cpu/simd/product.h"
#include "cpu/simd/rows.h"

namespace astm::ASTM_ISA {
namespace {

// One thread's `left` and `right`, for a few frames of one body and subset at a time.
class Features {
 public:
  Features(Scratch& scratch, const Batch& batch, const float* e, const Similarity& similarity)
      : e_(e),
        similarity_(similarity),
        depth_(similarity.depth),
        embeddings_{batch.frames, batch.joints, similarity.subsets * depth_ * (similarity.metric ? 1 : 2)},
        limit_(max(1, kRowLength / depth_)),
        left_(take(scratch, batch.joints * longest_row())),
        right_(take(scratch, batch.joints * longest_row())),
        metric_transposed_(take(scratch, depth_ * depth_)) {}

  Index longest_row() const { return limit_ * depth_; }

  // The factor on a segment's scores, apart from the caller's.
  float normaliser(Span segment) const {
    return 1 / (similarity_.metric ? __builtin_sqrtf(segment.size()) : segment.size());
  }

  // Calls `f(frames, left, right)`. Both are (joints, frames * depth), without padding.
  template <class F>
  void each_chunk(Index body, Index subset, Span segment, const F& f) {
    if (similarity_.metric) transpose(metric(subset), depth_, depth_, {metric_transposed_, depth_});
    for (Span frames{0, segment.begin}; frames.end < segment.end;) {
      frames = {frames.end, frames.end + even_piece(segment.end - frames.end, limit_)};
      const Out left{left_, frames.size() * depth_}, right{right_, left.stride};
      if (similarity_.metric) {
        fill_motion(body, subset, frames, left);
        multiply(ASTM_ISA::left(by_frame(left)), ASTM_ISA::right(In{metric_transposed_, depth_}),
                 into(by_frame(right)), {embeddings_.joints * frames.size(), depth_, depth_});
      } else {
        fill_biased(body, subset, frames, left);
        fill_biased(body, similarity_.subsets + subset, frames, right);
      }
      f(frames, left, right);
    }
  }

  // Turns the gradients of the current chunk into those of `e` and of the metric or bias. A subset's chunks
  // must come in order. Overwrites `dleft`.
  void backward(Index body, Index subset, Span frames, Out dleft, Out dright, float* de,
                float* dsimilarity) const {
    if (!similarity_.metric) {
      biased_backward(body, subset, frames, dleft, de, dsimilarity);
      return biased_backward(body, similarity_.subsets + subset, frames, dright, de, dsimilarity);
    }
    const Index rows = embeddings_.joints * frames.size();
    const Out motion{left_, dleft.stride}, dmetric{dsimilarity + subset * depth_ * depth_, depth_};
    multiply(transposed(by_frame(dright)), right(by_frame(motion)), into(dmetric, true),
             {depth_, depth_, rows});
    multiply(left(by_frame(dright)), right(metric(subset)), into(by_frame(dleft), true),
             {rows, depth_, depth_});
    if (frames.begin == 0) clear_rows(embeddings_.joints, depth_, frame_of(de, body, subset, 0));
    for (Index t = frames.begin; t < min(frames.end, embeddings_.frames - 1); ++t) {
      const Out now = frame_of(de, body, subset, t), next = frame_of(de, body, subset, t + 1);
      each_joint(frames, t, [=](auto lanes, Index joint, Index c, Index at) {
        const auto m = lanes.load(motion.data + at);
        const auto ddifference = lanes.load(dleft.data + at) * (1.f - m * m);
        lanes.add_to(now.at(joint, c), -ddifference);
        lanes.store(next.at(joint, c), ddifference);
      });
    }
  }

 private:
  static constexpr Index kRowLength = 128;  // the depth of one product over several frames; a judgement

  In metric(Index subset) const { return {similarity_.metric + subset * depth_ * depth_, depth_}; }

  // The same memory as (joints * frames, depth).
  Out by_frame(Out features) const { return {features.data, depth_}; }

  // The (joints, depth) embeddings of one frame and group of channels.
  template <class T>
  Strided<T> frame_of(T* tensor, Index body, Index group, Index t) const {
    return embeddings_.channels(group * depth_, depth_).region(body, {t, t + 1}).of(tensor);
  }

  // Calls `f(lanes, joint, channel, offset among the features)` for frame t of a chunk.
  template <class F>
  void each_joint(Span frames, Index t, const F& f) const {
    const Index joints = embeddings_.joints, stride = frames.size() * depth_;
    const Index first = (t - frames.begin) * depth_;
    each_lanes(depth_, [&](auto lanes, Index c) {
      for (Index joint = 0; joint < joints; ++joint) f(lanes, joint, c, first + joint * stride + c);
    });
  }

  void fill_motion(Index body, Index subset, Span frames, Out to) const {
    const bool ragged = depth_ % kLanes != 0;  // then a second pass takes tanh in whole vectors
    for (Index t = frames.begin; t < frames.end; ++t) {
      const In now = frame_of(e_, body, subset, t);
      const In next = frame_of(e_, body, subset, min(t + 1, embeddings_.frames - 1));
      each_joint(frames, t, [=](auto lanes, Index joint, Index c, Index at) {
        const auto difference = lanes.load(next.at(joint, c)) - lanes.load(now.at(joint, c));
        lanes.store(to.data + at, ragged ? difference : tanh(difference));
      });
    }
    if (!ragged) return;
    each_lanes(embeddings_.joints * to.stride,
               [=](auto lanes, Index i) { lanes.store(to.data + i, tanh(lanes.load(to.data + i))); });
  }

  void fill_biased(Index body, Index group, Span frames, Out to) const {
    const float* bias = similarity_.bias + group * depth_;
    for (Index t = frames.begin; t < frames.end; ++t) {
      const In from = frame_of(e_, body, group, t);
      each_joint(frames, t, [=](auto lanes, Index joint, Index c, Index at) {
        lanes.store(to.data + at, lanes.load(from.at(joint, c)) + lanes.load(bias + c));
      });
    }
  }

  void biased_backward(Index body, Index group, Span frames, Out grad, float* de, float* dbias) const {
    for (Index t = frames.begin; t < frames.end; ++t) {
      copy_rows(grad.from(0, (t - frames.begin) * depth_), embeddings_.joints, depth_,
                frame_of(de, body, group, t));
    }
    each_vector(depth_, [&](auto sum, Index c) {
      for (Index row = 0; row < embeddings_.joints * frames.size(); ++row) {
        sum += load<decltype(sum)>(by_frame(grad).at(row, c));
      }
      add_to(dbias + group * depth_ + c, sum);
    });
  }

  const float* e_;
  const Similarity& similarity_;
  Index depth_;
  Slice embeddings_;
  Index limit_;
  float *left_, *right_, *metric_transposed_;
};

// Overwrites the scores.
void softmax_and_fuse(Out scores, Index joints, float scale, In base, float alpha, Out graph, Out attention) {
  each_lanes(joints, [=](auto lanes, Index v) {
    using V = decltype(lanes.zero());
    V total{}, largest = splat<V>(-__builtin_inff());
    for (Index u = 0; u < joints; ++u) {
      const V score = lanes.load(scores.at(u, v)) * scale;
      lanes.store(scores.at(u, v), score);
      largest = score > largest ? score : largest;
    }
    for (Index u = 0; u < joints; ++u) {
      const V power = exp_of_negative(lanes.load(scores.at(u, v)) - largest);
      lanes.store(scores.at(u, v), power);
      total += power;
    }
    for (Index u = 0; u < joints; ++u) {
      const V share = lanes.load(scores.at(u, v)) / total;
      lanes.store(attention.at(u, v), share);
      lanes.store(graph.at(u, v), lanes.load(base.at(u, v)) + alpha * share);
    }
  });
}

// `factor` is alpha times the scores' scale. `dalpha` has a sum for each column.
void softmax_backward(In dgraph, In attention, Index joints, float factor, Out dscores, Out dbase,
                      float* dalpha) {
  each_lanes(joints, [=](auto lanes, Index v) {
    using V = decltype(lanes.zero());
    V mean{};
    for (Index u = 0; u < joints; ++u) mean += lanes.load(dgraph.at(u, v)) * lanes.load(attention.at(u, v));
    lanes.add_to(dalpha + v, mean);
    for (Index u = 0; u < joints; ++u) {
      const V grad = lanes.load(dgraph.at(u, v));
      lanes.add_to(dbase.at(u, v), grad);
      lanes.store(dscores.at(u, v), factor * lanes.load(attention.at(u, v)) * (grad - mean));
    }
  });
}

}  // namespace

// A unit of work is one graph. Those of a segment follow each other, since they read the same rows.
void adaptive_graph(Batch batch, const float* e, Similarity similarity, float scale, const float* base,
                    const float* alpha, float* graph, float* attention) {
  const Index joints = batch.joints, side = padded_joints(joints), size = side * side;
  const Index subsets = similarity.subsets, segments = similarity.segments;
  clear_skipped(batch, graph, subsets * segments * size);
  clear_skipped(batch, attention, subsets * segments * size);
  parallel(batch.threads, [&](Index part) {
    Scratch scratch;
    Features features(scratch, batch, e, similarity);
    const Out scores = take_matrix(scratch, joints, side);
    const auto by_joint = take_matrix<Element>(scratch, elements(features.longest_row()), side);
    clear(by_joint.data, elements(features.longest_row()) * by_joint.stride);
    for (Tiles units(batch, part, segments * subsets, 1); units.next();) {
      const Index k = units->frames.begin % subsets, index = units->frames.begin / subsets;
      const Span segment = share(batch.frames, segments, index);
      features.each_chunk(units->body, k, segment, [&](Span frames, In sources, In targets) {
        transpose_paired(targets, joints, targets.stride, by_joint);
        multiply(left(sources), right(by_joint), into(scores, frames.begin > segment.begin),
                 {joints, side, sources.stride});
      });
      const Index offset = ((units->body * subsets + k) * segments + index) * size;
      clear(graph + offset, size);
      clear(attention + offset, size);
      softmax_and_fuse(scores, joints, scale * features.normaliser(segment),
                       {base + k * joints * joints, joints}, alpha[k], {graph + offset, side},
                       {attention + offset, side});
    }
  });
}

// A unit of work is one subset of a body, since a difference of frames reaches into the next segment.
void adaptive_graph_backward(Batch batch, const float* dgraph, const float* e, Similarity similarity,
                             float scale, const float* alpha, const float* attention, float* de,
                             float* dsimilarity, float* dbase, float* dalpha) {
  const Index joints = batch.joints, side = padded_joints(joints);
  const Index subsets = similarity.subsets, segments = similarity.segments, depth = similarity.depth;
  Scratch shared;
  const Partials<float> dsimilarities(shared, batch.threads,
                                      subsets * depth * (similarity.metric ? depth : 2));
  const Partials<float> dbases(shared, batch.threads, subsets * joints * joints);
  const Partials<float> dalphas(shared, batch.threads, subsets * joints);
  parallel(batch.threads, [&](Index part) {
    Scratch scratch;
    Features features(scratch, batch, e, similarity);
    const Out dscores = take_matrix(scratch, joints, side);
    float* const buffers = take(scratch, 2 * joints * features.longest_row());
    float *my_dsimilarity = dsimilarities.cleared(part), *my_dbase = dbases.cleared(part);
    float* my_dalpha = dalphas.cleared(part);
    for (Tiles units(batch, part, subsets, 1); units.next();) {
      const Index body = units->body, k = units->frames.begin;
      for (Index index = 0; index < segments; ++index) {
        const Span segment = share(batch.frames, segments, index);
        const Index offset = ((body * subsets + k) * segments + index) * side * side;
        softmax_backward({dgraph + offset, side}, {attention + offset, side}, joints,
                         alpha[k] * scale * features.normaliser(segment), dscores,
                         {my_dbase + k * joints * joints, joints}, my_dalpha + k * joints);
        features.each_chunk(body, k, segment, [&](Span frames, In sources, In targets) {
          const Out dsources{buffers, sources.stride}, dtargets = dsources.from(joints);
          multiply(left(dscores), right(targets), into(dsources), {joints, sources.stride, joints});
          multiply(transposed(dscores), right(sources), into(dtargets), {joints, sources.stride, joints});
          features.backward(body, k, frames, dsources, dtargets, de, my_dsimilarity);
        });
      }
    }
  });
  dsimilarities.write(dsimilarity);
  dbases.write(dbase);
  for (Index k = 0; k < subsets; ++k) {
    double sum = 0;
    for (Index v = 0; v < joints; ++v) sum += dalphas.total(k * joints + v);
    dalpha[k] = sum;
  }
}

}  // namespace astm::ASTM_ISA
