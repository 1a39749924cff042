/* Replays a list of allocations and frees through the pool or through malloc. No memory is touched. */
#include <stdlib.h>
#include <vram.h>

typedef struct {
  uint64_t slot, nbytes; /* no bytes: free what the slot holds */
} event;

/* With no pool, uses malloc. Returns 0, or -1 if an allocation failed. */
int replay(const vram_api* api, void* pool, const event* events, size_t count, void** slots, int repeats) {
  vram_error error;
  while (repeats--) {
    for (const event* e = events; e < events + count; ++e) {
      if (e->nbytes) {
        slots[e->slot] = pool ? api->allocate(pool, e->nbytes, &error) : malloc(e->nbytes);
        if (!slots[e->slot]) return -1;
      } else if (pool) {
        api->free(slots[e->slot]);
      } else {
        free(slots[e->slot]);
      }
    }
  }
  return 0;
}
