// Threads and scratch memory. Compiled once, so that simd/ needs no standard library code.
#pragma once

#include "cpu/kernels.h"

namespace astm {

constexpr std::size_t kCacheLine = 64;

// Calls `function(context, part)` for each part on a thread of its own. Throws if memory ran out in one.
void run_parts(Index parts, void (*function)(const void*, Index), const void* context);

template <class Function>
void parallel(Index parts, const Function& function) {
  run_parts(parts, [](const void* f, Index part) { (*static_cast<const Function*>(f))(part); }, &function);
}

// Uninitialised buffers that last as long as this object. A thread keeps their memory for its next call.
// Only a thread's newest Scratch may hand out buffers.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  void* bytes(std::size_t count);

  struct Top {
    std::size_t chunks = 0, used = 0;
  };

 private:
  Top outer_;
};

void prefer_huge_pages(void* memory, std::size_t size);

}  // namespace astm
