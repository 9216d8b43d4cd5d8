#include <exception>
#include <stdexcept>

#include "esm/commands.h"
#include "esm/text.h"
#include "lowtide/budget_error.h"

namespace {

int run(const lowtide::esm::Options& options) {
  using lowtide::esm::Command;
  const std::unique_ptr<lowtide::esm::Engine> engine = make_engine(options.engine);
  if (options.command == Command::finetune) return finetune(options, *engine);
  return options.command == Command::predict ? predict(options, *engine) : embed(options, *engine);
}

int fail(const std::exception& error, int status, const std::string& advice = "") {
  const std::string message = error.what();
  // LibTorch appends a stack trace to its messages.
  lowtide::esm::notice("lowtide-esm: " + message.substr(0, message.find("\nException raised from")) + advice);
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const auto parsed = lowtide::esm::parse_options(argc, argv);
    if (const int* status = std::get_if<int>(&parsed)) return *status;
    return run(std::get<lowtide::esm::Options>(parsed));
  } catch (const lowtide::BudgetError& error) {
    return fail(error, 1, "\nActivations grow with --max-length and, in training, with --part-tokens.");
  } catch (const std::invalid_argument& error) {
    return fail(error, 2);
  } catch (const std::exception& error) {
    return fail(error, 1);
  }
}
