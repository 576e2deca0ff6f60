#include "cpu/runtime.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

// What GCC makes of `#pragma omp parallel`, and every OpenMP library offers. Clang's own translation needs
// libomp, whose threads would compete with those of the libgomp that PyTorch brings on Linux.
extern "C" {
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_thread_num();
int omp_get_num_threads();
}

namespace astm {
namespace {

constexpr std::size_t kHugePage = 2 << 20;

#ifdef __SANITIZE_ADDRESS__
constexpr bool kChunkEach = true;  // so that the sanitizer knows where each buffer ends
#else
constexpr bool kChunkEach = false;
#endif

constexpr std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

struct Chunk {
  std::unique_ptr<void, void (*)(void*)> memory{nullptr, std::free};
  std::size_t size = 0;

  // On huge pages, buffers that are neighbours in a chunk cannot evict each other from L2.
  void replace(std::size_t at_least) {
    const std::size_t wanted = kChunkEach ? at_least : round_up(at_least + 1, kHugePage);
    void* fresh = nullptr;
    if (posix_memalign(&fresh, kChunkEach ? kCacheLine : kHugePage, wanted)) throw std::bad_alloc();
    if (!kChunkEach) prefer_huge_pages(fresh, wanted);
    memory.reset(fresh);
    size = wanted;
  }
};

// A thread's buffers form a stack over these chunks.
thread_local std::vector<Chunk> chunks;
thread_local Scratch::Top top;

}  // namespace

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] std::size_t size) {
#ifdef MADV_HUGEPAGE
  madvise(memory, size, MADV_HUGEPAGE);
#endif
}

Scratch::Scratch() : outer_(top) {}

Scratch::~Scratch() { top = outer_; }

void* Scratch::bytes(std::size_t count) {
  if (kChunkEach || top.chunks == 0 || top.used + count > chunks[top.chunks - 1].size) {
    if (top.chunks == chunks.size()) chunks.emplace_back();
    if (kChunkEach || chunks[top.chunks].size <= count) chunks[top.chunks].replace(count);
    top = {top.chunks + 1, 0};
  }
  void* buffer = static_cast<char*>(chunks[top.chunks - 1].memory.get()) + top.used;
  top.used += round_up(count, kCacheLine);
  return buffer;
}

#ifndef ASTM_HAS_THREADS
void run_parts(Index parts, void (*function)(const void*, Index), const void* context) {
  for (Index part = 0; part < parts; ++part) function(context, part);
}
#else
void run_parts(Index parts, void (*function)(const void*, Index), const void* context) {
  if (parts == 1) return function(context, 0);
  std::atomic<bool> failed{false};
  auto share = [&] {
    // The team may have fewer threads than were asked for.
    for (Index part = omp_get_thread_num(); part < parts; part += omp_get_num_threads()) {
      try {
        function(context, part);
      } catch (const std::bad_alloc&) {
        failed = true;
      }
    }
  };
  GOMP_parallel([](void* data) { (*static_cast<decltype(share)*>(data))(); }, &share, parts, 0);
  if (failed) throw std::bad_alloc();
}
#endif

}  // namespace astm
