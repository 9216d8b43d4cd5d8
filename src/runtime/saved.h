#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>

#include "runtime/layout.h"
#include "step/live_value.h"

namespace lowtide::runtime {

// What autograd keeps in place of a tensor that it has saved.
class Saved {
 public:
  explicit Saved(const at::Tensor& tensor);
  Saved(const Saved&) = delete;
  Saved& operator=(const Saved&) = delete;
  ~Saved();

  // Throws if the tensor has been changed in place, as autograd does when there are no hooks.
  [[nodiscard]] at::Tensor unpack();

 private:
  at::Tensor whole_;  // For what the runtime does not manage.
  std::optional<Layout> layout_;
  std::unique_ptr<step::Save> save_;
  c10::VariableVersion version_;
  std::uint32_t saved_version_;
  c10::DimVector sizes_;
};

}  // namespace lowtide::runtime
