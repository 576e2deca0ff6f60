// A recorded sequence of kernel calls, which runs again on other memory without a return to Python.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <vector>

#include "cpu/runtime.h"

namespace astm {

class Program {
 public:
  // The program that this thread's calls are added to, if any.
  static inline thread_local Program* recording = nullptr;

  template <class Result, class... Args>
  void add(Result (*kernel)(Args...), Args... args) {
    Call& call = calls_.emplace_back();
    (call.append(args), ...);
    call.kernel = [kernel](const Index* field) {
      std::apply(kernel, std::tuple<Args...>{read<Args>(field)...});
    };
  }

  // Each of these addresses becomes its offset in the workspace.
  void relocate(const std::unordered_map<Index, Index>& offsets) {
    for (Call& call : calls_) {
      for (const std::size_t index : call.may_be_address) {
        if (const auto found = offsets.find(call.fields[index]); found != offsets.end()) {
          call.fields[index] = found->second;
          call.offsets.push_back(index);
        }
      }
    }
  }

  // One copy shares each call among the threads, as recorded. Several copies have a thread and a workspace
  // each, `distance` bytes apart, and never wait for one another.
  void run(Index workspace, Index copies, Index distance) const {
    parallel(copies, [&](Index copy) {
      std::vector<Index> fields;
      for (const Call& call : calls_) {
        fields = call.fields;
        for (const std::size_t index : call.offsets) fields[index] += workspace + copy * distance;
        for (const std::size_t index : call.threads) fields[index] = copies > 1 ? 1 : fields[index];
        call.kernel(fields.data());
      }
    });
  }

 private:
  template <class T>
  static constexpr std::size_t kFields = (sizeof(T) + sizeof(Index) - 1) / sizeof(Index);

  template <class T>
  static T read(const Index*& field) {
    T value;
    std::memcpy(&value, field, sizeof value);
    field += kFields<T>;
    return value;
  }

  struct Call {
    std::function<void(const Index*)> kernel;
    std::vector<Index> fields;                                  // of the arguments
    std::vector<std::size_t> may_be_address, offsets, threads;  // indices of fields

    template <class T>
    void append(T value) {
      const std::size_t first = fields.size();
      fields.resize(first + kFields<T>);
      std::memcpy(&fields[first], &value, sizeof value);
      if (std::is_same_v<T, Batch>) threads.push_back(first + offsetof(Batch, threads) / sizeof(Index));
      for (std::size_t i = first; !std::is_arithmetic_v<T> && i < fields.size(); ++i)
        may_be_address.push_back(i);
    }
  };

  std::vector<Call> calls_;
};

}  // namespace astm
