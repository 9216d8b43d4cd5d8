#include "compiled/blocks.h"

#include <algorithm>

namespace lowtide {
namespace {

constexpr std::int64_t kSideBytes = 256;  // Random keys and auxiliary losses travel beside the stream.

}  // namespace

std::vector<ValueId> block_inputs(const Graph& graph) {
  const OpId end = graph.backward.value_or(static_cast<OpId>(graph.ops.size()));
  std::vector<OpId> last_read(graph.values.size(), -1);
  for (OpId op = 0; op < end; ++op) {
    for (const ValueId value : graph.ops[op].inputs) last_read[value] = op;
  }
  const auto bytes = [&](ValueId value) { return graph.values[value].bytes; };

  std::vector<ValueId> inputs;
  std::vector<int> ending(end);
  int live = 0;
  for (OpId op = 0; op < end; ++op) {
    live -= ending[op];
    for (const ValueId value : graph.ops[op].outputs) {
      // A mask or a table of positions is read by every block, and is no part of the stream.
      const bool shared = end >= 16 && last_read[value] - op > end / 2;
      if (last_read[value] < 0 || shared || bytes(value) <= kSideBytes) continue;
      ++ending[last_read[value]];
      if (++live == 1) inputs.push_back(value);
    }
  }
  if (inputs.empty()) return inputs;

  // In the first block the stream may be an argument, so that the block's wide values seem to be alone.
  std::vector<ValueId> by_size = inputs;
  std::ranges::sort(by_size, {}, bytes);
  const std::int64_t usual = bytes(by_size[(by_size.size() - 1) / 2]);
  std::erase_if(inputs, [&](ValueId value) { return bytes(value) > 4 * usual; });
  return inputs;
}

}  // namespace lowtide
