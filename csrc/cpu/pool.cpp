// Memory for large tensors. The system allocator unmaps such blocks when they are freed, so that every step
// would fault them in again. This pool keeps them, within a bound, until they have been idle for a while.
#include <pthread.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <list>
#include <mutex>
#include <thread>
#include <vector>

#include "cpu/runtime.h"

namespace astm {
namespace {

namespace py = pybind11;
using Clock = std::chrono::steady_clock;

constexpr std::size_t kPage = 4096;
constexpr std::size_t kPooledFrom = 128 << 10;  // the system allocator reuses smaller blocks itself
constexpr std::size_t kAllowance = 32 << 20;    // the pool holds at most 9/8 of its peak use, and this

struct Block {
  char* memory;
  std::size_t size;
  Clock::time_point returned;
};

// A block travels in a list of its own, so that returning it allocates nothing and cannot fail.
using Blocks = std::list<Block>;

class Pool {
 public:
  // Never destroyed: tensors and the janitor may outlive static objects.
  static Pool& instance() {
    static Pool* pool = new Pool;
    return *pool;
  }

  Blocks take(std::size_t size) {
    const std::lock_guard lock(mutex_);
    Blocks taken;
    const auto fits = [&](const Block& block) { return size <= block.size && block.size <= size + size / 8; };
    if (const auto found = std::find_if(idle_.begin(), idle_.end(), fits); found != idle_.end()) {
      taken.splice(taken.end(), idle_, found);
    } else {
      const std::size_t peak = std::max(peak_, used_ + size);
      while (!idle_.empty() && held_ + size > peak + peak / 8 + kAllowance) unmap_oldest();
      taken.emplace_back();
      taken.front() = {map(size), size, {}};
    }
    used_ += taken.front().size;
    peak_ = std::max(peak_, used_);
    return taken;
  }

  void give(Blocks& blocks) {
    const std::lock_guard lock(mutex_);
    used_ -= blocks.front().size;
    blocks.front().returned = Clock::now();
    idle_.splice(idle_.begin(), blocks);
    if (janitor_runs_) return;
    try {
      std::thread(&Pool::janitor, this).detach();
      janitor_runs_ = true;
    } catch (const std::exception&) {
      unmap_idle(Clock::duration::zero());
    }
  }

  void release() {
    const std::lock_guard lock(mutex_);
    unmap_idle(Clock::duration::zero());
  }

  std::pair<std::size_t, std::size_t> usage() {
    const std::lock_guard lock(mutex_);
    return {used_, held_};
  }

 private:
  static constexpr std::chrono::seconds kIdleLimit{5};

  Pool() {
    pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                   [] {
                     instance().janitor_runs_ = false;
                     instance().mutex_.unlock();
                   });
  }

  char* map(std::size_t size) {
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
      if (idle_.empty()) throw std::bad_alloc();
      unmap_idle(Clock::duration::zero());
      return map(size);
    }
    prefer_huge_pages(memory, size);
    held_ += size;
    return static_cast<char*>(memory);
  }

  void unmap_oldest() {
    munmap(idle_.back().memory, idle_.back().size);
    held_ -= idle_.back().size;
    idle_.pop_back();
  }

  void unmap_idle(Clock::duration limit) {
    while (!idle_.empty() && Clock::now() - idle_.back().returned >= limit) {
      unmap_oldest();
      peak_ = std::min(peak_, held_);
    }
  }

  void janitor() {
    for (bool more = true; more;) {
      std::this_thread::sleep_for(std::chrono::seconds(1));
      const std::lock_guard lock(mutex_);
      unmap_idle(kIdleLimit);
      more = janitor_runs_ = !idle_.empty();
    }
  }

  std::mutex mutex_;
  Blocks idle_;  // the last one returned comes first, since it may still be in the cache
  std::size_t used_ = 0, held_ = 0, peak_ = 0;
  bool janitor_runs_ = false;
};

// DLPack's DLManagedTensor, through which torch adopts memory and later hands it back, without the GIL.
struct ManagedTensor {
  void* data = nullptr;
  std::int32_t device_type = 1, device_id = 0, dimensions = 0;  // the CPU
  std::uint8_t type_code = 2, bits = 32;                        // float32
  std::uint16_t lanes = 1;
  std::int64_t *shape = nullptr, *strides = nullptr;
  std::uint64_t byte_offset = 0;
  void* context = nullptr;
  void (*deleter)(ManagedTensor*) = nullptr;
};

struct Loan : ManagedTensor {
  std::vector<std::int64_t> sizes;
  Blocks block;  // empty for a small tensor

  explicit Loan(std::vector<std::int64_t> of_shape) : sizes(std::move(of_shape)) {
    std::size_t bytes = sizeof(float);
    for (const std::int64_t size : sizes) {
      if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes) || bytes > SIZE_MAX / 4)
        throw std::bad_alloc();
    }
    if (bytes < kPooledFrom) {
      if (posix_memalign(&data, kCacheLine, bytes)) throw std::bad_alloc();
    } else {
      block = Pool::instance().take((bytes / kPage + 2) * kPage);
      // Tensors that a kernel reads side by side would otherwise compete for the same cache sets.
      char* memory = block.front().memory;
      data = memory + reinterpret_cast<std::uintptr_t>(memory) / kPage % 61 * kCacheLine;
    }
    shape = sizes.data();
    dimensions = sizes.size();
    deleter = [](ManagedTensor* self) { delete static_cast<Loan*>(self); };
  }

  ~Loan() { block.empty() ? std::free(data) : Pool::instance().give(block); }
};

// A capsule that torch.from_dlpack must consume.
py::capsule allocate(std::vector<std::int64_t> shape) {
  return py::capsule(static_cast<ManagedTensor*>(new Loan(std::move(shape))), "dltensor");
}

}  // namespace

void bind_pool(py::module_& module) {
  module.def("allocate", allocate);
  module.def("release_memory", [] { Pool::instance().release(); });
  module.def("pool_usage", [] { return Pool::instance().usage(); });
}

}  // namespace astm
