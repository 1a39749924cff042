// Lends device tensors to a CPU kernel as CPU tensors over the same bytes, and takes its results back.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>

#include <vector>

#include "core/plan.h"
#include "memory/allocator.h"

namespace vgpu {

// A sparse tensor's indices and values, or any other tensor itself.
c10::SmallVector<at::Tensor, 3> dense_members(const at::Tensor& tensor);

// One op's loans. An object is used again and again, so that a small op allocates nothing here.
class Aliases {
 public:
  Aliases();
  ~Aliases();

  void begin(void* pool, c10::DeviceIndex index);
  // The CPU alias of a device tensor, whose bytes stay pinned until `end`.
  at::Tensor lend(const at::Tensor& tensor, Access access);
  // Passes on what the kernel did to the aliases' sizes and storages.
  void write_back();
  // The device tensor for a result. It copies only what it cannot take over. A disposable result is one
  // that its kernel is known not to keep, although a Python object may still point at it.
  at::Tensor adopt(at::Tensor result, bool is_disposable = false);
  void end() noexcept;

  // Raises if the disk has lost data of an operand that is mapped from the spill file. `lend` does not check those.
  void verify() const;
  // Every later use of the operands that the kernel wrote to will raise.
  void mark_writes_lost() const;

  size_t pinned_bytes() const { return pinned_bytes_; }
  bool has_mapped_operands() const { return has_mapped_operands_; }
  bool has_written_operands() const { return has_written_operands_; }
  bool are_all_strided() const { return compounds_.empty(); }

 private:
  struct Alias;

  // A CPU storage over a device storage. One for each, so that kernels see which operands overlap.
  struct Twin {
    c10::intrusive_ptr<c10::StorageImpl> host;
    c10::StorageImpl* device = nullptr;
    const void* data = nullptr;  // as it was lent
    size_t first_written = 0;
  };

  // A sparse or nested tensor and its CPU alias. See host/sparse_aliases.cpp.
  struct Compound {
    at::Tensor device, host;
    Access access;
    std::vector<at::Tensor> members;  // of `device`, as they were lent
    std::vector<at::Tensor> drafts;   // if it is written: the copies of them that the kernel works on
  };

  // Positions by address: a scan for the usual few, a hash table for long lists.
  class Index {
   public:
    int find(const void* key) const;
    void push(const void* key);
    int size() const { return keys_.size(); }
    void clear();

   private:
    static constexpr size_t kScanned = 16;
    std::vector<const void*> keys_;
    ska::flat_hash_map<const void*, int> rest_;
  };

  // Pins bytes `begin` to `end` of a storage, and returns its twin.
  c10::Storage lend_bytes(c10::StorageImpl& storage, size_t begin, size_t end, Access access);
  c10::Storage adopt_storage(const c10::Storage& storage);
  void write_back(Twin& twin);
  Twin* find_twin(const c10::StorageImpl* host);

  at::Tensor lend_compound(const at::Tensor& tensor, Access access);
  at::Tensor adopt_compound(at::Tensor result);
  void write_back(const Compound& compound);

  void* pool_ = nullptr;
  c10::DeviceIndex index_ = 0;
  size_t pinned_bytes_ = 0;
  bool has_mapped_operands_ = false, has_written_operands_ = false;
  // The first entries of `aliases_` and `twins_` are in use, one for each key of their index.
  std::vector<c10::intrusive_ptr<Alias>> aliases_;
  std::vector<Twin> twins_;
  Index lent_tensors_, lent_storages_;
  std::vector<Compound> compounds_;
  std::vector<Pin> pins_;
  std::vector<const Alias*> unbacked_outs_;  // larger than their storages, which is right only if they get resized
  std::vector<c10::Storage> replaced_storages_;  // their twins still point at them
};

}  // namespace vgpu
