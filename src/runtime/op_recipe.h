#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <vector>

#include "runtime/kernel_state.h"
#include "runtime/layout.h"
#include "runtime/op_table.h"
#include "runtime/storage_value.h"

namespace lowtide::runtime {

// Where a tensor stands among an op's arguments.
struct ArgumentPlace {
  std::size_t argument = 0;
  int element = -1;  // In a list.
};

// Calls `visit(tensor, place)` for each tensor in `values`, those in lists too.
template <typename Visit>
void for_each_tensor(c10::ArrayRef<c10::IValue> values, Visit visit) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i].isTensor()) {
      visit(values[i].toTensor(), ArgumentPlace{i});
    } else if (values[i].isList()) {
      const c10::ArrayRef<c10::IValue> list = values[i].toListRef();
      for (std::size_t j = 0; j < list.size(); ++j) {
        if (list[j].isTensor()) visit(list[j].toTensor(), ArgumentPlace{i, static_cast<int>(j)});
      }
    }
  }
}

// One call of an audited kernel, without its tensors.
class OpRecipe final : public TensorRecipe {
 public:
  enum class Source : std::uint8_t {
    input,   // One of Recipe::inputs.
    blank,   // Fresh memory, which the op overwrites.
    hollow,  // No memory: only the shape matters.
    none,    // Left out.
  };

  OpRecipe(const OpInfo& info, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
           c10::ArrayRef<c10::IValue> arguments, c10::Device device);

  // Each plain tensor among the arguments must be replaced by one of these calls.
  void set_source(ArgumentPlace place, const at::Tensor& tensor, Source source, std::size_t input = 0);
  // For each of Recipe::outputs in turn: which of the op's results it is, counting those in lists.
  void add_result(std::size_t index) { results_.push_back(index); }

  void run() override;
  [[nodiscard]] bool doubted() const override { return !has_tripwire; }

 private:
  struct Slot {
    ArgumentPlace place;
    Layout layout;
    Source source;
    std::size_t input;
  };

  [[nodiscard]] c10::Stack build_stack() const;

  const OpInfo& info_;
  c10::OperatorHandle op_;
  c10::DispatchKeySet keys_;
  c10::Stack arguments_;
  KernelState state_;
  std::vector<Slot> slots_;
  c10::SmallVector<std::size_t, 4> results_;
};

}  // namespace lowtide::runtime
