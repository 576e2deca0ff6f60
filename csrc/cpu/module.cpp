// astm_fast._cpu: Python allocates and checks every tensor, these functions only fill them.
#include <pybind11/pybind11.h>

namespace astm {
void bind_high_order_features(pybind11::module_& module);
}

PYBIND11_MODULE(_cpu, module) { astm::bind_high_order_features(module); }
