#include "report/totals.h"

namespace lowtide {

void set_tensors(Report& report, std::vector<SavedTensor> tensors) {
  const auto total = [&](Placement placement) {
    std::int64_t bytes = 0;
    for (const SavedTensor& tensor : tensors) bytes += tensor.placement == placement ? tensor.bytes : 0;
    return bytes;
  };
  report.kept_bytes = total(Placement::device);
  report.recomputed_bytes = total(Placement::remat);
  report.offloaded_bytes = total(Placement::offload);
  report.tensors = std::move(tensors);
}

}  // namespace lowtide
