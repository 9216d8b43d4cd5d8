#include "runtime/storage_value.h"

#include <unordered_map>

#include "base/checksum.h"
#include "platform/page_pool.h"
#include "runtime/accelerator.h"
#include "runtime/layout.h"

namespace lowtide::runtime {
namespace {

// A value's weak reference keeps its key's address from being used again.
std::unordered_map<const c10::StorageImpl*, StorageValue*>& claims() {
  static auto* const map = new std::unordered_map<const c10::StorageImpl*, StorageValue*>;
  return *map;
}

void (*pointer_callback)(c10::StorageImpl*) = nullptr;

// Returns false if the storage has another materializer, as a copy-on-write one does.
template <typename Storage>
bool set_tripwire([[maybe_unused]] Storage& storage, [[maybe_unused]] bool on, [[maybe_unused]] bool ours) {
  if constexpr (HasMaterializer<Storage>) {
    if (storage.has_materializer() && !ours) return false;
    storage.clear_materializer();
    if (on) storage.set_materializer(pointer_callback);
  }
  return true;
}

std::uint64_t checksum_of(const c10::Storage& storage, std::size_t offset, std::size_t bytes) {
  return checksum(static_cast<const char*>(storage.data()) + offset, bytes);
}

}  // namespace

std::int64_t footprint(const c10::Storage& storage) {
  return static_cast<std::int64_t>(storage.device().is_cpu() ? platform::PagePool::footprint(storage.nbytes())
                                                             : storage.nbytes());
}

StorageValue::StorageValue(const c10::Storage& storage)
    : weak_(storage.getWeakStorageImpl()), device_(storage.device()), storage_bytes_(storage.nbytes()) {
  bytes = footprint(storage);
  if (!device_.is_cpu() && this_thread().forward_depth > 0) Accelerator::of(device_).streams().all();
}

StorageValue::~StorageValue() { unclaim(); }

StorageValue* StorageValue::find(const c10::StorageImpl* storage) {
  const auto found = claims().find(storage);
  return found == claims().end() ? nullptr : found->second;
}

void StorageValue::on_pointer(void (*callback)(c10::StorageImpl*)) { pointer_callback = callback; }

void StorageValue::claim() {
  claims()[weak_._unsafe_get_target()] = this;
  claimed_ = true;
}

void StorageValue::unclaim() {
  if (!std::exchange(claimed_, false)) return;
  disarm();
  claims().erase(weak_._unsafe_get_target());
}

c10::Storage StorageValue::storage() const { return strong_ ? strong_ : c10::Storage(weak_.lock()); }

bool StorageValue::lives_in(const c10::weak_intrusive_ptr<c10::StorageImpl>& original) const {
  return claimed_ && weak_ == original;
}

void StorageValue::point_at(c10::Storage storage) {
  unclaim();
  weak_ = storage.getWeakStorageImpl();
  strong_ = std::move(storage);
  escaped = false;
}

std::string StorageValue::mismatch(const char* what) const {
  return "lowtide recomputed an activation" + (label.module.empty() ? "" : " of " + label.module.text()) +
         (label.op.empty() ? "" : " (" + label.op.text() + ")") + " and got other " + what +
         " than in the forward pass, so the gradients would be wrong. Either the code is not deterministic, or a "
         "tensor was changed through a raw pointer. Keep it with a policy, or give offload_dir and offload it.";
}

void StorageValue::adopt(c10::Storage storage) {
  const bool same_size = storage.nbytes() == storage_bytes_;
  if (!same_size || (expected_ && checksum_of(storage, saved_offset_, saved_bytes_) != *expected_)) {
    throw std::runtime_error(mismatch(same_size ? "values" : "sizes"));
  }
  if (fingerprint_) {
    fingerprint_->expect(storage, mismatch("values") + " On a GPU this is noticed late: the last update may be wrong.");
    // A call is checked only the first time, and trusted from then on.
    if (recipe->whole_call) check_fingerprints(true);
  }
  // A result that is a view of something known, such as an input, needs memory of its own.
  point_at(find(storage.unsafeGetStorageImpl()) ? copy_storage(storage) : std::move(storage));
  if (!device_.is_cpu()) Accelerator::of(device_).share(strong_);
  claim();
  arm();
}

void StorageValue::refresh_size(step::Ledger& ledger) {
  const c10::Storage now = storage();
  if (!now || now.nbytes() == storage_bytes_) return;
  storage_bytes_ = now.nbytes();
  if (!sharded) ledger.resize(*this, footprint(now));
}

void StorageValue::arm() {
  if (!claimed_ || escaped || weak_.expired()) return;
  armed_ = set_tripwire(*weak_._unsafe_get_target(), true, armed_);
  escaped = !armed_;
}

void StorageValue::disarm() {
  if (!std::exchange(armed_, false)) return;
  if (const auto alive = weak_.lock()) set_tripwire(*alive, false, true);
}

void StorageValue::seal() {
  if (!seal_ && device_.is_cpu()) seal_ = checksum_of(storage(), 0, storage_bytes_);
}

void StorageValue::check_seal() const {
  if (!seal_ || storage().nbytes() != storage_bytes_ || checksum_of(storage(), 0, storage_bytes_) == *seal_) return;
  throw std::runtime_error("lowtide cannot recompute an activation, because an input of " +
                           std::to_string(storage_bytes_) +
                           " bytes has been changed since the forward pass through a raw pointer or a NumPy array. "
                           "Change it after the backward pass, or give the model a clone of it.");
}

void StorageValue::note_saved_part(const at::Tensor& tensor) {
  if (!tensor.is_non_overlapping_and_dense() || tensor.nbytes() <= saved_bytes_) return;
  saved_offset_ = tensor.storage_offset() * tensor.itemsize();
  saved_bytes_ = tensor.nbytes();
  expected_.reset();
  fingerprint_.reset();
}

bool StorageValue::shared() const { return weak_.use_count() > (strong_ ? 1U : 0U); }

void StorageValue::hold(bool strongly) { strong_ = strongly ? c10::Storage(weak_.lock()) : c10::Storage(); }

void StorageValue::forget(bool for_replay) {
  if (for_replay && strong_ && recipe && !unstable && !expected_ && static_cast<TensorRecipe&>(*recipe).doubted()) {
    if (device_.is_cpu()) {
      expected_ = checksum_of(strong_, saved_offset_, saved_bytes_);
    } else if (!fingerprint_ && saved_bytes_ > 0) {
      fingerprint_ = Fingerprint::of(strong_, saved_offset_, saved_bytes_);
    }
  }
  unclaim();
  strong_ = {};
  weak_.reset();
}

void StorageValue::duplicate() {
  disarm();
  point_at(copy_storage(storage()));
}

std::shared_ptr<step::Store> StorageValue::own_store() const {
  return device_.is_cpu() ? nullptr : Accelerator::of(device_).store(nullptr);
}

void StorageValue::start_write(step::Store& store) {
  auto& target = static_cast<TensorStore&>(store);
  stored_ = device_.is_cpu() ? target.write(strong_) : Accelerator::of(device_).write(strong_, target);
}

void StorageValue::start_read() {
  point_at(new_storage(storage_bytes_, device_));
  stored_->start_read(strong_);
}

void StorageValue::finish_copy() {
  stored_->wait();
  if (resident) return;
  claim();
  arm();
}

}  // namespace lowtide::runtime
