#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <string_view>
#include <utility>

#include "lowtide/policy.h"

namespace lowtide {

namespace detail {

// While it lives, a policy governs the tensors that this thread makes.
class Region {
 public:
  Region(const Policy& policy, const std::filesystem::path& offload_dir);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region() noexcept(false);

 private:
  int exceptions_;
};

}  // namespace detail

// Wraps a callable or a module holder so that its activations are kept, recomputed or offloaded as `policy` says.
// The function itself runs once; the backward pass replays its recorded kernels.
template <typename Function>
[[nodiscard]] auto checkpoint(Function function, Policy policy = {}, std::filesystem::path offload_dir = {}) {
  return [function = std::move(function), policy = std::move(policy),
          offload_dir = std::move(offload_dir)](auto&&... arguments) mutable {
    const detail::Region region(policy, offload_dir);
    return function(std::forward<decltype(arguments)>(arguments)...);
  };
}

// Gives `tensor` a name for policies to refer to, and returns it.
at::Tensor checkpoint_name(const at::Tensor& tensor, std::string_view name);

}  // namespace lowtide
