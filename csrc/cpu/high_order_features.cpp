#include <pybind11/pybind11.h>

namespace astm {
void bind_high_order_features(pybind11::module_&) {}
}  // namespace astm
