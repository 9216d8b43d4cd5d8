#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace lowtide {

// One kind of thing that takes memory, such as "parameters".
struct MemoryPart {
  std::string name;
  std::int64_t bytes = 0;

  bool operator==(const MemoryPart&) const = default;
};

// A budget that cannot be met. The message gives the floor, its parts and what to change.
class BudgetError : public std::runtime_error {
 public:
  // `place` completes "... is too little for"; `advice` holds whole sentences.
  BudgetError(std::int64_t budget_bytes, std::int64_t floor_bytes, std::vector<MemoryPart> parts,
              const std::string& place, const std::string& advice);

  [[nodiscard]] std::int64_t budget_bytes() const { return budget_bytes_; }
  [[nodiscard]] std::int64_t floor_bytes() const { return floor_bytes_; }
  [[nodiscard]] const std::vector<MemoryPart>& parts() const { return parts_; }

 private:
  std::int64_t budget_bytes_;
  std::int64_t floor_bytes_;
  std::vector<MemoryPart> parts_;
};

}  // namespace lowtide
