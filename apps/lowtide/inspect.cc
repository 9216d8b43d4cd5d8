#include <iostream>
#include <memory>

#include "command.h"
#include "xla/bundle.h"

namespace lowtide::cli {
namespace {

void add_inspect(CLI::App& app) {
  auto folder = std::make_shared<std::string>();
  app.add_subcommand("inspect", "Check an exported JAX model, and show its platforms, signature and XLA flags")
      ->callback([folder] { std::cout << xla::to_text(xla::read_bundle(*folder)); })
      ->add_option("FOLDER", *folder, "A folder that lowtide.jax.export wrote")
      ->required();
}

const Command inspect_command(add_inspect);

}  // namespace
}  // namespace lowtide::cli
