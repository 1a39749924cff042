// Redirects some of the functions that other libraries import, by writing to their tables of imports.
//
//   dlopen        finds no driver, under any path.
//   dlsym         hooks new libraries, since it comes between loading one and calling it.
//   pthread_once  The CUDA runtime, shared or static, looks for the driver once and then repeats its error. Each of
//                 its functions passes that pthread_once again, which is the only sign of a later call.
//   cuda*, cu*    tell which library made the call and whether it is a probe, which the stack may not.
//   exit          See escape.cpp.
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <cstring>
#include <set>
#include <string_view>
#include <utility>

#include "libcuda.h"

namespace libcuda {

Settings& settings = *new Settings;

namespace {

bool starts_with(std::string_view text, std::string_view prefix) { return text.substr(0, prefix.size()) == prefix; }

bool contains(const std::vector<std::string>& names, std::string_view name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// The pthread_once controls under which the driver was looked for. Readers take no lock, and nothing is removed.
struct Control {
  const void* address;
  const Control* next;
};
std::atomic<const Control*> driver_controls;
thread_local unsigned driver_searches;

void add_driver_control(const void* address) {
  auto* control = new Control{address, driver_controls};
  while (!driver_controls.compare_exchange_weak(control->next, control)) {
  }
}

int hooked_pthread_once(pthread_once_t* control, void (*initialize)()) {
  for (const Control* each = driver_controls; each; each = each->next) {
    if (each->address != control) continue;
    report(Request::kUnknown);
    return pthread_once(control, initialize);
  }
  const unsigned before = driver_searches;
  const int result = pthread_once(control, initialize);
  if (std::exchange(driver_searches, before) != before) add_driver_control(control);  // the innermost one only
  return result;
}

[[gnu::noinline]] const char* other_than_driver(const char* path) {
  if (!path || !starts_with(basename(path), "libcuda.so")) return path;
  ++driver_searches;
  report(Request::kLoad);
  return "/no/driver/under/vgpu/libcuda.so.1";
}

// These two must end in a jump, since glibc searches on behalf of the library that their return address is in.
[[gnu::no_sanitize("address", "thread", "undefined")]] void* hooked_dlopen(const char* path, int flags) {
  return dlopen(other_than_driver(path), flags);
}

[[gnu::no_sanitize("address", "thread", "undefined")]] void* hooked_dlsym(void* library, const char* name) {
  hook_new_libraries();
  return dlsym(library, name);
}

template <void (*end)(int)>
void hooked_exit(int status) {
  try_escape();
  end(status);
}

// Each library that imports CUDA's functions gets a pair of its own. Those beyond the table share the first.
constexpr size_t kMaxImporters = 128;
auto& importers = *new std::array<std::string, kMaxImporters>;

template <size_t number>
int hooked_cuda_function() {
  report(number % 2 ? Request::kProbe : Request::kWork, importers[number / 2].c_str());
  return kNoDevice;
}

template <size_t... numbers>
constexpr auto make_cuda_hooks(std::index_sequence<numbers...>) {
  return std::array<int (*)(), sizeof...(numbers)>{hooked_cuda_function<numbers>...};
}
constexpr auto cuda_hooks = make_cuda_hooks(std::make_index_sequence<2 * kMaxImporters>());

void* cuda_hook(const char* importer, bool is_probe) {
  const auto is_usable = [&](const std::string& each) { return each.empty() || each == importer; };
  const size_t number =
      (std::find_if(importers.begin() + 1, importers.end(), is_usable) - importers.begin()) % kMaxImporters;
  if (number && importers[number].empty()) importers[number] = importer;
  return reinterpret_cast<void*>(cuda_hooks[2 * number + is_probe]);
}

// A loaded library's headers.
class Library {
 public:
  explicit Library(const dl_phdr_info& info) : info_(info) {}

  bool holds(const void* address) const {
    bool found = false;
    for_segments(PT_LOAD, [&](const auto& segment) { found |= is_within(segment, address); });
    return found;
  }

  void hook_imports() const {
    bool links_driver = false, links_runtime = false, loads_libraries = false;
    for_entries(DT_NEEDED, [&](uintptr_t name) {
      links_driver |= starts_with(table<char>(DT_STRTAB) + name, "libcuda.so");
      links_runtime |= starts_with(table<char>(DT_STRTAB) + name, "libcudart");
    });
    for_imports([&](std::string_view name, void**) { loads_libraries |= name == "dlopen"; });
    const auto is_cudas = [&](std::string_view name) {
      const auto is_word_after = [&](std::string_view prefix) {
        return starts_with(name, prefix) && std::isupper(name.data()[prefix.size()]);
      };
      return (links_driver && is_word_after("cu")) ||
             (links_runtime && (is_word_after("cuda") || starts_with(name, "__cudaLaunch")));
    };
    for_imports([&](std::string_view name, void** slot) {
      if (name == "dlopen") write(slot, hooked_dlopen);
      if (name == "dlsym") write(slot, hooked_dlsym);
      if (name == "pthread_once" && loads_libraries) write(slot, hooked_pthread_once);
      if (name == "exit") write(slot, hooked_exit<exit>);
      if (name == "quick_exit") write(slot, hooked_exit<quick_exit>);
      if (name == "_exit" || name == "_Exit") write(slot, hooked_exit<_exit>);
      if (is_cudas(name) && !contains(settings.host_only, name)) {
        write(slot, cuda_hook(info_.dlpi_name, contains(settings.probes, name.substr(0, name.find("_v")))));
      }
    });
  }

  // For a library that looks for the driver from a constructor, before it has hooks. Glibc sets a control to an odd
  // number while its initializer runs. Other words that match do no harm: none is ever passed to pthread_once.
  void note_running_controls() const {
    for_segments(PT_LOAD, [&](const auto& segment) {
      if (!(segment.p_flags & PF_W)) return;
      const auto* words = reinterpret_cast<const int*>((info_.dlpi_addr + segment.p_vaddr) & -sizeof(int));
      for (size_t i = 0; i < segment.p_memsz / sizeof(int); ++i) {
        if (words[i] > 0 && words[i] < 64 && words[i] % 4 == 1) add_driver_control(words + i);
      }
    });
  }

 private:
  template <typename Visit>
  void for_segments(unsigned type, Visit visit) const {
    for (int i = 0; i < info_.dlpi_phnum; ++i) {
      if (info_.dlpi_phdr[i].p_type == type) visit(info_.dlpi_phdr[i]);
    }
  }

  bool is_within(const ElfW(Phdr) & segment, const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - info_.dlpi_addr - segment.p_vaddr < segment.p_memsz;
  }

  template <typename Visit>
  void for_entries(int tag, Visit visit) const {
    for_segments(PT_DYNAMIC, [&](const auto& segment) {
      for (auto* entry = reinterpret_cast<const ElfW(Dyn)*>(info_.dlpi_addr + segment.p_vaddr); entry->d_tag; ++entry) {
        if (entry->d_tag == tag) visit(entry->d_un.d_val);
      }
    });
  }

  uintptr_t entry(int tag) const {
    uintptr_t found = 0;
    for_entries(tag, [&](uintptr_t value) { found = value; });
    return found;
  }

  template <typename Item>
  const Item* table(int tag) const {
    const uintptr_t address = entry(tag);  // which glibc has made absolute, unless the section is read-only
    return reinterpret_cast<const Item*>(address < info_.dlpi_addr ? info_.dlpi_addr + address : address);
  }

  template <typename Visit>
  void for_imports(Visit visit) const {
    const auto* symbols = table<ElfW(Sym)>(DT_SYMTAB);
    const char* names = table<char>(DT_STRTAB);
    const auto scan = [&](int tag, int size_tag, size_t first) {
      const auto* relocations = table<ElfW(Rela)>(tag);
      for (size_t i = first, count = entry(size_tag) / sizeof(*relocations); i < count; ++i) {
        const auto& symbol = symbols[ELF64_R_SYM(relocations[i].r_info)];
        if (symbol.st_shndx != SHN_UNDEF || !symbol.st_name || relocations[i].r_addend) continue;
        visit(names + symbol.st_name, reinterpret_cast<void**>(info_.dlpi_addr + relocations[i].r_offset));
      }
    };
    scan(DT_JMPREL, DT_PLTRELSZ, 0);
    scan(DT_RELA, DT_RELASZ, entry(DT_RELACOUNT));  // those before it have no symbol
  }

  template <typename Function>
  void write(void** slot, Function* hook) const {
    const uintptr_t page_size = getpagesize(), page = reinterpret_cast<uintptr_t>(slot) & -page_size;
    bool is_data = false, is_sealed = false;
    for_segments(PT_LOAD, [&](const auto& segment) { is_data |= segment.p_flags & PF_W && is_within(segment, slot); });
    for_segments(PT_GNU_RELRO, [&](const auto& segment) {  // its last page is sealed only if it is whole
      const uintptr_t start = info_.dlpi_addr + segment.p_vaddr;
      is_sealed = page >= (start & -page_size) && page + page_size <= start + segment.p_memsz;
    });
    if (!is_data || (is_sealed && mprotect(reinterpret_cast<void*>(page), page_size, PROT_READ | PROT_WRITE))) return;
    __atomic_store_n(slot, reinterpret_cast<void*>(hook), __ATOMIC_RELEASE);
    if (is_sealed) mprotect(reinterpret_cast<void*>(page), page_size, PROT_READ);
  }

  const dl_phdr_info& info_;
};

// Glibc holds a lock meanwhile, which also guards `importers` and the three variables below.
template <typename Visit>
void for_libraries(Visit visit) {
  dl_iterate_phdr([](dl_phdr_info* info, size_t, void* state) -> int { return !(*static_cast<Visit*>(state))(*info); },
                  &visit);
}

auto& hooked = *new std::set<const void*>;  // by their program headers
unsigned long long loads_seen, unloads_seen;

bool needs_hooks(const dl_phdr_info& info) {
  const auto is_prefix = [&](const std::string& prefix) { return starts_with(info.dlpi_name, prefix); };
  return !Library(info).holds(&loads_seen) && !Library(info).holds(reinterpret_cast<void*>(&dl_iterate_phdr)) &&
         std::none_of(settings.untouched.begin(), settings.untouched.end(), is_prefix);
}

}  // namespace

[[gnu::noinline]] void hook_new_libraries() {
  std::set<const void*> fresh;
  unsigned long long loads = 0;
  for_libraries([&](const dl_phdr_info& info) {
    if (info.dlpi_adds == loads_seen) return false;
    loads = info.dlpi_adds;
    if (std::exchange(unloads_seen, info.dlpi_subs) != info.dlpi_subs) hooked.clear();  // addresses may be reused
    if (!hooked.count(info.dlpi_phdr)) fresh.insert(info.dlpi_phdr);
    return true;
  });
  if (!loads) return;
  Dl_info ignored;
  dladdr(&loads_seen,
         &ignored);  // waits for another thread's dlopen, whose libraries are listed before they are linked
  for_libraries([&](const dl_phdr_info& info) {
    if (fresh.count(info.dlpi_phdr) && hooked.insert(info.dlpi_phdr).second && needs_hooks(info)) {
      Library(info).hook_imports();
    }
    loads_seen = loads;
    return true;
  });
}

void report_driver_use(const void* caller) {
  for_libraries([&](const dl_phdr_info& info) {
    if (!Library(info).holds(caller)) return true;
    if (!hooked.count(info.dlpi_phdr)) Library(info).note_running_controls();
    return false;
  });
  hook_new_libraries();
  report(Request::kUnknown);
}

}  // namespace libcuda
