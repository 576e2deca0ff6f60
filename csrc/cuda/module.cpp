// astm_fast._cuda: the feature kernel. The matrix-shaped GPU work is Triton's, in kernels/.
#include "high_order_features_binding.h"

namespace astm::features {
void launch_on_gpu(const Params& params, int device, uintptr_t stream);
}

PYBIND11_MODULE(_cuda, module) { astm::features::bind(module, astm::features::launch_on_gpu); }
