// Input is a graph file, a plan file, or both joined by a form feed. A reader may only throw std::invalid_argument,
// and whatever it accepts must survive a round trip, the simulator and the planner.

#include <cstdlib>
#include <sstream>
#include <stdexcept>

#include "graph/serialize.h"
#include "lowtide/planner.h"
#include "lowtide/simulator.h"

namespace {

template <typename File>
std::optional<File> read(const std::string& text, File (*reader)(std::istream&)) {
  std::optional<File> file;
  try {
    std::istringstream in(text);
    file = reader(in);
  } catch (const std::invalid_argument&) {
    return {};
  }
  std::istringstream again(lowtide::to_json(*file));
  if (lowtide::to_json(reader(again)) != again.str()) std::abort();
  return file;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace lowtide;
  const std::string text(data, data + size);
  const std::size_t joint = text.find('\f');
  const std::optional<Graph> graph = read(text.substr(0, joint), read_graph);
  const std::optional<Plan> given = read(text.substr(joint + 1), read_plan);
  if (!graph) return 0;
  const std::int64_t peak = simulate(*graph, plain_plan(*graph)).peak_bytes;
  static_cast<void>(plan(*graph, {peak - peak / 8, size % 2 == 0 ? Order::fixed : Order::free, 0.01}));
  try {
    if (given) static_cast<void>(simulate(*graph, *given));
  } catch (const std::invalid_argument&) {
    return 0;
  }
  return 0;
}
