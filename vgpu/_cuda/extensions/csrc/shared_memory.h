// A block's shared memory, and its checks: bounds, races, and updates of what no thread has stored.
#pragma once

#include "access.h"
#include "scheduler.h"

namespace vgpu {

class SharedMemory {
 public:
  explicit SharedMemory(Scheduler& scheduler) : scheduler_(scheduler) {}

  void begin_launch();
  void begin_block();
  // After a barrier.
  void follow_order() {
    settled_span_ = is_in_lockstep ? 0 : scheduler_.order.last_barrier - scheduler_.order.block_start;
  }

  void* dynamic() { return bytes_.bytes() + kGap; }
  void* find(const SharedVariable& declared);
  bool holds(const char* address) const { return bytes_.holds(address); }

  // Nearly every load is of a value from before the last barrier, which is in bounds and races with nothing yet.
  bool try_load(const char* address, size_t nbytes) {
    Cell* cell = cells_ + (size_t(address - bytes_.bytes()) >> shift_);
    const size_t count = nbytes >> shift_;
    for (size_t i = 0; i < count; ++i) {
      if (cell[i].store - scheduler_.order.block_start >= settled_span_) return false;
      note_load(cell[i], scheduler_.order.now + scheduler_.thread());
    }
    return count;
  }
  void check(const Access& access);
  // A store that changes nothing races with nothing, and that is known only once it has been made.
  void settle();

 private:
  // Variables begin on pages, with a gap between them for an overrun to fall into.
  static constexpr size_t kBytes = 1 << 20, kPage = 1 << 10, kGap = 2 * kPage;

  // The last store to some bytes, and loads by up to three threads: the first since the barrier, and the last two.
  struct Cell {
    Stamp store, first_load, other_load, last_load;
  };
  struct Places {
    const void *store, *load;
  };
  struct Variable {
    const SharedVariable* declared;  // null for the dynamic memory
    size_t offset, nbytes;
    bool is_used = false;  // only then does it count against the limit, since nvcc drops an unused one
  };
  struct PendingRace {
    Access store;
    Finding finding;
    bool is_meant;
    char old_bytes[16];
  };

  void note_load(Cell& cell, Stamp stamp) {
    if (cell.last_load == stamp) return;
    if (cell.first_load < scheduler_.order.last_barrier) cell.first_load = stamp;
    cell.other_load = cell.last_load, cell.last_load = stamp;
  }
  void add(const SharedVariable* declared, size_t nbytes);
  Variable* check_bounds(const Access& access);
  void use(Variable& variable, const void* place);
  void split_cells(int shift);
  void report_race(const Access& access, const Variable& variable, Stamp earlier, bool was_store, const void* place);
  const char* name_of(const Variable& variable) const;

  Scheduler& scheduler_;
  Mapping bytes_{kBytes}, cell_bytes_{2 * kBytes * sizeof(Cell)}, place_bytes_{kBytes * sizeof(Places)};
  Cell* const cells_ = reinterpret_cast<Cell*>(cell_bytes_.bytes());
  int shift_ = 2;  // a cell has 4 bytes, until the kernel makes a smaller access
  Stamp settled_span_ = 0;
  std::vector<Variable> variables_;
  uint16_t nearest_[kBytes / kPage];  // the variable for each page, with half of the gap on either side
  size_t end_, used_bytes_;
  PendingRace pending_;
  bool has_pending_;
};

}  // namespace vgpu
