#include "cpu/simd/rows.h"

namespace astm::ASTM_ISA {

void joint_sums(Batch batch, Index channels, Gradient grad, float* out) {
  constexpr Index kFrames = 4;  // few enough to stay in L1
  const Slice all{batch.frames, batch.joints, channels};
  const Index frame = batch.joints * channels;
  Scratch shared;
  const Partials<float> sums(shared, batch.threads, frame);
  parallel(batch.threads, [&](Index part) {
    Scratch scratch;
    float *const mine = sums.cleared(part), *const dy = take(scratch, kFrames * frame);
    for (Tiles tiles(batch, part, batch.frames, kFrames); tiles.next();) {
      apply_gradient(grad, tiles->weight, all.region(*tiles), {dy, channels});
      each_vector(frame, [&](auto sum, Index i) {
        for (Index t = 0; t < tiles->frames.size(); ++t) sum += load<decltype(sum)>(dy + t * frame + i);
        add_to(mine + i, sum);
      });
    }
  });
  sums.write(out);
}

}  // namespace astm::ASTM_ISA
