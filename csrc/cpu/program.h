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
    call.kernel = [kernel](const Index* word) {
      std::apply(kernel, std::tuple<Args...>{read<Args>(word)...});
    };
  }

  // Each of these addresses becomes its offset in the workspace.
  void relocate(const std::unordered_map<Index, Index>& offsets) {
    for (Call& call : calls_) {
      for (const std::size_t index : call.may_be_address) {
        if (const auto found = offsets.find(call.words[index]); found != offsets.end()) {
          call.words[index] = found->second;
          call.offsets.push_back(index);
        }
      }
    }
  }

  // One copy shares each call among the threads, as recorded. Several copies have a thread and a workspace
  // each, `distance` bytes apart, and never wait for one another.
  void run(Index workspace, Index copies, Index distance) const {
    parallel(copies, [&](Index copy) {
      std::vector<Index> words;
      for (const Call& call : calls_) {
        words = call.words;
        for (const std::size_t index : call.offsets) words[index] += workspace + copy * distance;
        for (const std::size_t index : call.threads) words[index] = copies > 1 ? 1 : words[index];
        call.kernel(words.data());
      }
    });
  }

 private:
  template <class T>
  static constexpr std::size_t kWords = (sizeof(T) + sizeof(Index) - 1) / sizeof(Index);

  template <class T>
  static T read(const Index*& word) {
    T value;
    std::memcpy(&value, word, sizeof value);
    word += kWords<T>;
    return value;
  }

  struct Call {
    std::function<void(const Index*)> kernel;
    std::vector<Index> words;                                   // of the arguments
    std::vector<std::size_t> may_be_address, offsets, threads;  // indices of words

    template <class T>
    void append(T value) {
      const std::size_t first = words.size();
      words.resize(first + kWords<T>);
      std::memcpy(&words[first], &value, sizeof value);
      if (std::is_same_v<T, Batch>) threads.push_back(first + offsetof(Batch, threads) / sizeof(Index));
      for (std::size_t i = first; !std::is_arithmetic_v<T> && i < words.size(); ++i)
        may_be_address.push_back(i);
    }
  };

  std::vector<Call> calls_;
};

}  // namespace astm
