#include "planner/annealer.h"

#include <algorithm>
#include <cmath>

namespace lowtide::planner {
namespace {

constexpr int kEpochs = 4096;
constexpr std::size_t kMostExtrasPerOp = 32;

// Temperatures, as shares of the time of a typical op.
constexpr double kGreedyHeat = 0.01;
constexpr double kFirstHeat = 0.6;
constexpr double kLastHeat = 0.024;

// In each epoch, the price of a block that is over the budget rises by this share. The others fall by the relief times
// as much, so the relief sets how often a block is over.
constexpr double kPriceRise = 0.02;
constexpr double kFirstRelief = 0.5;
constexpr double kLastRelief = 0.08;
constexpr double kPriceSpread = 0.05;  // The lowest price, as a share of the highest.

// The factor that multiplies up to `ratio` over all epochs. Square roots are exact on every machine; pow() is not.
double per_epoch(double ratio) {
  for (int epochs = kEpochs; epochs > 1; epochs /= 2) ratio = std::sqrt(ratio);
  return ratio;
}

}  // namespace

Annealer::Annealer(const Problem& problem, const Sequence& start, std::int64_t budget_bytes, double enough_seconds,
                   Effort& effort, std::uint64_t seed)
    : problem_(problem),
      schedule_(problem, start, budget_bytes),
      links_(schedule_),
      random_(seed),
      moves_(schedule_, links_, random_),
      effort_(effort),
      // A graph whose ops take no time still needs a scale.
      unit_seconds_(problem.plain_seconds > 0 ? problem.plain_seconds / problem.op_count() : 1),
      enough_seconds_(enough_seconds + 1e-11 * problem.plain_seconds) {
  record();
}

void Annealer::reorder(std::int64_t work) {
  const std::int64_t start = schedule_.work();
  schedule_.reprice([](double, bool) { return 1.0; });
  double heat = problem_.mean_bytes;
  const double cooling = per_epoch(0.02);
  for (int epoch = 1; epoch <= kEpochs && !schedule_.fits() && !done(); ++epoch, heat *= cooling) {
    run_until(start + work * epoch / kEpochs, heat, true);
  }
}

bool Annealer::reach(std::int64_t work) {
  const std::int64_t start = schedule_.work();
  const double even_price = unit_seconds_ / problem_.mean_bytes;
  price_ = schedule_.fits() ? even_price : even_price / problem_.op_count() / 16;
  const double growth = per_epoch(1e4 * problem_.op_count());
  for (int epoch = 1; epoch <= kEpochs && !schedule_.fits() && !done(); ++epoch) {
    price_ *= growth;
    schedule_.reprice([&](double, bool) { return price_; });
    run_until(start + work * epoch / kEpochs, unit_seconds_ * kGreedyHeat);
  }
  record();
  return schedule_.fits();
}

void Annealer::anneal(std::int64_t work) {
  const std::int64_t start = schedule_.work();
  const auto extras = static_cast<double>(schedule_.extras().size());
  double heat = kFirstHeat * (cost() > 0 && extras > 0 ? cost() / extras : unit_seconds_);
  const double cooling = per_epoch(kLastHeat / kFirstHeat);
  double relief = kFirstRelief;
  const double tightening = per_epoch(kLastRelief / kFirstRelief);
  schedule_.reprice([&](double, bool) { return std::min(price_ / 4, 32 * unit_seconds_ / problem_.mean_bytes); });
  for (int epoch = 1; epoch <= kEpochs && !done(); ++epoch, heat *= cooling) {
    run_until(start + work * epoch / kEpochs, heat);
    // Towards the end, prices no longer fall, so that all blocks come to fit together.
    relief *= epoch > kEpochs / 10 * 9 ? 0.987 : tightening;
    adjust_prices(relief);
  }
  record();
}

void Annealer::adjust_prices(double relief) {
  double highest = 0;
  for (const Schedule::Block& block : schedule_.blocks()) highest = std::max(highest, block.price);
  const double floor = highest * kPriceSpread;
  const double ceiling = 1e4 * price_;
  const double fall = 1 / (1 + kPriceRise * relief);
  schedule_.reprice([&](double price, bool over) {
    return std::min(ceiling, std::max(floor, price * (over ? 1 + kPriceRise : fall)));
  });
}

void Annealer::run_until(std::int64_t work, double heat, bool reorder_only) {
  while (schedule_.work() < work && best_seconds_ > enough_seconds_) {
    ++effort_.moves;
    // Drawing the threshold first lets a move be dropped as soon as it is known to fail.
    const double limit = cost() + schedule_.penalty() + heat * random_.exponential();
    const double allowance = std::min(limit, most_extra_seconds_) - schedule_.extra_seconds();
    if (!moves_.propose(allowance, reorder_only) || !accept(limit)) {
      schedule_.rollback();
      continue;
    }
    schedule_.commit();
    // A record copies the sequence, so it must not take more work than the moves do.
    if (schedule_.work() >= next_record_ || cost() <= enough_seconds_) record();
  }
}

// The dearer terms come last.
bool Annealer::accept(double limit) {
  if (schedule_.extra_seconds() > std::min(limit, most_extra_seconds_)) return false;
  if (schedule_.extras().size() > kMostExtrasPerOp * problem_.ops.size()) return false;
  schedule_.measure();
  return links_.accept(limit - schedule_.extra_seconds() - schedule_.penalty());
}

void Annealer::record() {
  if (!schedule_.fits() || cost() >= best_seconds_ - 1e-13 * problem_.plain_seconds) return;
  best_ = schedule_.sequence();
  best_seconds_ = cost();
  next_record_ = schedule_.work() + 4 * std::ssize(*best_);
}

}  // namespace lowtide::planner
