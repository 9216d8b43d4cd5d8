#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>

#include "runtime/fingerprint.h"
#include "runtime/store.h"
#include "step/ledger.h"

namespace lowtide::runtime {

// Whether this torch can call back when a writable pointer to a storage is handed out. Without that, what is
// recomputed is checked against checksums.
template <typename Storage>
concept HasMaterializer = requires(Storage storage) {
  storage.has_materializer();
};
inline constexpr bool has_tripwire = HasMaterializer<c10::StorageImpl>;

// A Recipe that can say whether its results should be compared with the originals.
class TensorRecipe : public step::Recipe {
 public:
  [[nodiscard]] virtual bool doubted() const = 0;
};

// A LiveValue in a torch storage. All of it is guarded by the runtime's mutex.
class StorageValue final : public step::LiveValue {
 public:
  // It stands for the storage from claim() on.
  explicit StorageValue(const c10::Storage& storage);
  ~StorageValue() override;

  // The value that a storage holds now, if the runtime knows it.
  [[nodiscard]] static StorageValue* find(const c10::StorageImpl* storage);
  [[nodiscard]] static StorageValue* find(const at::Tensor& plain) {
    return find(plain.storage().unsafeGetStorageImpl());
  }
  // Called with a storage whose tripwire has fired.
  static void on_pointer(void (*callback)(c10::StorageImpl*));

  void claim();
  [[nodiscard]] c10::Device device() const { return device_; }
  // Requires that it is resident.
  [[nodiscard]] c10::Storage storage() const;
  // Whether the framework's tensors on `original` still see this value.
  [[nodiscard]] bool lives_in(const c10::weak_intrusive_ptr<c10::StorageImpl>& original) const;
  // Takes a recipe's result. Throws if it differs from what was dropped.
  void adopt(c10::Storage storage);

  // After an op that may have resized the storage.
  void refresh_size(step::Ledger& ledger);
  // Before the bytes change, for a value that goes on standing for the storage.
  void unseal() {
    seal_ = expected_ = std::nullopt;
    fingerprint_.reset();
  }

  // The tripwire is off while a recorded op uses the storage.
  void arm();
  void disarm();

  // For a value that others may have pointers to: the first notes its checksum, and the second compares.
  void seal();
  void check_seal() const;
  // The part that autograd has saved, which is all that a replay must get right.
  void note_saved_part(const at::Tensor& tensor);

  [[nodiscard]] bool shared() const override;
  void hold(bool strongly) override;
  void forget(bool for_replay) override;
  void duplicate() override;
  [[nodiscard]] std::shared_ptr<step::Store> own_store() const override;
  void start_write(step::Store& store) override;
  void start_read() override;
  [[nodiscard]] bool copy_done() const override { return stored_->done(); }
  void finish_copy() override;
  void discard_copy() override { stored_.reset(); }

  bool met = false;       // No recorded op has made it.
  bool written = false;   // It, or a value before it in this storage, was written in place.
  bool escaped = false;   // A raw pointer to it is at large, so its bytes may change unseen.
  bool sharded = false;   // Its owner frees and refills the storage.
  bool unstable = false;  // Its kernel leaves some bytes undefined.

 private:
  void point_at(c10::Storage storage);
  void unclaim();
  [[nodiscard]] std::string mismatch(const char* what) const;

  c10::weak_intrusive_ptr<c10::StorageImpl> weak_;
  c10::Storage strong_;
  c10::Device device_;
  std::size_t storage_bytes_;
  std::unique_ptr<StoredBytes> stored_;  // After strong_, so that a copy ends before its memory is freed.
  std::optional<std::uint64_t> seal_;
  std::optional<std::uint64_t> expected_;
  std::optional<Fingerprint> fingerprint_;  // In its place, on an accelerator.
  std::size_t saved_offset_ = 0;
  std::size_t saved_bytes_ = 0;
  bool claimed_ = false;
  bool armed_ = false;
};

// Switches the tripwires of pinned values off while it lives.
class Disarmed {
 public:
  explicit Disarmed(const std::vector<step::LiveValue*>& values) : values_(values.begin(), values.end()) {
    for (step::LiveValue* value : values_) static_cast<StorageValue*>(value)->disarm();
  }
  Disarmed(const Disarmed&) = delete;
  Disarmed& operator=(const Disarmed&) = delete;
  ~Disarmed() {
    for (step::LiveValue* value : values_) static_cast<StorageValue*>(value)->arm();
  }

 private:
  c10::SmallVector<step::LiveValue*, 8> values_;
};

// What a storage of this size takes on its device.
[[nodiscard]] std::int64_t footprint(const c10::Storage& storage);

}  // namespace lowtide::runtime
