#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

namespace lowtide::runtime {

// A checksum of memory on a GPU, which is computed and compared there, so that the host need not wait for it. It is the
// sum of the words, and so shows changed values but not swapped ones. Used under the runtime's lock.
class Fingerprint {
 public:
  // Empty if there is not even the memory for that.
  [[nodiscard]] static std::optional<Fingerprint> of(const c10::Storage& storage, std::size_t offset,
                                                     std::size_t bytes);

  // Queues the comparison with the same part of another storage. If they differ, check_fingerprints() will throw
  // std::runtime_error(complaint).
  void expect(const c10::Storage& storage, std::string complaint) const;

 private:
  Fingerprint(at::Tensor sum, std::size_t offset, std::size_t bytes)
      : sum_(std::move(sum)), offset_(offset), bytes_(bytes) {}

  at::Tensor sum_;
  std::size_t offset_;
  std::size_t bytes_;
};

// Reads the comparisons that have finished, or with `wait` all of them.
void check_fingerprints(bool wait);

}  // namespace lowtide::runtime
