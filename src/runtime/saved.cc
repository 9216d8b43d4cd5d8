#include "runtime/saved.h"

#include <c10/core/GradMode.h>

#include "runtime/open_call.h"
#include "runtime/runtime.h"
#include "runtime/tied_weights.h"

namespace lowtide::runtime {

Saved::Saved(const at::Tensor& tensor)
    : version_(tensor.unsafeGetTensorImpl()->version_counter()),
      saved_version_(version_.enabled() ? version_.current_version() : 0) {
  Runtime& runtime = Runtime::get();
  ThreadState& thread = this_thread();
  if (!tensor.is_nested()) sizes_ = c10::DimVector(tensor.sizes());
  // A parameter is kept as it is, so that it still follows assignments to its `data`.
  const bool parameter = tensor.requires_grad() && tensor.is_leaf();
  if (parameter || !is_plain(tensor) || runtime.forked() || thread.busy) {
    // An output that held its own node would never be freed.
    const c10::NoGradGuard no_grad;
    whole_ = tensor.is_leaf() ? tensor : tensor.detach();
    if (thread.call && !thread.busy) thread.call->add_save(nullptr);
    return;
  }
  sum_gradients_in_place(tensor);
  const Runtime::Lock lock = runtime.lock();
  if (tensor.dim() > 0) runtime.settle_device(tensor.device());
  StorageValue* known = StorageValue::find(tensor);
  StorageValue& value = known ? *known : runtime.meet(tensor);
  if (!has_tripwire && !tensor.storage().resizable()) runtime.keeper().ledger().cut(value);
  value.note_saved_part(tensor);
  value.arm();
  layout_.emplace(tensor);
  save_ = std::make_unique<step::Save>();
  runtime.keeper().save(value, *save_, thread.region);
  if (!thread.call) return;
  thread.call->use(value);
  thread.call->add_save(save_.get());
}

Saved::~Saved() {
  if (save_) Runtime::get().release(std::move(save_));
}

at::Tensor Saved::unpack() {
  TORCH_CHECK(!version_.enabled() || version_.current_version() == saved_version_,
              "one of the variables needed for gradient computation has been modified by an inplace operation: a "
              "tensor of shape ",
              c10::IntArrayRef(sizes_), " is at version ", version_.current_version(), "; expected version ",
              saved_version_, " instead. torch.autograd.set_detect_anomaly(True) shows which op saved it.");
  if (!save_) return whole_;
  Runtime& runtime = Runtime::get();
  TORCH_CHECK(!runtime.forked(), "A forked process cannot run the backward pass of its parent's forward pass under ",
              "lowtide. Run both passes in one process.");
  const Runtime::Lock lock = runtime.lock();
  runtime.unpack(*save_);
  at::Tensor tensor = layout_->view(static_cast<StorageValue*>(save_->value)->storage());
  if (version_.enabled()) tensor.unsafeGetTensorImpl()->set_version_counter(version_);
  return tensor;
}

}  // namespace lowtide::runtime
