#pragma once

// The work and the scratch memory of PyTorch's kernels, from shapes alone.

#include <cstdint>
#include <string>
#include <vector>

#include "cost/cost_model.h"

namespace lowtide {

struct TensorShape {
  std::vector<std::int64_t> sizes;
  int element_bytes = 4;

  [[nodiscard]] std::int64_t elements() const;
  [[nodiscard]] std::int64_t bytes() const { return elements() * element_bytes; }
};

struct KernelCall {
  std::string op;                    // Such as "aten::addmm".
  std::vector<TensorShape> inputs;   // The tensor arguments, in order.
  std::vector<TensorShape> outputs;  // The tensors that it makes or writes.
};

[[nodiscard]] OpWork aten_work(const KernelCall& call);
// What the kernel allocates and frees again by itself.
[[nodiscard]] std::int64_t aten_scratch_bytes(const KernelCall& call, const DeviceProfile& device);

}  // namespace lowtide
