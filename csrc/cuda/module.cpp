// astm_fast._cuda: the feature kernel. The matrix-shaped GPU work is Triton's, in kernels/.
#include "high_order_features_binding.h"

namespace astm::features {
Launcher launch_on_gpu;
const char* why_not(int device);
}  // namespace astm::features

PYBIND11_MODULE(_cuda, module) {
  astm::features::bind(module, astm::features::launch_on_gpu);
  module.def("why_not", astm::features::why_not);
}
