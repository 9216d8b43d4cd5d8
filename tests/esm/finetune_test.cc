#include <map>

#include "esm/commands.h"
#include "scratch.h"

namespace lowtide::esm {
namespace {

// Computes nothing. Like a budget, it reports on its latest pass.
class IdleEngine final : public Engine {
 public:
  [[nodiscard]] std::optional<std::int64_t> budget_bytes() const override { return std::nullopt; }
  [[nodiscard]] std::optional<Report> report() const override { return Report{.steps = 1, .notes = {latest_}}; }
  [[nodiscard]] int threads() const override { return 1; }

  void put(const TensorSpec& spec, const std::function<void(std::span<float>)>& fill) override {
    fill(tensors_[spec.name] = std::vector<float>(spec.elements()));
  }
  void get(const std::string& name, const std::function<void(std::span<const float>)>& take) const override {
    take(tensors_.at(name));
  }
  void assemble(const Config& config, std::span<const TensorSpec> /*trainable*/) override {
    width_ = config.output_width();
  }

  std::vector<float> infer(const Part& part) override {
    latest_ = "a validation";
    return std::vector<float>(part.rows.size() * width_);
  }
  double accumulate(const Part& /*part*/, double /*weight*/, std::uint64_t /*dropout_seed*/) override {
    latest_ = "training pass " + std::to_string(++passes_);
    return 1;
  }
  [[nodiscard]] double gradient_norm() const override { return 1; }
  void update(const Update& /*update*/) override {}

 private:
  std::map<std::string, std::vector<float>> tensors_;
  std::size_t width_ = 0;
  int passes_ = 0;
  std::string latest_;
};

TEST(Finetune, TheReportIsOfTrainingEvenAfterAValidation) {
  const Scratch scratch;
  const std::filesystem::path data = scratch.write("in.fa", ">a\nMKVL\n");
  const Options options{.model = LOWTIDE_TESTS_DIR "/esm/sample/run",
                        .out = scratch.path() / "out",
                        .data = {.path = data, .validation_path = data},
                        .training = {.steps = 2, .part_tokens = 100, .report = scratch.path() / "report.txt"}};
  IdleEngine engine;
  ASSERT_EQ(finetune(options, engine), 0);
  EXPECT_THAT(contents(options.training.report), testing::HasSubstr("training pass 2"));
}

}  // namespace
}  // namespace lowtide::esm
