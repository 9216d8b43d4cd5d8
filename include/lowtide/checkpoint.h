#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <memory>
#include <string_view>
#include <utility>

#include "lowtide/policy.h"

namespace lowtide {

namespace detail {

// What the copies of one checkpointed function share.
class Checkpointer {
  struct State;

 public:
  // While it lives, the policy governs the tensors that this thread makes.
  class Region {
   public:
    explicit Region(const Checkpointer& owner);
    Region(const Region&) = delete;
    Region& operator=(const Region&) = delete;
    ~Region() noexcept(false);

   private:
    State* state_ = nullptr;
    int exceptions_;
  };

  Checkpointer(Policy policy, const std::filesystem::path& offload_dir);

  // Calls a callable, or the forward() of a module, of a module holder or of a pointer to a module.
  template <typename Function, typename... Arguments>
  auto operator()(Function& function, Arguments&&... arguments) const {
    const Region region(*this);
    if constexpr (requires { function->forward(std::forward<Arguments>(arguments)...); }) {
      return function->forward(std::forward<Arguments>(arguments)...);
    } else if constexpr (requires { function.forward(std::forward<Arguments>(arguments)...); }) {
      return function.forward(std::forward<Arguments>(arguments)...);
    } else {
      return function(std::forward<Arguments>(arguments)...);
    }
  }

 private:
  std::shared_ptr<State> state_;
};

}  // namespace detail

// Wraps a callable or a module so that its activations are kept, recomputed or offloaded as `policy` says. The function
// itself runs once; the backward pass replays its recorded kernels. Throws std::invalid_argument for an unsuitable
// `offload_dir`.
template <typename Function>
[[nodiscard]] auto checkpoint(Function function, Policy policy = {}, const std::filesystem::path& offload_dir = {}) {
  return [function = std::move(function), region = detail::Checkpointer(std::move(policy), offload_dir)](
             auto&&... arguments) mutable { return region(function, std::forward<decltype(arguments)>(arguments)...); };
}

// Chains a torch::nn::Sequential, or any range of callables or modules from tensor to tensor, each in a region of its
// own.
template <typename Sequence>
[[nodiscard]] auto checkpoint_sequential(Sequence sequence, Policy policy = {},
                                         const std::filesystem::path& offload_dir = {}) {
  return [sequence = std::move(sequence),
          region = detail::Checkpointer(std::move(policy), offload_dir)](at::Tensor value) mutable {
    if constexpr (requires { sequence->begin(); }) {
      for (auto& module : *sequence) value = region(module, value);
    } else {
      for (auto& function : sequence) value = region(function, value);
    }
    return value;
  };
}

// Gives `tensor` a name for policies to refer to, and returns it.
at::Tensor checkpoint_name(const at::Tensor& tensor, std::string_view name);

}  // namespace lowtide
