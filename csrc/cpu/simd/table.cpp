// This instruction set's entry in the list of kernels: kernels_baseline, kernels_avx2, and so on.
#include "cpu/kernels.h"

#define ASTM_JOIN(a, b) a##b
#define ASTM_KERNELS(isa) ASTM_JOIN(kernels_, isa)

namespace astm {
namespace ASTM_ISA {

#define ASTM_DECLARE(Type, name) Type name;
ASTM_EACH_KERNEL(ASTM_DECLARE)

}  // namespace ASTM_ISA

#define ASTM_ADDRESS(Type, name) ASTM_ISA::name,
const Kernels ASTM_KERNELS(ASTM_ISA) = {ASTM_EACH_KERNEL(ASTM_ADDRESS)};

}  // namespace astm
