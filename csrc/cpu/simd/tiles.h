// How work is cut up. The frames of all present bodies form one sequence, each thread takes an equal part of
// it, and walks through that part in tiles that fit its cache. The cut depends on nothing but the shapes,
// the bodies' weights, the thread count and the instruction set, so sums always come out in the same order.
#pragma once

#include "cpu/runtime.h"
#include "cpu/simd/vector.h"

namespace astm::ASTM_ISA {

struct Span {
  Index begin, end;

  Index size() const { return end - begin; }
  bool operator==(Span other) const { return begin == other.begin && end == other.end; }
  Span within(Span other) const { return {max(begin, other.begin), min(end, other.end)}; }
};

// Piece `index` of `total` items cut into `pieces`. Segments of frames are cut like this too.
inline Span share(Index total, Index pieces, Index index) {
  return {total * index / pieces, total * (index + 1) / pieces};
}

// The largest piece when `total` items are cut evenly into pieces of at most `limit`.
inline Index even_piece(Index total, Index limit) { return ceil_div(total, ceil_div(total, limit)); }

inline Index padded_joints(Index joints) { return ceil_div(joints, 8) * 8; }

inline float weight_of(const Batch& batch, Index body) { return batch.weights ? batch.weights[body] : 1; }

// Writes 0 over the `size` values of each skipped body.
inline void clear_skipped(const Batch& batch, float* tensor, Index size) {
  for (Index body = 0; body < batch.bodies; ++body) {
    if (weight_of(batch, body) == 0) clear(tensor + body * size, size);
  }
}

// The most frames in a tile: a few tensors' tiles fit L2, and a weight serves many rows once it is there.
// The sizes are a judgement from that rule.
inline Index tile_frames(Index joints, Index channels) {
  constexpr Index kFloats = 16384, kFewestRows = kLanes > 8 ? 384 : 192, kMostRows = 512;
  return ceil_div(max(min(kFloats / max(channels, 1), kMostRows), kFewestRows), max(joints, 1));
}

struct Tile {
  Index body;
  Span frames;
  float weight;
};

// One thread's tiles, each within a body: `for (Tiles tiles(...); tiles.next();) use(*tiles)`.
class Tiles {
 public:
  Tiles(const Batch& batch, Index part, Index frames, Index limit)
      : batch_(batch), frames_(frames), limit_(limit) {
    Index present = 0;
    for (Index body = 0; body < batch.bodies; ++body) present += weight_of(batch, body) != 0;
    const Span mine = share(present * frames, batch.threads, part);
    left_ = mine.size();
    if (left_ == 0) return;
    for (Index body = 0; body <= mine.begin / frames; ++body) next_body();
    tile_.frames.end = mine.begin % frames;
  }

  bool next() {
    if (left_ == 0) return false;
    if (tile_.frames.end == frames_) next_body();
    const Index begin = tile_.frames.end, size = even_piece(min(left_, frames_ - begin), limit_);
    tile_.frames = {begin, begin + size};
    left_ -= size;
    return true;
  }

  // The tile after this one. After the last, one without frames.
  Tile upcoming() const {
    Tiles ahead = *this;
    return ahead.next() ? *ahead : Tile{0, {0, 0}, 0};
  }

  const Tile& operator*() const { return tile_; }
  const Tile* operator->() const { return &tile_; }

 private:
  void next_body() {
    do {
      tile_.weight = weight_of(batch_, ++tile_.body);
    } while (tile_.weight == 0);
    tile_.frames = {0, 0};
  }

  const Batch& batch_;
  Index frames_, limit_, left_;
  Tile tile_{-1, {0, 0}, 0};
};

template <class T = float>
inline T* take(Scratch& scratch, Index count) {
  return static_cast<T*>(scratch.bytes(count * sizeof(T)));
}

// Rows are padded where a column would otherwise fall into a few cache sets.
template <class T = float>
inline Strided<T> take_matrix(Scratch& scratch, Index rows, Index columns) {
  const Index stride = columns % 64 == 0 ? columns + 16 : columns;
  return {take<T>(scratch, rows * stride), stride};
}

// A sum over the batch, of which each thread holds its own part. Of size 0, it hands out null pointers.
template <class T>
class Partials {
 public:
  Partials(Scratch& scratch, Index parts, Index size)
      : parts_(parts),
        size_(size),
        stride_(ceil_div(size, 32) * 32),
        data_(take<T>(scratch, parts * stride_)) {}

  T* of(Index part) const { return size_ ? data_ + part * stride_ : nullptr; }

  T* cleared(Index part) const {
    clear(of(part), size_);
    return of(part);
  }

  T total(Index index) const {
    T sum = 0;
    for (Index part = 0; part < parts_; ++part) sum += data_[part * stride_ + index];
    return sum;
  }

  void write(float* out) const { write(out, size_); }

  // The first `count` totals.
  void write(float* out, Index count) const {
    constexpr Index kWorthThreads = 4096;  // a judgement: fewer are added up before a thread wakes
    const Index threads = count > kWorthThreads ? parts_ : 1;
    parallel(threads, [&](Index thread) {
      const Span mine = share(count, threads, thread);
      each_vector(mine.size(), [&](auto sum, Index i) {
        for (Index part = 0; part < parts_; ++part) sum += load<decltype(sum)>(of(part) + mine.begin + i);
        store(out + mine.begin + i, sum);
      });
    });
  }

 private:
  Index parts_, size_, stride_;
  T* data_;
};

}  // namespace astm::ASTM_ISA
