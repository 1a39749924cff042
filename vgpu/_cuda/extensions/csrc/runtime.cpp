// All of the runtime but its part for torch, as one unit, so that the compiler can inline along an access's path.
#define __CUDACC__
#define VGPU_PER_THREAD inline __attribute__((tls_model("initial-exec"), used)) thread_local constinit

#include "global_memory.cpp"
#include "grid.cpp"
#include "hooks.cpp"
#include "host.cpp"
#include "intrinsics.cpp"
#include "libraries.cpp"
#include "scheduler.cpp"
#include "shared_memory.cpp"
