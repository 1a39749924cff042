#include "card.h"

#include <map>

namespace torch::autograd {
TORCH_API int get_current_graph_task_id();  // its header takes seconds to compile
}

namespace vgpu {
namespace {

// A thread borrows a cuBLAS handle and returns it when it ends. Handle 0 is that of the card's autograd thread.
struct BlasHandle {
  BlasHandle() {
    std::lock_guard lock(tables_mutex);
    number = std::ranges::find(taken, false) - taken.begin();
    if (number == taken.size()) taken.emplace_back();
    taken[number] = true;
  }
  ~BlasHandle() {
    std::lock_guard lock(tables_mutex);
    taken[number] = false;
  }

  static inline auto& taken = *new std::vector<bool>{true};
  size_t number;
};

using WorkspaceKey = std::tuple<c10::DeviceIndex, size_t, c10::StreamId>;
auto& blas_workspaces = *new std::map<WorkspaceKey, void*>;
std::atomic<size_t> blas_workspace_size;

}  // namespace

bool has_room(void* pool, c10::DeviceIndex index, size_t nbytes) {
  vram_error error;
  if (ledgers[index] && vram.ledger_room(ledgers[index], nbytes, current_stream(index), &error)) return false;
  return vram.check_room(pool, nbytes, &error) == 0;
}

void book_blas_workspace(c10::DeviceIndex index) {
  const auto own_handle = [] {
    static thread_local const BlasHandle handle;
    return handle.number;
  };
  const c10::StreamId stream = current_stream(index);
  const WorkspaceKey key(index, torch::autograd::get_current_graph_task_id() == -1 ? own_handle() : 0, stream);
  std::unique_lock lock(tables_mutex);
  if (blas_workspaces.contains(key)) return;
  lock.unlock();  // the ledger may want the GIL
  vram_error error;
  void* entry = vram.book(ledgers[index], blas_workspace_size, stream, &error);
  if (!entry) raise(error);
  lock.lock();
  const bool is_new = blas_workspaces.emplace(key, entry).second;
  lock.unlock();
  if (!is_new) return vram.refund(entry);
  if (on_blas_workspace) on_blas_workspace(index);
}

void set_blas_workspace_size(size_t nbytes) {
  if (blas_workspace_size.exchange(nbytes) != nbytes) clear_blas_workspaces();
}

void clear_blas_workspaces() {
  std::map<WorkspaceKey, void*> cleared;
  {
    std::lock_guard lock(tables_mutex);
    cleared.swap(blas_workspaces);
  }
  for (const auto& [key, entry] : cleared) vram.refund(entry);
}

}  // namespace vgpu
