// The checks of all memory that is neither shared nor a thread's own: bounds, host pointers and races.
#pragma once

#include <deque>
#include <memory>

#include "access.h"
#include "scheduler.h"

namespace vgpu {

// The address ranges of the pools.
std::vector<Range> arenas();

// What a launch has stored, so that it can be undone, and by which thread. It covers the launch's first stores only.
class Journal {
 public:
  static constexpr size_t kChunkBytes = 16 << 10;

  struct Chunk {
    char old_bytes[kChunkBytes];
    uint64_t stores[kChunkBytes / 4];  // the last of each word: see `Mark`
  };
  // One allocation, or one segment of a library.
  struct Area {
    Range range;
    Operand* operand;  // null unless it is in the pool
    bool is_writable;
    std::unique_ptr<std::atomic<Chunk*>[], void (*)(void*)> chunks;
  };

  explicit Journal(Launch& launch);
  ~Journal();

  bool is_in_pool(const char* address, size_t nbytes) const;
  // Null if the kernel has no right to those bytes.
  Area* find(const char* address, size_t nbytes);
  // Null once the journal is full.
  Chunk* open_chunk(Area& area, size_t number);
  void undo();

 private:
  struct Opened {
    Range range;
    Chunk* chunk;
  };
  static Area make_area(Range range, Operand* operand, bool is_writable);

  Launch& launch_;
  const std::vector<Range> arenas_ = arenas();
  std::vector<Area> operands_;
  // These two are under the launch's mutex.
  std::deque<Area> others_;
  std::vector<Opened> opened_;
  std::atomic<bool> is_full_ = false;
};

class GlobalMemory {
 public:
  explicit GlobalMemory(Scheduler& scheduler) : scheduler_(scheduler) {}

  void begin_launch(Journal& journal);
  void check(const Access& access);
  // Tells the operands which of their bytes this worker has used.
  void end_launch();

 private:
  struct Use {
    Range range;
    Journal::Area* area;
    const char *read_begin, *read_end, *write_begin, *write_end;
  };

  Use* find(const Access& access);
  void report_stray(const Access& access);
  void note_store(const Access& access, Journal::Area& area);
  void check_last_store(const Access& access, const Journal::Area& area, uint64_t bits);

  Scheduler& scheduler_;
  Journal* journal_;
  std::map<const Journal::Area*, Use> uses_;
  Use nothing_{};
  Use* by_place_[256];  // a place in the code mostly keeps to one allocation
};

}  // namespace vgpu
