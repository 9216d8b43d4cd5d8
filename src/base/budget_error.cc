#include "lowtide/budget_error.h"

#include <algorithm>
#include <functional>

#include "lowtide/bytes.h"

namespace lowtide {
namespace {

std::string describe(std::int64_t budget_bytes, std::int64_t floor_bytes, std::vector<MemoryPart> parts,
                     const std::string& place, const std::string& advice) {
  std::string text = "A budget of " + format_bytes(budget_bytes) + " is too little for " + place +
                     ": the floor is at least " + format_bytes(floor_bytes) + " (" + std::to_string(floor_bytes) +
                     " bytes).\n";
  std::ranges::stable_sort(parts, std::greater{}, &MemoryPart::bytes);
  for (const MemoryPart& part : parts) {
    if (part.bytes <= 0) continue;
    const std::string size = format_bytes(part.bytes);
    text += std::string(12 - std::min<std::size_t>(size.size(), 10), ' ') + size + "  " + part.name + "\n";
  }
  return text + advice;
}

}  // namespace

BudgetError::BudgetError(std::int64_t budget_bytes, std::int64_t floor_bytes, std::vector<MemoryPart> parts,
                         const std::string& place, const std::string& advice)
    : std::runtime_error(describe(budget_bytes, floor_bytes, parts, place, advice)),
      budget_bytes_(budget_bytes),
      floor_bytes_(floor_bytes),
      parts_(std::move(parts)) {}

}  // namespace lowtide
