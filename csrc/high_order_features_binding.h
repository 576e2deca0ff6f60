// The Python entry point of the feature kernel, the same in `_cpu` and `_cuda`.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <stdexcept>

#include "high_order_features.h"

namespace astm::features {

using Launcher = void(const Params&, int device, uintptr_t stream);

inline void bind(pybind11::module_ module, Launcher* launch) {
  module.def(
      "high_order_features",
      [launch](std::array<uintptr_t, 6> at, std::array<uintptr_t, 6> varied, int64_t clips,
               std::array<int, 8> sizes, uint64_t streams, bool smoothing, int device, uintptr_t stream) {
        const auto [channels, frames, joints, people, dims, out_channels, teams, window_fields] = sizes;
        if (window_fields * sizeof(int64_t) != sizeof(Window)) {
          throw std::invalid_argument("the feature kernel was built from other sources; build it again");
        }
        const Variation variation{
            reinterpret_cast<const float*>(varied[0]), reinterpret_cast<const int64_t*>(varied[1]),
            reinterpret_cast<const bool*>(varied[2]),  reinterpret_cast<const float*>(varied[3]),
            reinterpret_cast<const float*>(varied[4]), reinterpret_cast<const int64_t*>(varied[5])};
        launch({reinterpret_cast<const float*>(at[0]), reinterpret_cast<const Window*>(at[1]), variation,
                reinterpret_cast<const int32_t*>(at[2]), reinterpret_cast<const int32_t*>(at[3]),
                reinterpret_cast<float*>(at[4]), reinterpret_cast<float*>(at[5]), clips, channels, frames,
                joints, people, dims, out_channels, teams, streams, smoothing},
               device, stream);
      },
      pybind11::call_guard<pybind11::gil_scoped_release>());
}

}  // namespace astm::features
