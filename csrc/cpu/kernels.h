// The CPU kernels. Each has a class of the same name in astm_fast/ops, which says what it computes. Python
// allocates and checks every tensor, these functions only fill them. An absent tensor is a null pointer.
#pragma once

#include <cstddef>
#include <cstdint>

namespace astm {

using Index = std::ptrdiff_t;

constexpr Index kMaxConvolutions = 8, kMaxPoolTaps = 9;  // of the temporal branches
constexpr Index kPanel = 16;  // a weight's panels are (taps, ceil(C_out / kPanel), C_in, kPanel)

enum AffineRow { kScale, kShift, kMean, kRstd, kInvCount };
enum SumsRow { kDGamma, kDBeta, kGradTerm, kRawTerm, kConstantTerm };

// Python passes each of these structs as a tuple of integers, so every field is a pointer or an Index.

// The leading sizes of a call's input. The work is cut into one part a thread, and moments have as many.
struct Batch {
  const float* weights;
  Index bodies, frames, joints, threads;
};

struct Activation {
  const float *affine, *residual, *residual_affine;
};

struct Gradient {
  const float *grad, *raw, *sums;
};

struct InputGradient {
  float *grad, *sums, *residual_sums;
};

// `pack` makes `packed` for the float32 kernels, and `packed_bf16` for those with bfloat16 products. Given
// `packed_int8`, from bindings/int8.py, the forward float32 kernels multiply by that, and need no `value`.
struct Weight {
  const float *value, *packed, *packed_bf16;
  const std::int32_t* packed_int8;
  Index taps, c_out, c_in;
};

struct Similarity {
  const float *metric, *bias;
  Index subsets, depth, segments;
};

struct Topology {
  const float *base, *expand, *embedding_bias, *graph_bias, *value_bias;
  Index subsets, channels, depth;
};

struct TopologyGradient {
  float *base, *expand, *embedding_bias, *graph_bias, *value_bias;
};

// The widths are those of the convolutions, then the pool's, then that of the branch that is only copied.
struct Branches {
  Index convolutions, pool_taps;
  Index dilations[kMaxConvolutions], widths[kMaxConvolutions + 2];
};

struct Norm {
  const float *gamma, *beta, *bias;
  float *running_mean, *running_var;
  std::int64_t* steps;
  Index covered;
};

// The two linear layers of squeeze-and-excitation, (hidden, C) and (C, hidden). A bias may be absent.
struct Gate {
  const float *squeeze, *squeeze_bias, *excite, *excite_bias;
  Index hidden;
};

// Tensors to add up. The absent ones come last.
struct Terms {
  const float* term[4];
};

void norm_affine(const float* moments, Index parts, Index channels, Norm norm, double momentum, double eps,
                 float* affine);

using PackedSize = Index(Weight weight);
using Pack = void(Weight weight, Index threads, float* packed);
using Activate = void(Batch batch, Index channels, const float* x, Activation activation, bool relu,
                      float* out);
using ActivateBackward = void(Batch batch, Index channels, Terms grad, const float* x, Activation activation,
                              bool relu, InputGradient dx);
using SqueezeExcite = void(Batch batch, Index channels, const float* x, const float* affine, Gate gate,
                           float* out);
using TemporalConv = void(Batch batch, const float* x, Activation before, Weight weight, Index stride,
                          Index dilation, Activation after, float* out, float* moments);
using TemporalConvBackward = void(Batch batch, Gradient grad, const float* x, Activation before,
                                  Weight weight, Index stride, Index dilation, InputGradient dx,
                                  float* dweight);
using TemporalBranches = void(Batch batch, const float* z, const float* affine, Weight weight,
                              Branches branches, Index stride, Activation after, float* out, float* moments);
using TemporalBranchesBackward = void(Batch batch, Gradient grad, const float* z, const float* affine,
                                      Weight weight, Branches branches, Index stride, InputGradient dz,
                                      float* dweight);
using GraphAggregate = void(Batch batch, const float* x, const float* graph, Index segments, Weight weight,
                            const float* joint_bias, Activation after, float* out, float* moments);
using GraphAggregateBackward = void(Batch batch, Gradient grad, const float* x, const float* graph,
                                    Index segments, Weight weight, float* dx, float* dgraph, float* dweight);
using AdaptiveGraph = void(Batch batch, const float* e, Similarity similarity, float scale, const float* base,
                           const float* alpha, float* graph, float* attention);
using AdaptiveGraphBackward = void(Batch batch, const float* dgraph, const float* e, Similarity similarity,
                                   float scale, const float* alpha, const float* attention, float* de,
                                   float* dsimilarity, float* dbase, float* dalpha);
using JointSums = void(Batch batch, Index channels, Gradient grad, float* out);
using FrameMean = void(Batch batch, Index channels, const float* x, float* out);
using ChannelGraph = void(Batch batch, const float* z, const float* e, Topology topology, Activation after,
                          float* out, float* moments);
using ChannelGraphBackward = void(Batch batch, Gradient grad, const float* z, const float* e,
                                  Topology topology, float* dz, float* de, TopologyGradient dtopology);

// What simd/ defines once for each instruction set: each function's type, and its name.
#define ASTM_EACH_KERNEL(X)                               \
  X(PackedSize, packed_size)                              \
  X(Pack, pack)                                           \
  X(Activate, activate)                                   \
  X(ActivateBackward, activate_backward)                  \
  X(SqueezeExcite, squeeze_excite)                        \
  X(TemporalConv, temporal_conv)                          \
  X(TemporalConvBackward, temporal_conv_backward)         \
  X(TemporalBranches, temporal_branches)                  \
  X(TemporalBranchesBackward, temporal_branches_backward) \
  X(GraphAggregate, graph_aggregate)                      \
  X(GraphAggregateBackward, graph_aggregate_backward)     \
  X(AdaptiveGraph, adaptive_graph)                        \
  X(AdaptiveGraphBackward, adaptive_graph_backward)       \
  X(JointSums, joint_sums)                                \
  X(FrameMean, frame_mean)                                \
  X(ChannelGraph, channel_graph)                          \
  X(ChannelGraphBackward, channel_graph_backward)

struct Kernels {
#define ASTM_FIELD(Type, name) Type* name;
  ASTM_EACH_KERNEL(ASTM_FIELD)
#undef ASTM_FIELD
};

extern const Kernels kernels_baseline, kernels_avx2, kernels_avx512, kernels_neon;
extern const Kernels kernels_baseline_bf16, kernels_avx512_bf16;

}  // namespace astm
