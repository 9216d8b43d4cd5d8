#pragma once

#include <functional>
#include <optional>

#include "device/device.h"

namespace lowtide::device {

// Holds the reserved bytes under a limit. The allocator's cap enforces it. The gate evicts ahead of each allocation so
// that the cap is seldom met, since meeting it synchronises the device.
class MemoryGate {
 public:
  // Frees about `bytes` of tensors, and returns how much it has freed: zero if nothing is left.
  using Evict = std::function<std::int64_t(std::int64_t bytes)>;
  // Returns false if it has run out of memory.
  using Attempt = std::function<bool()>;

  struct Outcome {
    enum class Kind : std::uint8_t { done, over_budget, device_full };
    Kind kind = Kind::done;
    std::int64_t before_bytes = 0;  // Allocated when the last attempt began.
    std::int64_t taken_bytes = 0;   // The most that the attempt can have had on top of that.
    std::int64_t unseen_bytes = 0;  // Allocated since the run before, outside any.
    Usage usage;                    // At its end.
  };

  MemoryGate(Device& device, Evict evict) : device_(device), evict_(std::move(evict)) {}

  // The cap stays until the limit changes.
  void set_limit(std::optional<std::int64_t> limit_bytes);
  void begin_step();

  // Evicts until `bytes` more fit with a margin. Returns whether they fit at all.
  bool make_room(std::int64_t bytes);
  // Makes room for the `bytes` that the attempt is expected to take, and runs it. If it fails and is `repeatable`, it
  // runs again with more evicted, and at last with all.
  Outcome run(std::int64_t bytes, bool repeatable, const Attempt& attempt);

  [[nodiscard]] std::optional<std::int64_t> limit_bytes() const { return limit_bytes_; }
  // What tensors may take of a limit. It changes seldom, since each change calls for a new plan.
  [[nodiscard]] std::int64_t usable_bytes(std::int64_t limit_bytes) const;
  // After an allocation has failed: whether the device itself had more to give than the cap allows.
  [[nodiscard]] bool is_to_blame(const Usage& usage) const;

 private:
  Usage clear(Usage usage, std::int64_t bytes);
  void note_fragmentation(const Usage& usage);

  Device& device_;
  Evict evict_;
  std::optional<std::int64_t> limit_bytes_;
  bool capped_ = false;
  int lost_shares_ = 0;  // Of the limit, to fragmentation.
  bool widened_ = false;
  int steps_ = 0;
  std::optional<Usage> last_;  // At the end of the step's latest run.
};

}  // namespace lowtide::device
