/* The pool's C interface, for the torch bridge and the benchmarks. Private to this project.
 *
 * Every function is thread-safe and none needs the GIL. One that can fail returns NULL or -1, fills in
 * the vram_error, and leaves every block's contents as they were.
 */
#ifndef VRAM_H
#define VRAM_H

#include <stddef.h>
#include <stdint.h>

enum { VRAM_OUT_OF_MEMORY = 1, VRAM_SYSTEM_ERROR = 2, VRAM_FORKED = 3 };

enum {
  VRAM_READ = 0, /* undeclared writes are kept too, but may be slow */
  VRAM_WRITE = 1,
  VRAM_SHARED = 2 /* or-ed in: other threads may use the bytes while the pinning thread does something else */
};

typedef struct {
  int kind;
  int os_errno;
  char text[1024];
} vram_error;

/* Described in docs/vram.md. */
typedef struct {
  uint64_t size, ram;
  uint64_t allocated, peak_allocated, total_allocated;
  uint64_t blocks, peak_blocks, total_blocks;
  uint64_t reserved, peak_reserved, total_reserved;
  uint64_t resident, peak_resident, spilled, bytes_read, bytes_written;
  uint64_t hits, misses, wait_nanoseconds;
  uint64_t scratch, out_of_memory_errors;
} vram_stats;

typedef struct {
  /* A pool lives while it is retained or has a block. */
  void (*retain)(void* pool);
  void (*release)(void* pool);

  /* A block that counts against the pool's size. No memory is touched. */
  void* (*allocate)(void* pool, size_t nbytes, vram_error* error);
  /* A block that does not count, and is pinned for writing until it is adopted or freed. */
  void* (*allocate_scratch)(void* pool, size_t nbytes, vram_error* error);
  /* Turns scratch into an ordinary, unpinned block. */
  int (*adopt)(void* block, vram_error* error);
  /* A pinned block is freed by its last unpin. */
  void (*free)(void* block);
  /* Fails as `allocate` would, but counts nothing. */
  int (*check_room)(void* pool, size_t nbytes, vram_error* error);

  /* A block's address never changes. Use it only while the bytes are pinned. */
  char* (*address)(void* block);
  void* (*pool_of)(void* block);
  /* The live block, in any pool, that has all of these bytes; else NULL. Slow: it walks an arena. */
  void* (*find_block)(const char* address, size_t nbytes);

  /* Pins may take the pool over its RAM budget: the last unpin of a piece of work should `trim` it. */
  int (*pin)(void* block, size_t offset, size_t nbytes, int mode, vram_error* error);
  void (*unpin)(void* block, size_t offset, size_t nbytes, int trim);
  void (*trim)(void* pool);

  void (*empty_cache)(void* pool);
  void (*stats)(void* pool, vram_stats* stats);
  void (*reset_peaks)(void* pool);
  void (*reset_totals)(void* pool);
} vram_api;

#endif
