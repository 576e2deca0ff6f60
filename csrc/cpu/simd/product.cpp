#include "cpu/simd/register_tiles.h"

namespace astm::ASTM_ISA {
namespace {

thread_local Prefetch* current_prefetch = nullptr;

}  // namespace

Prefetch::Prefetch() : outer_(current_prefetch) { current_prefetch = this; }

Prefetch::~Prefetch() { current_prefetch = outer_; }

Prefetch* Prefetch::current() { return current_prefetch; }

void multiply(LeftOf<Element> a, RightOf<Element> b, Result c, Extent extent) {
  multiply_in<Floating>({a, b, c, extent, current_prefetch});
}

}  // namespace astm::ASTM_ISA
