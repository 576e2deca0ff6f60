// Turns clips into model input: smooth, centre, scale, crop, resize and augment, then every requested stream.
// The CPU and CUDA modules both compile this body. A team (one CPU thread, or one CUDA block) takes a clip
// at a time, and supplies:
//
//   each(rows, columns, f)   calls f(row, column) for every cell, in any order
//   mean(rows, columns, f)   the mean of those f(row, column) that are not NaN, summed in a fixed order
//   max(n, f)                the largest of the integers f(0) ... f(n - 1), which are not negative
//   sync()                   makes what the team has written visible to all of it
//
// A missing point is NaN, which arithmetic carries into every value made from it. Only the last store turns
// NaN into 0, so this file must never be compiled with fast-math.
#pragma once

#include <math.h>
#include <stdint.h>

#ifdef __CUDACC__
#define ASTM_BODY __host__ __device__ inline
#else
#define ASTM_BODY inline
#endif
// What a loop over cells calls must be inlined, or the loop is not vectorised.
#define ASTM_CELL __attribute__((always_inline)) ASTM_BODY

namespace astm::features {

enum Stream {
  kJoint = 1,
  kBone,
  kJointMotion,
  kBoneMotion,
  kJoint9,
  kMotion9,
  kBone9,
  kBone6,
  kPose,
  kReach,
  kSpeed,
  kPartner
};

// The rows of a joint table. A landmark is the midpoint of the joints in its row and the next.
enum Relative {
  kParent = 0,
  kMirror = 1,
  kCentre = 2,
  kPart = 4,
  kNeck = 6,
  kHip = 8,
  kTips = 10,
  kRows = 15
};

// Frame t of person m is row `offset + m * stride + t` of the ragged points, for m < people and t < frames.
// Frames `start` to `start + length - 1` are kept. `rate` is the number of frames in 1,000 seconds.
struct Window {
  int64_t offset, stride, people, frames, start, length, mirrored, rate;
};

// What augmentation does to each clip, as in `Variation` in ops/high_order_features.py. All are null, or
// none.
struct Variation {
  const float* transforms;   // (N, dims, dims)
  const int64_t* positions;  // (N, T)
  const bool* hidden;        // (N, V)
  const float* stretches;    // (N, V)
  const float* noise;        // (N)
  const int64_t* keys;       // (N)
};

struct Params {
  const float* points;       // with windows (rows, V, C), else (N, C, T, V, M), to be taken as they are
  const Window* windows;     // (N) or null
  Variation variation;       // only with windows
  const int32_t* by_joint;   // (kRows, V)
  const int32_t* by_column;  // (kRows, V * M)
  float* scratch;            // (teams, kGroups * C, T + 2 * kMargin, V, M)
  float* out;                // (N, out_channels, T, V, M)
  int64_t clips;
  int channels, frames, joints, people, dims, out_channels, teams;
  uint64_t streams;  // four bits each, the first one lowest
  bool smoothing;
};

// Scratch planes repeat the first and the last frame, so that differences in time need no clamping.
constexpr int kMargin = 2, kGroups = 5;
constexpr float kBonesPerUnit = 4, kRightAngle = 1.57079633f, kNoisyShare = 0.2f;
constexpr uint64_t kNoisePurpose = 6;
// Of the speed stream. data/pipeline/{options,speed,variation}.py say what these are.
constexpr int64_t kRateOfOneFrameLag = 15000;
constexpr float kUsualFps = 30, kSpeedOfJitter = 2, kSpeedOfJumps = 10;

template <class T>
ASTM_CELL T clamp(T value, T low, T high) {
  return value < low ? low : value > high ? high : value;
}

ASTM_CELL float or_zero(float value) { return value == value ? value : 0.0f; }

// Number `counter` of `Draws.uniform` in data/pipeline/draws.py, whose shifts keep the sign.
ASTM_CELL float uniform(int64_t key, uint64_t purpose, uint64_t counter) {
  uint64_t x = key + ((purpose << 40) + 1 + counter) * 0x9E3779B97F4A7C15;
  x = (x ^ (static_cast<int64_t>(x) >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (static_cast<int64_t>(x) >> 27)) * 0x94D049BB133111EB;
  return (static_cast<int32_t>(static_cast<int64_t>(x) >> 41) + ((1 << 22) + 0.5f)) / (1 << 23);
}

// acos(along / length), where `across` is the squared length on the other axes. The polynomial is
// Abramowitz and Stegun's 4.4.46; 1 - |cosine| comes from `across`, which stays exact close to an axis.
ASTM_CELL float angle(float along, float across, float length) {
  const float a = fabsf(along), c = a / length;
  float series = -0.0012624911f * c + 0.0066700901f;
  series = (series * c - 0.0170881256f) * c + 0.0308918810f;
  series = (series * c - 0.0501743046f) * c + 0.0889789874f;
  series = (series * c - 0.2145988016f) * c + 1.5707963050f;
  const float acute = series * sqrtf(across / (length * (length + a)));
  return kRightAngle - copysignf(kRightAngle - acute, along);
}

template <int C>
struct Point {
  float at[C];
  ASTM_CELL bool seen() const { return at[0] == at[0]; }
};

// One clip of D coordinates, followed by a confidence if C > D.
template <int D, int C, class Team>
class Clip {
 public:
  ASTM_BODY Clip(const Params& params, const Team& team, int64_t index, float* scratch)
      : p_(params),
        team_(team),
        index_(index),
        width_(params.joints * params.people),
        size_(params.frames * width_),
        plane_(size_ + 2 * kMargin * width_),
        scratch_(scratch),
        hidden_(params.variation.hidden ? params.variation.hidden + index * params.joints : nullptr),
        out_(params.out + index * params.out_channels * size_) {}

  ASTM_BODY void run() {
    if (p_.windows) {
      resample(p_.windows[index_]);
    } else {
      copy();
    }
    team_.sync();
    if (p_.variation.stretches) stretch_and_shake();
    for (uint64_t rest = p_.streams; rest; rest >>= 4) write(static_cast<Stream>(rest & 15));
    team_.sync();
  }

 private:
  // The points come first in the scratch, then their offsets from the parent, centre, part and neck.
  ASTM_BODY float* planes(int group) const { return scratch_ + group * C * plane_; }
  ASTM_BODY const float* joints() const { return planes(0) + kMargin * width_; }

  ASTM_CELL static Point<C> load(const float* source, int64_t step) {
    Point<C> point;
    float poison = 0;  // NaN if any channel is not finite
    for (int c = 0; c < C; ++c) poison += 0 * source[c * step];
    for (int c = 0; c < C; ++c) point.at[c] = source[c * step] + poison;
    return point;
  }

  ASTM_BODY void copy() {
    const float* source = p_.points + index_ * C * size_;
    float* x = planes(0);
    team_.each(p_.frames + 2 * kMargin, width_, [&](int row, int w) {
      const Point<C> point = load(source + clamp(row - kMargin, 0, p_.frames - 1) * width_ + w, size_);
      for (int c = 0; c < C; ++c) x[c * plane_ + row * width_ + w] = point.at[c];
    });
  }

  ASTM_BODY Point<C> raw(const Window& window, int person, int64_t t, int joint) const {
    const auto at = [&](int64_t frame) {
      return load(p_.points + ((window.offset + person * window.stride + frame) * p_.joints + joint) * C, 1);
    };
    Point<C> point = at(t);
    if (hidden_ && hidden_[joint]) {
      for (int c = 0; c < C; ++c) point.at[c] = NAN;
    } else if (p_.smoothing) {
      const Point<C> before = at(t > 0 ? t - 1 : t), after = at(t + 1 < window.frames ? t + 1 : t);
      for (int c = 0; c < C; ++c) point.at[c] = (before.at[c] + point.at[c] + after.at[c]) / 3;
    }
    return point;
  }

  ASTM_BODY Point<C> hip(const Window& window, int64_t t) const {
    Point<C> a = raw(window, 0, t, p_.by_joint[kHip * p_.joints]);
    const Point<C> b = raw(window, 0, t, p_.by_joint[(kHip + 1) * p_.joints]);
    for (int c = 0; c < C; ++c) a.at[c] = (a.at[c] + b.at[c]) / 2;
    return a;
  }

  // The main person's hip in the first of their most complete frames; without a hip, that frame's mean.
  ASTM_BODY Point<C> find_origin(const Window& window) const {
    const auto rank = [&](int64_t t) {
      int64_t seen = hip(window, t).seen() ? p_.joints : 0;
      for (int j = 0; j < p_.joints; ++j) seen += raw(window, 0, t, j).seen();
      return seen * window.frames + (window.frames - 1 - t);
    };
    const bool starts_complete = rank(0) / window.frames == 2 * p_.joints;
    const int64_t t =
        starts_complete ? 0 : window.frames - 1 - team_.max(window.frames, rank) % window.frames;
    Point<C> origin = hip(window, t);
    if (origin.seen()) return origin;
    for (int c = 0; c < D; ++c) {
      origin.at[c] = team_.mean(1, p_.joints, [&](int64_t, int j) { return raw(window, 0, t, j).at[c]; });
    }
    return origin;
  }

  ASTM_CELL static float distance(const Point<C>& a, const Point<C>& b) {
    float squared = 0;
    for (int c = 0; c < D; ++c) squared += (a.at[c] - b.at[c]) * (a.at[c] - b.at[c]);
    return sqrtf(squared);
  }

  // The main person's mean bone length; without a bone, their mean distance from the origin.
  ASTM_BODY float find_size(const Window& window, const Point<C>& origin) const {
    float size = team_.mean(window.frames, p_.joints, [&](int64_t t, int j) {
      const int parent = p_.by_joint[kParent * p_.joints + j];
      return parent == j ? NAN : distance(raw(window, 0, t, j), raw(window, 0, t, parent));
    });
    if (size > 0) return size;
    size = team_.mean(window.frames, p_.joints,
                      [&](int64_t t, int j) { return distance(raw(window, 0, t, j), origin); });
    return size > 0 ? size : 1;
  }

  ASTM_BODY int64_t steps() const { return p_.frames > 1 ? p_.frames - 1 : 1; }

  // Where in its crop a frame of the result is taken, in 1 / steps() of a frame. In integers, so that a frame
  // that is hit exactly never needs its neighbour, which may be missing.
  ASTM_BODY int64_t position_of(const Window& window, int frame) const {
    const int64_t* positions = p_.variation.positions;
    frame = clamp(frame, 0, p_.frames - 1);
    const int64_t wanted = positions ? positions[index_ * p_.frames + frame] : frame * (window.length - 1);
    return clamp<int64_t>(wanted, 0, steps() * (window.length - 1));
  }

  ASTM_BODY void resample(const Window window) {
    const Point<C> origin = find_origin(window);
    const float scale = 1 / (kBonesPerUnit * find_size(window, origin));
    const float* transforms = p_.variation.transforms;
    for (int i = 0; i < D * D; ++i) {
      matrix_[i] = scale * (transforms ? transforms[index_ * D * D + i] : i % (D + 1) == 0);
    }
    float* x = planes(0);
    for (int person = 0; person < p_.people; ++person) {
      team_.each(p_.frames + 2 * kMargin, p_.joints, [&](int row, int j) {
        float* target = x + row * width_ + j * p_.people + person;
        if (person >= window.people) {
          for (int c = 0; c < C; ++c) target[c * plane_] = NAN;
          return;
        }
        const int64_t position = position_of(window, row - kMargin);
        const int64_t t = window.start + position / steps(), rest = position % steps();
        const float weight = static_cast<float>(rest) / steps();
        const int joint = window.mirrored ? p_.by_joint[kMirror * p_.joints + j] : j;
        Point<C> a = raw(window, person, t, joint);
        const Point<C> b = raw(window, person, t + (rest > 0), joint);
        for (int c = 0; c < C; ++c) {
          a.at[c] = (c < D ? a.at[c] - origin.at[c] : a.at[c]) + weight * (b.at[c] - a.at[c]);
        }
        for (int c = 0; c < D; ++c) {
          float turned = 0;
          for (int k = 0; k < D; ++k) turned += matrix_[c * D + k] * a.at[k];
          target[c * plane_] = turned;
        }
        if (C > D) target[D * plane_] = a.at[C - 1];
      });
    }
  }

  // Whether noise hits the cell. The D draws before this one say how far.
  ASTM_CELL static bool is_noisy(int64_t key, uint64_t cell) {
    return uniform(key, kNoisePurpose, (D + 1) * cell + D) < kNoisyShare;
  }

  // A joint moves by the growth of every bone between it and its root, and then perhaps by noise.
  ASTM_BODY void stretch_and_shake() {
    const float* bones = offsets(kParent) - kMargin * width_;
    const float* stretches = p_.variation.stretches + index_ * p_.joints;
    const int32_t* parents = p_.by_joint + kParent * p_.joints;
    const float noise = p_.variation.noise[index_];
    const int64_t key = p_.variation.keys[index_];
    float* x = planes(0);
    team_.each(p_.frames + 2 * kMargin, width_, [&](int row, int w) {
      const int first = row * width_ + w % p_.people;
      float shift[D] = {};
      for (int j = w / p_.people; parents[j] != j; j = parents[j]) {
        for (int c = 0; c < D; ++c)
          shift[c] += stretches[j] * or_zero(bones[c * plane_ + first + j * p_.people]);
      }
      const uint64_t cell = clamp(row - kMargin, 0, p_.frames - 1) * width_ + w, counter = (D + 1) * cell;
      if (noise > 0 && is_noisy(key, cell)) {
        for (int c = 0; c < D; ++c) shift[c] += noise * (2 * uniform(key, kNoisePurpose, counter + c) - 1);
      }
      for (int c = 0; c < D; ++c) x[c * plane_ + row * width_ + w] += shift[c];
    });
    team_.sync();
    ready_ = 0;
  }

  // Each joint minus one of its relatives, computed when a stream first needs it.
  ASTM_BODY const float* offsets(Relative relative) {
    const int group = 1 + relative / 2;
    if (!(ready_ >> group & 1)) {
      const int32_t* first = p_.by_column + relative * width_;
      const int32_t* second = relative == kParent ? first : first + width_;
      const float* x = planes(0);
      float* target = planes(group);
      team_.each(p_.frames + 2 * kMargin, width_, [=, width = width_, plane = plane_](int row, int w) {
        const float* frame = x + row * width;
        const int a = first[w], b = second[w];
        for (int c = 0; c < D; ++c, frame += plane) {
          target[c * plane + row * width + w] = frame[w] - (a == b ? frame[a] : (frame[a] + frame[b]) / 2);
        }
      });
      team_.sync();
      ready_ |= 1 << group;
    }
    return planes(group) + kMargin * width_;
  }

  // Appends a channel whose cell i is f(i).
  template <class F>
  ASTM_BODY void channel(F f) {
    float* out = out_;
    team_.each(1, size_, [=](int, int i) { out[i] = or_zero(f(i)); });
    out_ += size_;
  }

  ASTM_BODY void vectors(const float* x) {
    for (int c = 0; c < D; ++c, x += plane_) channel([=](int i) { return x[i]; });
  }

  ASTM_BODY void motions(const float* x, int frames) {
    const float* later = x + frames * width_;
    for (int c = 0; c < D; ++c, x += plane_, later += plane_) channel([=](int i) { return later[i] - x[i]; });
  }

  ASTM_BODY void accelerations(const float* x) {
    for (int c = 0; c < D; ++c, x += plane_) {
      const float *before = x - 2 * width_, *after = x + 2 * width_;
      channel([=](int i) { return (after[i] - x[i]) + (before[i] - x[i]); });
    }
  }

  ASTM_BODY void lengths(const float* x) {
    const float *y = x + plane_, *z = x + (D - 1) * plane_;
    channel([=](int i) { return sqrtf(x[i] * x[i] + y[i] * y[i] + (D > 2 ? z[i] * z[i] : 0)); });
  }

  // Appends each joint's distance to its relative in that row of the table.
  ASTM_BODY void distances(int relative) {
    const int32_t* other = p_.by_column + relative * width_;
    const float* x = joints();
    team_.each(p_.frames, width_, [=, out = out_, width = width_, plane = plane_](int t, int w) {
      const float* frame = x + t * width;
      float squared = 0;
      for (int c = 0; c < D; ++c, frame += plane) {
        const float offset = frame[w] - frame[other[w]];
        squared += offset * offset;
      }
      out[t * width + w] = or_zero(sqrtf(squared));
    });
    out_ += size_;
  }

  // A bone of no length gives 0 / 0, and so an angle of 0.
  ASTM_BODY void angles(const float* bones, const float* length) {
    for (int c = 0; c < D; ++c) {
      const float *x = bones + c * plane_, *y = bones + (c + 1) % D * plane_,
                  *z = bones + (c + 2) % D * plane_;
      channel([=](int i) { return angle(x[i], y[i] * y[i] + (D > 2 ? z[i] * z[i] : 0), length[i]); });
    }
  }

  ASTM_BODY void offsets_from_mean() {
    const int people = p_.people, width = width_;
    for (int c = 0; c < D; ++c, out_ += size_) {
      for (int person = 0; person < people; ++person) {
        const float* x = joints() + c * plane_ + person;
        float* out = out_ + person;
        const float mean =
            team_.mean(p_.frames, p_.joints, [=](int64_t t, int j) { return x[t * width + j * people]; });
        team_.each(1, size_ / people, [=](int, int i) { out[i * people] = or_zero(x[i * people] - mean); });
      }
    }
  }

  // How far a joint moves in the `lag` frames around the step from frame t to the next.
  ASTM_BODY float displacement(const Window& window, int person, int joint, int64_t t, int64_t lag) const {
    const int64_t first = clamp<int64_t>(t - (lag - 1) / 2, 0, window.frames - 1 - lag);
    const Point<C> a = raw(window, person, first, joint), b = raw(window, person, first + lag, joint);
    float squared = 0;
    for (int c = 0; c < D; ++c) {
      float turned = 0;
      for (int k = 0; k < D; ++k) turned += matrix_[c * D + k] * (b.at[k] - a.at[k]);
      squared += turned * turned;
    }
    return sqrtf(squared);
  }

  // Appends each joint's mean speed over the clip's own frames, from halfway to the previous frame of the
  // result until halfway to the next.
  ASTM_BODY void speeds(const Window window) {
    const int64_t wanted_lag = (window.rate + kRateOfOneFrameLag / 2) / kRateOfOneFrameLag;
    const int64_t lag = window.frames > 1 ? clamp<int64_t>(wanted_lag, 1, window.frames - 1) : 0;
    const float per_second = window.rate / (1000.0f * lag);
    const float noise = p_.variation.noise ? p_.variation.noise[index_] : 0;
    const int64_t ticks = 2 * steps();  // of a frame
    team_.each(p_.frames, width_, [&, out = out_](int frame, int w) {
      const int person = w % p_.people, j = w / p_.people;
      const int joint = window.mirrored ? p_.by_joint[kMirror * p_.joints + j] : j;
      const int64_t here = window.start * ticks + position_of(window, frame);
      const int64_t begin = here + position_of(window, frame - 1),
                    after = here + position_of(window, frame + 1);
      const int64_t end = after > begin ? after : begin + 1;
      float total = 0, time = 0;
      for (int64_t t = begin / ticks; t * ticks < end && person < window.people; ++t) {
        const float overlap = clamp((t + 1) * ticks, begin, end) - clamp(t * ticks, begin, end);
        const float moved = displacement(window, person, joint, t, lag);
        total += overlap * or_zero(moved);
        time += moved == moved ? overlap : 0;
      }
      const int cell = frame * width_ + w;
      const bool jumps = noise > 0 && is_noisy(p_.variation.keys[index_], cell);
      const float speed = total / time * per_second, added = noise * (jumps ? kSpeedOfJumps : kSpeedOfJitter);
      out[cell] = or_zero(log1pf(sqrtf(speed * speed + added * added)));
    });
    out_ += size_;
  }

  // The same for frames that are taken as they are.
  ASTM_BODY void speeds() {
    const float* x = joints();
    channel([=, width = width_, plane = plane_](int i) {
      float squared = 0;
      for (int c = 0; c < D; ++c) {
        const float step = x[c * plane + i + width] - x[c * plane + i];
        squared += step * step;
      }
      return log1pf(kUsualFps * sqrtf(squared));
    });
  }

  // From column w of a frame to the midpoint of two joints of the partner, who is the second person for the
  // first, and the first for all others.
  ASTM_BODY float to_partner(const float* frame, int w, int a, int b) const {
    if (p_.people < 2) return NAN;
    const float* partner = frame + (w % p_.people == 0);
    float squared = 0;
    for (int c = 0; c < D; ++c, frame += plane_, partner += plane_) {
      const float offset = frame[w] - (partner[a * p_.people] + partner[b * p_.people]) / 2;
      squared += offset * offset;
    }
    return sqrtf(squared);
  }

  // Appends the distances to the partner's neck, hip and same joint, and the change of the first.
  ASTM_BODY void partner() {
    const int32_t *neck = p_.by_joint + kNeck * p_.joints, *hip = p_.by_joint + kHip * p_.joints;
    team_.each(p_.frames, width_, [&, out = out_](int t, int w) {
      const float* frame = joints() + t * width_;
      const float to_neck = to_partner(frame, w, neck[0], neck[p_.joints]);
      float* cell = out + t * width_ + w;
      cell[0] = or_zero(to_neck);
      cell[size_] = or_zero(to_partner(frame, w, hip[0], hip[p_.joints]));
      cell[2 * int64_t{size_}] = or_zero(to_partner(frame, w, w / p_.people, w / p_.people));
      cell[3 * int64_t{size_}] = or_zero(to_partner(frame + width_, w, neck[0], neck[p_.joints]) - to_neck);
    });
    out_ += 4 * int64_t{size_};
  }

  ASTM_BODY void write(Stream stream) {
    switch (stream) {
      case kJoint:
        vectors(joints());
        break;
      case kBone:
        vectors(offsets(kParent));
        break;
      case kJointMotion:
        motions(joints(), 1);
        break;
      case kBoneMotion:
        motions(offsets(kParent), 1);
        break;
      case kJoint9:
        vectors(offsets(kCentre));
        offsets_from_mean();
        vectors(offsets(kPart));
        break;
      case kMotion9:
        motions(joints(), 1);
        motions(joints(), 2);
        accelerations(joints());
        break;
      case kBone9:
        vectors(offsets(kParent));
        [[fallthrough]];
      case kBone6:
        lengths(offsets(kParent));
        team_.sync();
        angles(offsets(kParent), out_ - size_);
        lengths(offsets(kPart));
        lengths(offsets(kCentre));
        break;
      case kPose:
        vectors(offsets(kNeck));
        break;
      case kReach:
        lengths(offsets(kNeck));
        for (int tip = kTips; tip < kRows; ++tip) distances(tip);
        break;
      case kSpeed:
        p_.windows ? speeds(p_.windows[index_]) : speeds();
        break;
      case kPartner:
        partner();
        break;
    }
    if (C > D) channel([score = joints() + D * plane_](int i) { return score[i]; });
  }

  const Params& p_;
  const Team& team_;
  const int64_t index_;
  const int width_, size_;  // the cells of a frame, and of a channel
  const int64_t plane_;     // the cells of a channel with its margins
  float* const scratch_;
  const bool* const hidden_;  // for each joint, or null
  float matrix_[D * D];       // scales and turns a raw point, once `resample` has run
  float* out_;                // the next channel to write
  int ready_ = 0;             // a bit for each group of planes that is filled
};

// Everything that team number `rank` has to do.
template <class Team>
ASTM_BODY void run(const Params& p, const Team& team, int rank) {
  float* scratch =
      p.scratch + int64_t{rank} * kGroups * p.channels * (p.frames + 2 * kMargin) * p.joints * p.people;
  for (int64_t index = rank; index < p.clips; index += p.teams) {
    if (p.dims == 2 && p.channels == 2) Clip<2, 2, Team>(p, team, index, scratch).run();
    if (p.dims == 2 && p.channels == 3) Clip<2, 3, Team>(p, team, index, scratch).run();
    if (p.dims == 3 && p.channels == 3) Clip<3, 3, Team>(p, team, index, scratch).run();
    if (p.dims == 3 && p.channels == 4) Clip<3, 4, Team>(p, team, index, scratch).run();
  }
}

}  // namespace astm::features
