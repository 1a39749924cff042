#include "shared_memory.h"

#include <cstring>

namespace vgpu {

// What a block finds in its variables. As a float of any width it is finite, since valid code may multiply it by 0.
constexpr int kGarbage = 0x4b;

void SharedMemory::begin_launch() {
  variables_.clear();
  shift_ = 2, end_ = kGap, has_pending_ = false;
  add(nullptr, used_bytes_ = scheduler_.launch().job.dynamic_shared);
  variables_[0].is_used = true;
}

void SharedMemory::begin_block() {
  follow_order();
  if (!scheduler_.launch().job.kernel->is_checked) return;
  for (const Variable& each : variables_) std::memset(bytes_.bytes() + each.offset, kGarbage, each.nbytes);
}

void SharedMemory::add(const SharedVariable* declared, size_t nbytes) {
  const size_t offset = end_;
  end_ += (nbytes + kPage - 1) / kPage * kPage + kGap;
  if (end_ > kBytes) {
    scheduler_.fail(scheduler_.finding(Finding::kSharedLimit, nullptr,
                                       "`%s` takes %zu bytes of shared memory, too many", declared->name, nbytes));
  }
  // The dynamic memory also has what lies before it, and the newest variable all that lies after it.
  std::fill(nearest_ + (declared ? offset / kPage - 1 : 0), std::end(nearest_), variables_.size());
  variables_.push_back({declared, offset, nbytes});
  if (declared) std::memset(bytes_.bytes() + offset, kGarbage, nbytes);
}

void* SharedMemory::find(const SharedVariable& declared) {
  for (const Variable& each : variables_) {
    if (each.declared == &declared) return bytes_.bytes() + each.offset;
  }
  add(&declared, declared.nbytes);
  return bytes_.bytes() + variables_.back().offset;
}

const char* SharedMemory::name_of(const Variable& variable) const {
  return variable.declared ? variable.declared->name : "extern __shared__";
}

void SharedMemory::use(Variable& variable, const void* place) {
  variable.is_used = true;
  const size_t limit = scheduler_.launch().job.shared_limit;
  if ((used_bytes_ += variable.nbytes) <= limit) return;
  scheduler_.fail(scheduler_.finding(Finding::kSharedLimit, place,
                                     "with `%s` the block has %zu bytes of shared memory, and may have %zu",
                                     name_of(variable), used_bytes_, limit));
}

// Null for a load that is out of bounds.
SharedMemory::Variable* SharedMemory::check_bounds(const Access& access) {
  const size_t offset = access.address - bytes_.bytes();
  Variable& variable = variables_[nearest_[offset / kPage]];
  if (Range{bytes_.bytes() + variable.offset, variable.nbytes}.holds(access.address, access.nbytes)) return &variable;
  if (!access.is_store && scheduler_.has_warned(access.place)) return nullptr;
  const Finding found = scheduler_.finding(
      access.is_store ? Finding::kFault : Finding::kDoubt, access.place,
      "%s out of bounds in shared memory: %zu bytes at byte %td of `%s`, which has %zu", access.name(), access.nbytes,
      ptrdiff_t(offset - variable.offset), name_of(variable), variable.nbytes);
  if (access.is_store) scheduler_.fail(found);
  scheduler_.warn(found);
  return nullptr;
}

void SharedMemory::split_cells(int shift) {
  for (size_t cell = end_ >> shift; cell--;) cells_[cell] = cells_[cell >> (shift_ - shift)];
  shift_ = shift;
}

void SharedMemory::check(const Access& access) {
  scheduler_.uses_shared = true;
  if (access.is_store) settle();
  Variable* variable = check_bounds(access);
  if (!variable) return;
  if (!variable->is_used) use(*variable, access.place);
  const size_t offset = access.address - bytes_.bytes();
  if (const int shift = __builtin_ctzl(offset | access.nbytes); shift < shift_) split_cells(shift);

  const Order& order = scheduler_.order;
  const int thread = scheduler_.thread();
  const Stamp stamp = order.now + access.manner + thread;
  // Only lockstep, which reports most races, pays for remembering the other access's place.
  Places* places = is_in_lockstep ? reinterpret_cast<Places*>(place_bytes_.bytes()) + offset : nullptr;
  const auto races = [&](Stamp earlier) {
    return !order.precedes(earlier, thread) && !(earlier & access.manner & kAtomic);
  };
  Stamp rival = 0;
  bool rival_stored = false, is_stored = false, was_loaded = false;
  for (Cell *cell = cells_ + (offset >> shift_), *end = cell + (access.nbytes >> shift_); cell < end; ++cell) {
    is_stored |= cell->store >= order.block_start;
    if (races(cell->store)) rival = cell->store, rival_stored = true;
    if (!access.is_store) {
      note_load(*cell, stamp);
      continue;
    }
    for (const Stamp load : {cell->first_load, cell->other_load, cell->last_load}) {
      if (!rival && races(load)) rival = load;
    }
    was_loaded |= cell->last_load == stamp;
    cell->store = stamp;
  }
  if (rival) {
    report_race(access, *variable, rival, rival_stored,
                !places        ? nullptr
                : rival_stored ? places->store
                               : places->load);
    if (access.is_store && !is_stored) pending_.store.nbytes = 0;  // on a card the old bytes could be any
  } else if (!is_stored && (was_loaded || access.manner == kAtomic) && !scheduler_.has_warned(access.place)) {
    // Valid code often loads such a value and drops it, but has no reason to update one.
    scheduler_.warn(scheduler_.finding(Finding::kDoubt, access.place,
                                       "update of uninitialized shared memory: byte %zu of `%s`",
                                       offset - variable->offset, name_of(*variable)));
  }
  if (places) (access.is_store ? places->store : places->load) = access.place;
}

void SharedMemory::report_race(const Access& access, const Variable& variable, Stamp earlier, bool was_store,
                               const void* place) {
  // A program that uses volatile on both sides, or fences, has taken the order into its own hands.
  const bool is_meant = scheduler_.has_fence || (access.manner && earlier & (kVolatile | kAtomic));
  if (is_in_lockstep && (is_meant || scheduler_.has_warned(access.place, Finding::kRace))) return;
  Finding found = scheduler_.finding(
      Finding::kRace, access.place,
      "race in shared memory: a %s of byte %zu of `%s`, with no barrier after another thread's %s", access.name(),
      size_t(access.address - bytes_.bytes()) - variable.offset, name_of(variable), was_store ? "store" : "load");
  found.other_thread = thread_of(earlier), found.other_place = place;
  if (access.is_store) {
    pending_ = {access, found, is_meant, {}}, has_pending_ = true;
    std::memcpy(pending_.old_bytes, access.address, std::min(access.nbytes, sizeof pending_.old_bytes));
    return;
  }
  scheduler_.report_race(found, is_meant);
}

void SharedMemory::settle() {
  if (!std::exchange(has_pending_, false)) return;
  const Access& store = pending_.store;
  const bool is_comparable = store.nbytes && store.nbytes <= sizeof pending_.old_bytes;
  if (is_comparable && !std::memcmp(store.address, pending_.old_bytes, store.nbytes)) return;
  scheduler_.report_race(pending_.finding, pending_.is_meant);
}

}  // namespace vgpu
