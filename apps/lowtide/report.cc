#include <iostream>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include "command.h"
#include "lowtide/bytes.h"
#include "report/timeline.h"
#include "summary.h"

namespace lowtide::cli {
namespace {

struct Arguments {
  std::string graph;
  std::string plan;
  std::optional<std::string> budget;
  std::string output = "report.html";
};

void run(const Arguments& arguments) {
  const auto budget_bytes = arguments.budget ? std::optional(parse_bytes(*arguments.budget)) : std::nullopt;
  for (const std::string& input : {arguments.graph, arguments.plan}) protect_input(input, arguments.output);
  Graph graph = Graph::load(arguments.graph);
  Plan plan = Plan::load(arguments.plan);
  Report report;
  try {
    report = report_of_plan(std::move(graph), std::move(plan));
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(arguments.plan + " is not a plan for " + arguments.graph + ": " + error.what());
  }
  report.budget_bytes = budget_bytes;
  report.save(arguments.output);
  std::cout << report.to_string() << "\n\nWrote " << arguments.output << '\n';
}

const Command command([](CLI::App& app) {
  const auto arguments = std::make_shared<Arguments>();
  CLI::App* report = app.add_subcommand("report", "Show where a plan's memory and time go");
  report->add_option("GRAPH", arguments->graph, "A graph file")->required();
  report->add_option("PLAN", arguments->plan, "A plan file for that graph")->required();
  report->add_option("--budget", arguments->budget, "A size to draw beside the memory, such as 6GiB");
  report->add_option("--output", arguments->output, "Ends in .html, .trace.json (for Perfetto), .json or .txt")
      ->capture_default_str();
  report->callback([arguments] { run(*arguments); });
});

}  // namespace
}  // namespace lowtide::cli
