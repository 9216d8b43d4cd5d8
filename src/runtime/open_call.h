#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "runtime/storage_value.h"
#include "step/keeper.h"
#include "step/stopwatch.h"

namespace lowtide::runtime {

class CallRecipe;

// Runs a block again on these tensor arguments, and returns every tensor that autograd saves on the way, in order.
using Repeat = std::function<std::vector<at::Tensor>(std::vector<at::Tensor>)>;

// A block's forward pass while it runs. If some of its kernels have no recipe, running all of it again becomes the
// recipe of what it saves. All of it is used under the runtime's lock.
class OpenCall {
 public:
  // `state` is the block's parameters and buffers. Calls of one `block` share the result of checking a first replay.
  OpenCall(std::int64_t block, const std::vector<at::Tensor>& arguments, const std::vector<at::Tensor>& state);
  OpenCall(const OpenCall&) = delete;
  OpenCall& operator=(const OpenCall&) = delete;
  ~OpenCall();

  void use(StorageValue& value);
  // Every pack is reported, with null for a tensor that is kept whole.
  void add_save(step::Save* save) { call_.saves.push_back(save); }
  void remove_save(const step::Save& save);
  // The call has done something that must not happen twice.
  void forbid() { repeatable_ = false; }

  // Returns whether `repeat` has been kept.
  bool finish(const std::vector<at::Tensor>& results, Repeat repeat);

 private:
  void adopt_outside_values(const std::vector<at::Tensor>& results);

  std::shared_ptr<CallRecipe> recipe_;
  step::Call call_;
  step::Stopwatch watch_;
  double queued_seconds_ = 0;
  std::vector<std::pair<c10::VariableVersion, std::uint32_t>> versions_;
  bool repeatable_ = true;
};

}  // namespace lowtide::runtime
