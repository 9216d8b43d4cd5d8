// Runtime: its lock, and the values that stand for torch's storages.

#include <pthread.h>

#include <limits>

#include "runtime/autograd.h"
#include "runtime/layout.h"
#include "runtime/open_call.h"
#include "runtime/runtime.h"

namespace lowtide::runtime {

Runtime& Runtime::get() {
  // Never destroyed: saved tensors may be released after static destructors have run.
  static auto* const runtime = new Runtime;
  return *runtime;
}

Runtime::Runtime() {
  StorageValue::on_pointer(on_pointer);
  // A child has none of the threads, and perhaps a lock that one of them held. It runs as if there were no lowtide.
  pthread_atfork(nullptr, nullptr, [] {
    get().forked_ = true;
    get().watching_ = false;
  });
}

Runtime::Lock Runtime::lock() {
  Lock lock(mutex_);
  if (any_released_) {
    const std::lock_guard released_lock(released_mutex_);
    for (const auto& save : released_) keeper_.ledger().remove_save(*save);
    released_.clear();
    any_released_ = false;
  }
  return lock;
}

void Runtime::release(std::unique_ptr<step::Save> save) {
  if (forked_) return;
  // This thread may hold Python's lock, which the holder of ours may be waiting for.
  const Lock lock(mutex_, std::try_to_lock);
  OpenCall* call = this_thread().call;
  if (call) call->remove_save(*save);
  if (!lock || this_thread().busy) {
    const std::lock_guard released_lock(released_mutex_);
    released_.push_back(std::move(save));
    any_released_ = true;
    return;
  }
  keeper_.release(*save);
  update_watching();
}

void Runtime::update_watching() {
  watching_ = open_ || governed_ || forwards_ > 0 || !keeper_.ledger().values().empty();
}

std::unique_ptr<StorageValue> Runtime::make_value(const c10::Storage& storage) const {
  auto value = std::make_unique<StorageValue>(storage);
  value->counts = !open_ || storage.device() == device_;
  value->claim();
  return value;
}

StorageValue& Runtime::add_value(const c10::Storage& storage, const std::shared_ptr<step::Region>& origin) {
  return static_cast<StorageValue&>(keeper_.add_value(make_value(storage), origin));
}

StorageValue& Runtime::meet(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  const at::TensorBase& base = !tensor.is_inference() && tensor.is_view() ? tensor._base() : tensor;
  const bool parameter = state_.contains(storage.unsafeGetStorageImpl()) || (base.requires_grad() && base.is_leaf());
  if (parameter && governor()) governor()->load(storage);
  start_recording();
  std::unique_ptr<StorageValue> value = make_value(storage);
  value->met = true;
  value->label.parameter = parameter;
  value->label.module = this_thread().module;
  if (parameter && value->counts) met_parameter_bytes_ += value->bytes;
  return static_cast<StorageValue&>(keeper_.add_value(std::move(value)));
}

StorageValue& Runtime::overwrite(StorageValue& value, step::Keeper::Write write) {
  using Write = step::Keeper::Write;
  // Where nothing depends on the old contents, as with gradients and updates, the value simply goes on.
  if (write != Write::forward_op && !value.recipe && value.readers.empty() && value.copy == StorageValue::Copy::none) {
    value.unseal();
    return value;
  }
  const c10::Storage storage = value.storage();
  auto successor = std::make_unique<StorageValue>(storage);
  successor->counts = value.counts;
  successor->met = value.met && (value.label.parameter || write != Write::forward_op || !storage.resizable() ||
                                 this_thread().call != nullptr);
  successor->written = value.written || write != Write::by_pointer;
  successor->escaped = value.escaped;
  successor->sharded = value.sharded;
  if (value.sharded) successor->bytes = 0;
  // Memory that was allocated unseen and is filled here belongs to the region that fills it.
  if (write == Write::forward_op && !value.label.parameter && !value.origin && !value.wanted()) {
    value.origin = value.region = this_thread().region;
  }
  auto& next = static_cast<StorageValue&>(keeper_.overwrite(value, std::move(successor), write));
  next.claim();
  return next;
}

void Runtime::on_pointer(c10::StorageImpl* storage) {
  Runtime& runtime = get();
  if (runtime.forked_) return;
  const Lock lock = runtime.lock();
  StorageValue* value = StorageValue::find(storage);
  if (!value) return;
  value->disarm();
  if (!this_thread().busy) runtime.overwrite(*value, step::Keeper::Write::by_pointer).escaped = true;
}

void Runtime::name(const at::Tensor& tensor, step::Symbol name) {
  if (this_thread().forward_depth == 0 || this_thread().busy || unrecorded_ || !is_plain(tensor)) return;
  StorageValue* known = StorageValue::find(tensor);
  keeper_.name(known ? *known : meet(tensor), name, this_thread().region);
}

void Runtime::exclude(const at::Tensor& tensor) {
  if (!is_plain(tensor)) return;
  must_record_ = true;
  StorageValue* known = StorageValue::find(tensor);
  StorageValue& value = overwrite(known ? *known : meet(tensor), step::Keeper::Write::other_op);
  value.disarm();
  value.escaped = value.label.parameter = value.sharded = true;
  keeper_.ledger().resize(value, 0);
}

void Runtime::unpack(step::Save& save) {
  note_backward();
  keeper_.unpack(save);
  step::Pins pins(keeper_.ledger());
  pins.add(*save.value);
  force_eviction_if_asked();
}

void Runtime::force_eviction(double share, std::uint32_t seed) {
  forced_share_ = share;
  forced_random_.seed(seed + 1);
}

void Runtime::force_eviction_if_asked() {
  if (forced_share_ == 0 || std::generate_canonical<double, 32>(forced_random_) >= forced_share_) return;
  while (keeper_.free_memory(std::numeric_limits<std::int32_t>::max(), step::Keeper::Reach::cheap) > 0) {
  }
}

}  // namespace lowtide::runtime
