#include "device/memory_gate.h"

#include <algorithm>
#include <utility>

namespace lowtide::device {
namespace {

// The allocator reserves 20 MiB for a request of 1 to 10 MiB, and 2 MiB for a smaller one.
constexpr std::int64_t segment_bytes = 22 << 20;
constexpr int shares = 64;
constexpr int standing_shares = 2;
constexpr int most_lost_shares = 16;
// Without a cap, the cache is emptied whenever an op might outgrow it, so it must stay well short of the limit.
constexpr int uncapped_shares = 6;

}  // namespace

void MemoryGate::set_limit(std::optional<std::int64_t> limit_bytes) {
  if (limit_bytes != limit_bytes_) {
    capped_ = device_.set_cap(limit_bytes);
    limit_bytes_ = limit_bytes;
    lost_shares_ = steps_ = 0;
  }
  // The cap only keeps the cache from growing.
  if (limit_bytes_ && device_.usage().reserved_bytes > *limit_bytes_) device_.release_cache();
}

void MemoryGate::begin_step() {
  widened_ = false;
  ++steps_;
  last_.reset();
}

std::int64_t MemoryGate::usable_bytes(std::int64_t limit_bytes) const {
  const int lost = limit_bytes == limit_bytes_ ? lost_shares_ + (capped_ ? 0 : uncapped_shares) : 0;
  return limit_bytes - std::min(segment_bytes, limit_bytes / 8) - limit_bytes / shares * (standing_shares + lost);
}

bool MemoryGate::is_to_blame(const Usage& usage) const {
  return limit_bytes_ && capped_ && usage.reserved_bytes + device_.free_bytes() > *limit_bytes_;
}

Usage MemoryGate::clear(Usage usage, std::int64_t bytes) {
  if (!limit_bytes_) return usage;
  const std::int64_t usable = usable_bytes(*limit_bytes_);
  while (usage.allocated_bytes + bytes > usable && evict_(usage.allocated_bytes + bytes - usable) > 0)
    usage = device_.usage();
  if (capped_ || usage.reserved_bytes + bytes + segment_bytes <= *limit_bytes_) return usage;
  // Nothing else would stop a new segment from crossing the limit.
  do {
    device_.release_cache();
    usage = device_.usage();
  } while (usage.reserved_bytes + bytes + segment_bytes > *limit_bytes_ &&
           evict_(usage.reserved_bytes + bytes + segment_bytes - *limit_bytes_) > 0);
  return usage;
}

bool MemoryGate::make_room(std::int64_t bytes) {
  return !limit_bytes_ || clear(device_.usage(), bytes).allocated_bytes + bytes <= *limit_bytes_;
}

// The allocator has just emptied its cache, so what is reserved but not allocated lies in pieces that it could not use.
void MemoryGate::note_fragmentation(const Usage& usage) {
  const std::int64_t share = std::max<std::int64_t>(*limit_bytes_ / shares, 1);
  const auto measured =
      static_cast<int>(std::min<std::int64_t>((usage.reserved_bytes - usage.allocated_bytes) / share, shares));
  lost_shares_ = std::min(std::max(lost_shares_ + 1, measured - standing_shares), most_lost_shares);
  widened_ = true;
}

MemoryGate::Outcome MemoryGate::run(std::int64_t bytes, bool repeatable, const Attempt& attempt) {
  Outcome outcome;
  Usage before = device_.usage();
  if (last_) {
    outcome.unseen_bytes = std::min(before.allocated_ever_bytes - last_->allocated_ever_bytes,
                                    before.reserved_bytes - last_->allocated_bytes);
  }
  before = clear(before, bytes);
  for (int failures = 0;; ++failures) {
    const bool done = attempt();
    const Usage after = device_.usage();
    outcome.before_bytes = before.allocated_bytes;
    outcome.taken_bytes = std::max<std::int64_t>(std::min(after.allocated_ever_bytes - before.allocated_ever_bytes,
                                                          after.reserved_bytes - before.allocated_bytes),
                                                 0);
    last_ = outcome.usage = after;
    // The first step's cache was shaped by whatever ran before, so it says little.
    const bool flushed = after.flushes > before.flushes && steps_ > 1 && !widened_;
    if (limit_bytes_ && failures == 0 && (flushed || !done)) note_fragmentation(after);
    if (done) return outcome;

    const std::int64_t everything = after.allocated_bytes;
    const std::int64_t wanted = failures == 0 ? 2 * bytes + everything / 8 + segment_bytes : everything;
    std::int64_t freed = 0;
    while (repeatable && freed < wanted) {
      const std::int64_t more = evict_(wanted - freed);
      if (more == 0) break;
      freed += more;
    }
    if (freed == 0) {
      outcome.kind = is_to_blame(after) ? Outcome::Kind::over_budget : Outcome::Kind::device_full;
      return outcome;
    }
    before = device_.usage();
  }
}

}  // namespace lowtide::device
