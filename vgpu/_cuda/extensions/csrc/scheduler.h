// Runs the threads of one block at a time, on one core.
//
// A thread runs until it ends or has to wait, and then the next has its turn. That gives a card's result unless threads
// race. In lockstep a thread also waits before each access to memory and at the end of each branch and loop, and in
// each warp the most deeply nested lanes go first. So lanes that part meet again, as they do on a card.
#pragma once

#include <set>

#include "fibers.h"
#include "launch.h"
#include "order.h"

namespace vgpu {

class Scheduler {
 public:
  // Of lanes that are equally nested, those with the highest of these go first.
  enum Step { kLeave, kStore, kLoad };

  void begin_launch(Launch& launch);
  void run_block(int64_t number);

  Launch& launch() const { return *launch_; }
  int64_t block() const { return block_; }
  int thread() const { return current_; }
  bool holds_private(const char* address) const { return stacks_.holds(address); }

  // The rest is called by the kernel's threads. A `place` is the address that the call returns to.
  Votes sync_block(int line, bool vote, bool is_for_grid, const void* place);
  uint64_t sync_warp(WarpOp op, unsigned mask, uint64_t value, int source, const void* place);
  unsigned active_lanes(int line);
  void step(Step kind);
  void enter_construct() { ++threads_[current_].depth; }
  void leave_construct() { --threads_[current_].depth, step(kLeave); }
  void spin();
  void note_store() { threads_[current_].spins = 0; }
  void leave_early() { threads_[current_].left_after = order.last_barrier; }
  void reach_end() { ended_ = threads_[current_].left_after == order.last_barrier ? ended_ : current_; }

  Finding finding(Finding::Kind kind, const void* place, const char* format, ...) const
      __attribute__((format(printf, 4, 5)));
  // A place gets one warning of each kind. Asking first spares the wording of the others.
  bool has_warned(const void* place, Finding::Kind kind = Finding::kDoubt) const {
    return warned_.contains({place, kind});
  }
  void warn(const Finding& warning);
  // Ends the launch. A fault that a race may have caused is first tried again in lockstep.
  [[noreturn]] void fail(const Finding& fault);
  // Starts the launch again in lockstep. Returns if it is in lockstep already, or too far along for that.
  void try_lockstep();
  // The same, for a race on which values depend. It is not reported if the program meant it.
  void report_race(const Finding& race, bool is_meant);
  [[noreturn]] void abandon();

  Order order;
  bool uses_shared = false;
  bool has_fence = false;

 private:
  // A thread of a card has at most 512 KiB. The odd part spreads the stacks' tops over the cache's sets.
  static constexpr size_t kStackBytes = (576 << 10) + 320, kArgumentBytes = 36 << 10;

  struct Thread {
    Context context;
    int depth, turn;  // in lockstep
    unsigned spins;
    Stamp left_after = 0;  // the barrier before its last early return
    // What it waits for.
    const void* place;
    int line, source;
    unsigned mask;
    WarpOp op;
    uint64_t value;
  };

  struct Warp {
    unsigned alive, syncing, asking, stepping;  // the last three: lanes in sync_warp, active_lanes and step
  };

  static void start_fiber();
  void run_threads();
  void become(int thread);
  void wait();
  void pass_on(Context& from);
  void make_ready(int thread) { ready_[ready_end_++ % kMostThreads] = thread; }
  bool is_ready() const { return ready_begin_ != ready_end_; }

  // When no thread can run.
  void unblock();
  bool release_warps(bool is_forced);
  void release_lanes(int warp, unsigned lanes);
  unsigned lanes_with(int warp, unsigned mask) const;
  bool release_askers();
  bool take_round();
  bool resume_spinners();
  void release_block();
  void wait_for_grid();

  Launch* launch_;
  int64_t block_;
  int count_, warp_count_, started_, current_, ended_;
  Mapping stacks_{kArgumentBytes + kMostThreads * kStackBytes};  // after a copy of the kernel's arguments
  std::vector<int> free_stacks_;
  Context worker_, fresh_, finished_;
  Thread threads_[kMostThreads];
  uint3 indices_[kMostThreads];
  Warp warps_[kMostThreads / kWarp];
  uint16_t ready_[kMostThreads];
  unsigned ready_begin_, ready_end_, idle_rounds_;
  std::vector<int> at_barrier_, spinning_;
  Votes votes_, tally_;
  bool is_for_grid_;
  std::set<std::pair<const void*, Finding::Kind>> warned_;
};

}  // namespace vgpu
