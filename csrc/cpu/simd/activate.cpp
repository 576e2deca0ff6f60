// The primitives without a product.
#include "cpu/simd/rows.h"

namespace astm::ASTM_ISA {
namespace {

template <class F>
void each_region(const Batch& batch, Index part, Index channels, const F& f) {
  const Slice all{batch.frames, batch.joints, channels};
  const Index limit = tile_frames(batch.joints, channels);
  for (Tiles tiles(batch, part, batch.frames, limit); tiles.next();) f(all.region(*tiles));
}

// The region of the sum: in `spare`, unless there is only one term.
In added_up(const Terms& terms, const Region& region, Out spare) {
  if (!terms.term[1]) return region.of(terms.term[0]);
  each_vector(region.rows * region.width, [&](auto v, Index i) {
    using V = decltype(v);
    const Index at = region.row * region.width + i;
    V sum = load<V>(terms.term[0] + at) + load<V>(terms.term[1] + at);
    if (terms.term[2]) sum += load<V>(terms.term[2] + at);
    if (terms.term[3]) sum += load<V>(terms.term[3] + at);
    store(spare.data + i, sum);
  });
  return spare;
}

}  // namespace

void activate(Batch batch, Index channels, const float* x, Activation activation, bool relu, float* out) {
  parallel(batch.threads, [&](Index part) {
    each_region(batch, part, channels,
                [&](const Region& region) { apply_activation(x, activation, relu, region, region.of(out)); });
  });
}

void activate_backward(Batch batch, Index channels, Terms grad, const float* x, Activation activation,
                       bool relu, InputGradient dx) {
  Scratch shared;
  const InputEpilogue epilogue(shared, batch.threads, channels, x, activation, dx);
  parallel(batch.threads, [&](Index part) {
    epilogue.begin(part);
    each_region(batch, part, channels, [&](const Region& region) {
      epilogue.finish(part, added_up(grad, region, region.of(dx.grad)), relu, region);
    });
  });
  epilogue.write_sums();
}

}  // namespace astm::ASTM_ISA
