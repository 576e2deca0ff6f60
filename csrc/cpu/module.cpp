// astm_fast._cpu: Python allocates and checks every tensor, these functions only fill them.
// Each instruction set that this processor runs is a submodule, and `isas` lists them, slowest first.
// The submodule `<set>_bf16`, if there is one, has the same kernels with bfloat16 products.
// The function `<set>_dot`, if there is one, switches the set's dot product of bytes off and on.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstring>
#include <type_traits>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include "cpu/kernels.h"
#include "cpu/program.h"

namespace py = pybind11;

namespace astm {

void bind_high_order_features(py::module_& module);
void bind_pool(py::module_& module);

// clang-format off
namespace avx2 { void use_dot(bool wanted); }
namespace avx512 { void use_dot(bool wanted); }
namespace neon { void use_dot(bool wanted); }
// clang-format on

namespace {

// How Python passes a T: a number as it is, a pointer as an integer, a struct as a tuple of integers.
template <class T>
using Passed = std::conditional_t<std::is_class_v<T>, std::array<Index, sizeof(T) / sizeof(Index)>,
                                  std::conditional_t<std::is_pointer_v<T>, Index, T>>;

template <class T>
T received(const Passed<T>& passed) {
  static_assert(sizeof(T) == sizeof passed);
  T value;
  std::memcpy(&value, &passed, sizeof value);
  return value;
}

template <class Result, class... Args>
void bind(py::module_& module, const char* name, Result (*kernel)(Args...)) {
  module.def(
      name,
      [kernel](Passed<Args>... args) {
        if (Program::recording) Program::recording->add(kernel, received<Args>(args)...);
        return kernel(received<Args>(args)...);
      },
      py::call_guard<py::gil_scoped_release>());
}

void bind_kernels(py::module_& parent, const char* name, const Kernels& kernels) {
  py::module_ module = parent.def_submodule(name);
  bind(module, "norm_affine", norm_affine);
#define ASTM_BIND(Type, name) bind(module, #name, kernels.name);
  ASTM_EACH_KERNEL(ASTM_BIND)
}

void bind_isa(py::module_& parent, const char* name, const Kernels& kernels) {
  parent.attr("isas").attr("append")(name);
  bind_kernels(parent, name, kernels);
}

[[maybe_unused]] void bind_dot(py::module_& module, const char* name, void (*use_dot)(bool)) {
  use_dot(true);
  module.def(name, use_dot);
}

// Whether the processor has AVX-VNNI, which older compilers cannot ask for by name, or NEON's dot product.
[[maybe_unused]] bool has_narrow_dot() {
#if defined(__x86_64__)
  unsigned features, b, c, d;
  return __get_cpuid_count(7, 1, &features, &b, &c, &d) && features & 1 << 4;
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}

void bind_program(py::module_& module) {
  py::class_<Program>(module, "Program", py::module_local())
      .def(py::init())
      .def("relocate", &Program::relocate)
      .def("run", &Program::run, py::call_guard<py::gil_scoped_release>());
  module.def("record_into", [](Program* program) { Program::recording = program; });
}

void bind_isas(py::module_& module) {
  module.attr("isas") = py::list();
#ifdef ASTM_HAS_BASELINE
  bind_isa(module, "baseline", kernels_baseline);
#endif
#ifdef ASTM_HAS_BASELINE_BF16
  bind_kernels(module, "baseline_bf16", kernels_baseline_bf16);
#endif
#ifdef ASTM_HAS_NEON
  bind_isa(module, "neon", kernels_neon);
#endif
#ifdef ASTM_HAS_NEON_DOT
  if (has_narrow_dot()) bind_dot(module, "neon_dot", neon::use_dot);
#endif
#ifdef ASTM_HAS_AVX2
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  bind_isa(module, "avx2", kernels_avx2);
#endif
#ifdef ASTM_HAS_AVX2_DOT
  if (has_narrow_dot()) bind_dot(module, "avx2_dot", avx2::use_dot);
#endif
#ifdef ASTM_HAS_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
    bind_isa(module, "avx512", kernels_avx512);
#ifdef ASTM_HAS_AVX512_DOT
    if (__builtin_cpu_supports("avx512vnni")) bind_dot(module, "avx512_dot", avx512::use_dot);
#endif
#ifdef ASTM_HAS_AVX512_BF16
    if (__builtin_cpu_supports("avx512bf16")) bind_kernels(module, "avx512_bf16", kernels_avx512_bf16);
#endif
  }
#endif
}

}  // namespace
}  // namespace astm

PYBIND11_MODULE(_cpu, module) {
  astm::bind_isas(module);
  astm::bind_program(module);
  astm::bind_pool(module);
  astm::bind_high_order_features(module);
}
