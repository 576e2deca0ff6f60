// This instruction set's entry in the list of kernels: kernels_baseline, kernels_avx2, and so on.
#include "cpu/kernels.h"

#define ASTM_JOIN(a, b) a##b
#define ASTM_KERNELS(isa) ASTM_JOIN(kernels_, isa)

namespace astm {
namespace ASTM_ISA {

PackedSize packed_size;
Pack pack;
Activate activate;
ActivateBackward activate_backward;
TemporalConv temporal_conv;
TemporalConvBackward temporal_conv_backward;
TemporalBranches temporal_branches;
TemporalBranchesBackward temporal_branches_backward;
GraphAggregate graph_aggregate;
GraphAggregateBackward graph_aggregate_backward;
AdaptiveGraph adaptive_graph;
AdaptiveGraphBackward adaptive_graph_backward;

}  // namespace ASTM_ISA

using namespace ASTM_ISA;

const Kernels ASTM_KERNELS(ASTM_ISA) = {
    packed_size,       pack,
    activate,          activate_backward,
    temporal_conv,     temporal_conv_backward,
    temporal_branches, temporal_branches_backward,
    graph_aggregate,   graph_aggregate_backward,
    adaptive_graph,    adaptive_graph_backward,
};

}  // namespace astm
