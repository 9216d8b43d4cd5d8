#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "planner/problem.h"

namespace lowtide::planner {

// One entry of a schedule. A value's write to a tier starts as soon as it is made, and its `store` marks where compute
// waits for that write, so that the memory can be freed. A `load` starts the read.
struct Task {
  enum class Kind : std::uint8_t { run, store, load };

  std::int32_t id = 0;  // An op, or a value.
  Kind kind = Kind::run;
  std::uint8_t tier = 0;
};

using Sequence = std::vector<Task>;

// Names a task in a Schedule. An op's first run has the op's id.
using Node = std::int32_t;

// A place where a value is made or needed.
struct Event {
  enum class Kind : std::uint8_t { use, make, hold };

  Node node = 0;
  Node until = kNone;  // How long a use or hold needs the copy, or where a made copy is freed.
  Kind kind = Kind::use;
  bool needed = false;  // For a made copy: something reads or holds it.
};

// A sequence under edit, with its memory profile. Edits are tentative until commit(), and rollback() takes them back.
//
// The sequence is cut into blocks of about the square root of its length. Each task records only the bytes that it
// takes and frees, so an edit changes a few tasks and shifts the level of the blocks between them.
class Schedule {
 public:
  struct Level {
    std::int64_t base = 0;  // Live bytes on entry. The next three are relative to it.
    std::int64_t net = 0;
    std::int64_t top = 0;
    std::int64_t bottom = 0;
    double sum = 0;
    double excess = 0;  // Bytes over the budget, added up over the tasks.
    double seconds = 0;
  };
  struct Block {
    Level level;
    double price = 1;  // Seconds per byte of excess.
    std::vector<Node> nodes;
    std::uint64_t saved_at = 0;
    bool changed = false;
  };

  Schedule(const Problem& problem, const Sequence& sequence, std::int64_t budget_bytes);

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] Sequence sequence() const;

  // Edits. The caller keeps every use after a making, and every rerun after its first run.
  Node insert(Task task, Node before);
  void remove(Node node);
  void move(Node node, Node before);
  // Brings lifetimes up to date, and removes the tasks that nothing needs any more.
  void settle();
  // Settles, and brings the memory profile up to date.
  void measure();
  void commit();
  void rollback();

  // Between moves only. It is not counted as work, or a short search would have none left for moves.
  template <typename Update>
  void reprice(Update update) {
    totals_.penalty = 0;
    for (Block& block : blocks_) {
      block.price = update(block.price, block.level.excess > 0);
      totals_.penalty += block.price * block.level.excess;
    }
    saved_totals_ = totals_;
  }

  [[nodiscard]] double extra_seconds() const { return totals_.extra_seconds; }
  [[nodiscard]] double penalty() const { return totals_.penalty; }
  [[nodiscard]] bool fits() const { return totals_.blocks_over == 0; }
  [[nodiscard]] int misplaced() const { return totals_.misplaced; }
  [[nodiscard]] std::int64_t peak_bytes() const;
  [[nodiscard]] std::int64_t stored_bytes(int tier) const { return stored_bytes_[tier]; }

  // Positions. `end()` follows every task, and reads the results.
  [[nodiscard]] Node end() const { return problem_.op_count(); }
  [[nodiscard]] std::uint32_t key(Node node) const { return keys_[node]; }
  [[nodiscard]] bool precedes(Node a, Node b) const { return keys_[a] < keys_[b]; }
  [[nodiscard]] int block_of(Node node) const { return static_cast<int>(keys_[node] >> kIndexBits); }
  [[nodiscard]] int index_of(Node node) const { return static_cast<int>(keys_[node] & ((1U << kIndexBits) - 1)); }
  // Stops at either end.
  [[nodiscard]] Node advance(Node node, int steps) const;
  [[nodiscard]] std::span<const Block> blocks() const { return blocks_; }
  [[nodiscard]] Node highest_in(int block) const;

  [[nodiscard]] const Task& task(Node node) const { return nodes_[node].task; }
  [[nodiscard]] double seconds(Node node) const { return nodes_[node].seconds; }
  [[nodiscard]] bool is_first_run(Node node) const { return node <= end(); }
  [[nodiscard]] bool contains(Node node) const { return nodes_[node].present; }
  [[nodiscard]] std::span<const ValueId> reads(Node node) const;
  [[nodiscard]] std::span<const ValueId> writes(Node node) const;
  // Reruns, stores and loads, in no order.
  [[nodiscard]] std::span<const Node> extras() const { return extras_; }
  // In order, once settled.
  [[nodiscard]] std::span<const Event> events(ValueId value) const { return lives_[value].events; }
  [[nodiscard]] bool is_misplaced(ValueId value) const { return lives_[value].misplaced; }
  // The values whose events this move has changed so far.
  [[nodiscard]] bool is_touched(ValueId value) const { return lives_[value].saved_at == move_number_; }
  [[nodiscard]] std::size_t touched_count() const { return saved_lives_.size(); }
  [[nodiscard]] ValueId touched(std::size_t index) const { return saved_lives_[index].value; }

  // With tiers only, as of the last measure(): the seconds of compute before a task within its block.
  [[nodiscard]] double offset_seconds(Node node) const { return offsets_[node]; }

  // Effort is counted in steps of inner loops, so that it is the same on every machine.
  [[nodiscard]] std::int64_t work() const { return work_; }
  void spend(std::size_t steps) const { work_ += static_cast<std::int64_t>(steps); }

 private:
  static constexpr int kIndexBits = 19;

  struct NodeState {
    std::int64_t rise = 0;  // Taken during the task.
    std::int64_t net = 0;   // Left after it.
    double seconds = 0;
    Task task;
    std::int32_t extra_index = kNone;
    bool present = false;
  };
  struct Life {
    std::vector<Event> events;
    std::uint64_t saved_at = 0;
    bool stale = false;
    bool misplaced = false;
  };
  struct Totals {
    double extra_seconds = 0;
    double penalty = 0;
    int blocks_over = 0;
    int misplaced = 0;
  };
  struct Edit {
    enum class Kind : std::uint8_t { insert, remove, move };
    Kind kind;
    Node node;
    std::uint32_t old_key;
  };
  struct SavedLife {
    ValueId value;
    std::uint32_t count;
    bool misplaced;
  };

  Node create(Task task);
  void add_events(Node node);
  void enlist(Node node, bool present);
  void place(Node node, std::uint32_t key);
  void unplace(Node node);
  void mark(int block);
  Life& touch(ValueId value);
  void free_at(Node node, std::int64_t bytes);
  void refresh(ValueId value);
  void prune(Node node);
  void sink(OpId op);
  void scan(Block& block);
  void measure_block(int index, std::int64_t base);
  void cut_into_blocks(const std::vector<Node>& order, const std::vector<double>& prices);
  void rebalance();
  void forget_edits();

  const Problem& problem_;
  std::int64_t budget_;
  // Added to the excess of a block that is over at all. A few bytes over can take a whole eviction to mend.
  double step_;
  std::vector<NodeState> nodes_;
  std::vector<std::uint32_t> keys_;
  std::vector<double> offsets_;
  std::vector<Node> extras_;
  std::vector<Node> spare_;
  std::vector<Life> lives_;
  std::vector<Block> blocks_;
  std::vector<std::int64_t> stored_bytes_;
  std::size_t block_size_ = 0;
  Totals totals_;
  mutable std::int64_t work_ = 0;

  // What the move in progress has left to do.
  std::vector<ValueId> stale_;
  std::vector<Node> idle_;
  int first_changed_ = 0;
  int last_changed_ = -1;

  // How to take it back.
  std::uint64_t move_number_ = 1;
  Totals saved_totals_;
  std::vector<Edit> edits_;
  std::vector<std::pair<Node, std::int64_t>> saved_frees_;
  std::vector<SavedLife> saved_lives_;
  std::vector<Event> saved_events_;
  std::vector<std::pair<int, Level>> saved_levels_;
};

}  // namespace lowtide::planner
