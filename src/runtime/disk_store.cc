#include <ATen/Parallel.h>
#include <unistd.h>

#include <chrono>
#include <map>
#include <mutex>

#include "platform/process.h"
#include "platform/spill_file.h"
#include "runtime/store.h"

namespace lowtide::runtime {
namespace {

class DiskBytes final : public StoredBytes {
 public:
  DiskBytes(std::shared_ptr<platform::SpillFile> file, const c10::Storage& source)
      : file_(std::move(file)), extent_(file_->reserve(source.nbytes())), copy_(file_->write(extent_, source.data())) {}

  ~DiskBytes() override {
    if (copy_.valid()) copy_.wait();
    file_->release(extent_);
  }

  void start_read(c10::Storage target) override { copy_ = file_->read(extent_, target.mutable_data()); }

  [[nodiscard]] bool done() const override {
    return !copy_.valid() || copy_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  void wait() override {
    if (copy_.valid()) copy_.get();
  }

 private:
  std::shared_ptr<platform::SpillFile> file_;
  platform::SpillFile::Extent extent_;
  std::future<void> copy_;
};

class DiskStore final : public TensorStore {
 public:
  explicit DiskStore(const std::filesystem::path& folder)
      : file_(new platform::SpillFile(folder), [owner = getpid()](platform::SpillFile* file) {
          if (getpid() == owner) delete file;  // A forked child has none of the threads that this would join.
        }) {}

  [[nodiscard]] Tier tier() const override {
    Tier tier = file_->tier();
    // A kernel's threads wait for each other, so while a copy has the processor of one, all stand still.
    if (at::get_num_threads() >= platform::processor_count()) {
      tier.compute_seconds_per_byte = file_->processor_seconds_per_byte();
    }
    return tier;
  }

  [[nodiscard]] std::shared_ptr<platform::SpillFile> file() const override { return file_; }

  [[nodiscard]] std::unique_ptr<StoredBytes> write(const c10::Storage& source) override {
    return std::make_unique<DiskBytes>(file_, source);
  }

 private:
  std::shared_ptr<platform::SpillFile> file_;
};

}  // namespace

std::shared_ptr<TensorStore> disk_store(const std::filesystem::path& folder) {
  static std::mutex mutex;
  static auto* const stores = new std::map<std::filesystem::path, std::weak_ptr<TensorStore>>;
  const std::lock_guard lock(mutex);
  std::erase_if(*stores, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<TensorStore>& known = (*stores)[std::filesystem::absolute(folder)];
  std::shared_ptr<TensorStore> store = known.lock();
  if (!store) known = store = std::make_shared<DiskStore>(folder);
  return store;
}

}  // namespace lowtide::runtime
