#include "planner/search.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <limits>

#include "planner/moves.h"
#include "planner/tune.h"

namespace lowtide::planner {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int kEpochs = 1024;

// The factor that multiplies up to `ratio` over all epochs. Square roots are exact on every machine; pow() is not.
double per_epoch(double ratio) {
  for (int epochs = kEpochs; epochs > 1; epochs /= 2) ratio = std::sqrt(ratio);
  return ratio;
}

// Simulated annealing on: seconds added + a price for each byte over the budget.
class Annealer {
 public:
  Annealer(const Problem& problem, const Sequence& start, std::int64_t budget_bytes, Effort& effort)
      : problem_(problem),
        schedule_(problem, start, budget_bytes),
        links_(schedule_),
        moves_(schedule_, links_, random_),
        effort_(effort),
        stall_(links_.stall_seconds()) {
    // Graphs whose ops all take no time still need a scale.
    unit_seconds_ = problem.plain_seconds > 0 ? problem.plain_seconds / problem.op_count() : 1;
    most_extras_ = 16 * problem.ops.size() + 64;
    record();
  }

  Schedule& schedule() { return schedule_; }
  std::optional<Sequence>& best() { return best_; }
  double best_seconds() const { return best_seconds_; }
  void set_enough(double seconds) { enough_ = seconds + 1e-12 * problem_.plain_seconds; }
  bool done() const { return best_seconds_ <= enough_ || effort_.stopped(); }

  void aim_at(std::int64_t budget_bytes) {
    schedule_.set_budget(budget_bytes);
    best_seconds_ = kInfinity;
    record();
  }

  // Lowers the excess by the order alone.
  void reorder(std::int64_t work) {
    schedule_.reprice([](double, bool) { return 1.0; });
    double heat = TUNE(RT0, 1) * mean_bytes();
    const double cooling = per_epoch(TUNE(RT1, 0.02));
    for (int epoch = 0; epoch < kEpochs && !schedule_.fits() && !done(); ++epoch, heat *= cooling)
      run(work / kEpochs, heat, true);
    log("reorder");
  }

  // Raises the price of memory until the schedule fits, so that the evictions that cost least per byte come first.
  bool reach(std::int64_t work) {
    price_ = unit_seconds_ / mean_bytes() / problem_.op_count() / TUNE(P0, 16);
    const double growth = per_epoch(TUNE(P1, 1e5) * problem_.op_count());
    for (int epoch = 0; epoch < kEpochs && !schedule_.fits() && !done(); ++epoch) {
      price_ *= growth;
      schedule_.reprice([&](double, bool) { return price_; });
      run(work / kEpochs, unit_seconds_ * TUNE(GT, 0.01), false);
    }
    record();
    log("reach");
    return schedule_.fits();
  }

  void anneal(std::int64_t work) {
    const double typical =
        schedule_.extras().empty() ? unit_seconds_ : cost() / static_cast<double>(schedule_.extras().size());
    double heat = TUNE(T0, 0.3) * typical;
    const double cooling = per_epoch(TUNE(T1, 0.1));
    double relief = TUNE(F0, 1);
    const double relief_decay = per_epoch(TUNE(F1, 0.1));
    const double rise = TUNE(ETA, 0.02);
    const int samples = TUNE(NS, 4);
    double start = price_ * TUNE(PS, 0.25);
    schedule_.reprice([&](double, bool) { return start; });
    for (int epoch = 0; epoch < kEpochs && !done(); ++epoch, heat *= cooling, relief *= relief_decay) {
      if (epoch > kEpochs * TUNE(FEND, 0.9)) relief *= 0.95;
      for (int sample = 0; sample < samples; ++sample) {
        run(work / kEpochs / samples, heat, false);
        double top = 0;
        for (const auto& block : schedule_.blocks()) top = std::max(top, block.price);
        const double floor = top * TUNE(FL, 0.05);
        const double ceiling = price_ * 1e4;
        const bool fits = schedule_.fits();
        schedule_.reprice([&](double price, bool over) {
          if (TUNE(GLOBAL, 0)) over = !fits;
          return std::min(ceiling, std::max(floor, over ? price * (1 + rise) : price / (1 + rise * relief)));
        });
      }
      if (epoch % 64 == 63) log("anneal");
    }
    record();
  }

  void tidy() { moves_.tidy(links_); }

 private:
  double cost() const { return schedule_.extra_seconds() + stall_; }

  void log(const char* what) const {
    if (!TUNE(LOG, 0)) return;
    double top = 0;
    int over = 0;
    for (const auto& block : schedule_.blocks()) top = std::max(top, block.price), over += block.level.excess > 0;
    fprintf(stderr,
            "%s work %.0fM moves %ld acc %ld cost %.3f%% stall %.3f%% pen %.3f%% over %d/%zu peak %.4f extras %zu "
            "price %.3g best %.3f%%\n",
            what, schedule_.work() / 1e6, effort_.moves, accepted_, 100 * cost() / problem_.plain_seconds,
            100 * stall_ / problem_.plain_seconds, 100 * schedule_.penalty() / problem_.plain_seconds, over,
            schedule_.blocks().size(), 1.0 * schedule_.peak_bytes() / schedule_.budget_bytes(),
            schedule_.extras().size(), top * mean_bytes() / unit_seconds_,
            100 * best_seconds_ / problem_.plain_seconds);
  }

  double mean_bytes() const {
    double bytes = 1;
    for (const OpFacts& op : problem_.ops) bytes += static_cast<double>(op.output_bytes);
    return bytes / problem_.op_count();
  }

  void record() {
    if (!schedule_.fits() || cost() >= best_seconds_ - 1e-13 * problem_.plain_seconds) return;
    best_ = schedule_.sequence();
    best_seconds_ = cost();
    next_record_ = schedule_.work() + 4 * std::ssize(*best_);
  }

  void run(std::int64_t work, double heat, bool reorder_only) {
    for (const std::int64_t end = schedule_.work() + work; schedule_.work() < end; ++effort_.moves) {
      const double limit = cost() + schedule_.penalty() + heat * random_.exponential();
      if (!moves_.propose(limit - schedule_.extra_seconds(), reorder_only) || !acceptable(limit)) {
        schedule_.rollback();
        continue;
      }
      schedule_.commit();
      ++accepted_;
      if (schedule_.work() >= next_record_ || cost() <= enough_) record();
      if (best_seconds_ <= enough_) return;
    }
  }

  // The dearer terms come last, as most moves fail before them.
  bool acceptable(double limit) {
    if (schedule_.extra_seconds() > limit || schedule_.extras().size() > most_extras_) return false;
    schedule_.measure();
    const double left = limit - schedule_.extra_seconds() - schedule_.penalty();
    if (left < 0) return false;
    const double stall = links_.stall_seconds();
    if (stall > left) return false;
    stall_ = stall;
    return true;
  }

  const Problem& problem_;
  Schedule schedule_;
  Links links_;
  Random random_;
  Moves moves_;
  Effort& effort_;
  double stall_;
  double unit_seconds_ = 0;
  double price_ = 0;
  double enough_ = 0;
  std::size_t most_extras_ = 0;
  std::optional<Sequence> best_;
  double best_seconds_ = kInfinity;
  std::int64_t next_record_ = 0;
  std::int64_t accepted_ = 0;
};

Sequence tidied(const Problem& problem, const Sequence& sequence, std::int64_t budget_bytes, Effort& effort) {
  Annealer annealer(problem, sequence, budget_bytes, effort);
  annealer.tidy();
  return annealer.schedule().sequence();
}

}  // namespace

Sequence starting_sequence(const Problem& problem) {
  Sequence sequence;
  for (const OpId op : problem.listed_order()) sequence.push_back({op});
  if (problem.turn == kNone) return sequence;
  Schedule schedule(problem, sequence, std::numeric_limits<std::int64_t>::max() / 2);
  const Links links(schedule);
  Random random;
  Moves(schedule, links, random).place_fixed_values();
  return schedule.sequence();
}

std::optional<Sequence> fastest_within(const Problem& problem, const Sequence& start, std::int64_t budget_bytes,
                                       double enough_seconds, std::int64_t work, Effort& effort) {
  std::optional<Sequence> best;
  {
    Annealer annealer(problem, start, budget_bytes, effort);
    annealer.set_enough(enough_seconds);
    if (problem.order == Order::free) annealer.reorder(work * TUNE(WRE, 0.1));
    annealer.reach(work * TUNE(WREACH, 0.2));
    const int rounds = TUNE(ROUNDS, 1);
    for (int round = rounds; round > 0; --round) annealer.anneal((work - annealer.schedule().work()) / round);
    if (!annealer.best() && annealer.reach(work / 8)) annealer.anneal(work / 8);
    best = std::move(annealer.best());
  }
  if (best) best = tidied(problem, *best, budget_bytes, effort);
  return best;
}

std::optional<Sequence> speed_up(const Problem& problem, const Sequence& start, std::int64_t budget_bytes,
                                 double enough_seconds, std::int64_t work, Effort& effort) {
  Annealer annealer(problem, start, budget_bytes, effort);
  if (!annealer.best()) return {};
  annealer.set_enough(enough_seconds);
  annealer.reach(0);
  annealer.anneal(work);
  return tidied(problem, *annealer.best(), budget_bytes, effort);
}

Sequence smallest(const Problem& problem, const Sequence& start, std::int64_t floor_bytes, std::int64_t work,
                  Effort& effort) {
  Annealer annealer(problem, start, std::numeric_limits<std::int64_t>::max() / 2, effort);
  annealer.set_enough(-1);
  std::int64_t reached = annealer.schedule().peak_bytes();
  std::int64_t failed = floor_bytes - 1;
  constexpr int kRounds = 8;
  for (int round = 0; round < kRounds && reached > failed + 1 && !effort.stopped(); ++round) {
    const std::int64_t target = failed + 1 + (reached - failed - 1) / (round == 0 ? 8 : 3);
    annealer.aim_at(target);
    if (!annealer.reach(work / kRounds)) failed = target;
    if (const std::int64_t peak = annealer.schedule().peak_bytes(); peak < reached) {
      annealer.aim_at(reached = peak);
    }
  }
  return std::move(*annealer.best());
}

}  // namespace lowtide::planner
