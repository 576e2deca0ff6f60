// Adds the feature kernel to the submodule of each instruction set that this processor runs.
#include "high_order_features_binding.h"

namespace astm {

// clang-format off
namespace features::baseline { Launcher launch; }
namespace features::avx2 { Launcher launch; }
namespace features::avx512 { Launcher launch; }
namespace features::neon { Launcher launch; }
// clang-format on

void bind_high_order_features(pybind11::module_& module) {
  const auto bind = [&](const char* isa, features::Launcher* launch) {
    if (pybind11::hasattr(module, isa)) features::bind(module.attr(isa), launch);
  };
#ifdef ASTM_HAS_BASELINE
  bind("baseline", features::baseline::launch);
#endif
#ifdef ASTM_HAS_AVX2
  bind("avx2", features::avx2::launch);
#endif
#ifdef ASTM_HAS_AVX512
  bind("avx512", features::avx512::launch);
#endif
#ifdef ASTM_HAS_NEON
  bind("neon", features::neon::launch);
#endif
}

}  // namespace astm
