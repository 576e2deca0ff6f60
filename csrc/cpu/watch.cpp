// Copies of dictionaries and of memory, which tell later whether the originals have changed.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>
#include <vector>

#include "cpu/runtime.h"

namespace astm {
namespace {

namespace py = pybind11;

// Whether the dictionaries' keys and values, in turn, are these very objects. It looks into none of them,
// since they have seldom stayed in the cache.
bool same_items(const py::list& tables, const py::list& objects) {
  PyObject **next = PySequence_Fast_ITEMS(objects.ptr()), **const end = next + objects.size();
  for (const py::handle table : tables) {
    PyObject *key = nullptr, *value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(table.ptr(), &position, &key, &value); next += 2) {
      if (end - next < 2 || next[0] != key || next[1] != value) return false;
    }
  }
  return next == end;
}

// Blocks of memory, each an address and a size, and the bytes that they held at first.
class MemoryCopy {
 public:
  explicit MemoryCopy(const std::vector<std::pair<Index, Index>>& blocks) {
    Index total = 0;
    for (const auto& [address, size] : blocks) total += size;
    bytes_.reserve(total);
    for (const auto& [address, size] : blocks) {
      const char* data = reinterpret_cast<const char*>(address);
      blocks_.push_back({data, Index(bytes_.size()), size});
      bytes_.insert(bytes_.end(), data, data + size);
    }
  }

  // The caller must know that the blocks still exist.
  bool is_current(Index threads) const {
    const Index total = bytes_.size();
    std::atomic<bool> same{true};
    parallel(threads, [&](Index part) {
      for (const Block& block : blocks_) {
        const Index begin = std::max(block.start, total * part / threads);
        const Index end = std::min(block.start + block.size, total * (part + 1) / threads);
        if (begin < end && std::memcmp(block.data + (begin - block.start), &bytes_[begin], end - begin))
          same = false;
      }
    });
    return same;
  }

 private:
  struct Block {
    const char* data;
    Index start, size;  // among the bytes
  };

  std::vector<Block> blocks_;
  std::vector<char> bytes_;
};

}  // namespace

void bind_watch(py::module_& module) {
  module.def("same_items", same_items);
  py::class_<MemoryCopy>(module, "MemoryCopy", py::module_local())
      .def(py::init<const std::vector<std::pair<Index, Index>>&>())
      .def("is_current", &MemoryCopy::is_current, py::call_guard<py::gil_scoped_release>());
}

}  // namespace astm
