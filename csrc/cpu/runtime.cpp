#include "cpu/runtime.h"

#include <atomic>
#include <memory>
#include <new>
#include <vector>

namespace astm {
namespace {

constexpr std::align_val_t kCacheLine{64};

#ifdef __SANITIZE_ADDRESS__
constexpr bool kExactSizes = true;  // so that the sanitizer knows where each buffer ends
#else
constexpr bool kExactSizes = false;
#endif

struct Slot {
  struct Delete {
    void operator()(void* memory) const { ::operator delete(memory, kCacheLine); }
  };
  std::unique_ptr<void, Delete> memory;
  Index size = -1;
};

// A thread's n-th live buffer is always slot n, which therefore tends to be in its cache.
thread_local std::vector<Slot> slots;
thread_local std::size_t slots_in_use = 0;

}  // namespace

Scratch::Scratch() : outer_(slots_in_use) {}

Scratch::~Scratch() { slots_in_use = outer_; }

void* Scratch::bytes(Index count) {
  if (slots_in_use == slots.size()) slots.emplace_back();
  Slot& slot = slots[slots_in_use++];
  if (kExactSizes || slot.size < count) {
    slot.memory.reset(::operator new(count, kCacheLine));
    slot.size = count;
  }
  return slot.memory.get();
}

void run_parts(Index parts, void (*function)(const void*, Index), const void* context) {
  if (parts == 1) return function(context, 0);
  std::atomic<bool> failed{false};
#pragma omp parallel for num_threads(parts) schedule(static)
  for (Index part = 0; part < parts; ++part) {
    try {
      function(context, part);
    } catch (const std::bad_alloc&) {
      failed = true;
    }
  }
  if (failed) throw std::bad_alloc();
}

}  // namespace astm
