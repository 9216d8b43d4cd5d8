#pragma once

#include <vector>

#include "lowtide/report.h"

namespace lowtide {

// Sets a report's tensors, and the bytes kept, recomputed and offloaded that they add up to.
void set_tensors(Report& report, std::vector<SavedTensor> tensors);

}  // namespace lowtide
