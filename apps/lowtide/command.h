#pragma once

#include <CLI/CLI.hpp>

namespace lowtide::cli {

// A source file adds a subcommand by defining one of these at namespace scope. The subcommand's callback throws
// CLI::RuntimeError(1) to answer no. Any other exception is printed, and ends the program with status 2.
struct Command {
  explicit Command(void (*add)(CLI::App& app)) noexcept;
};

}  // namespace lowtide::cli
