/* The C interface of the pool and the ledger, for the torch bridge and the benchmarks. Private to this project.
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
  /* Or-ed in: */
  VRAM_SHARED = 2,       /* other threads may use the bytes while the pinning thread does something else */
  VRAM_VERIFY_LATER = 4, /* the caller will call `verify`, so `pin` need not check mapped bytes */
  VRAM_OVERDRAW = 8      /* take RAM beyond the budget and evict nothing, for work that a full disk must not stop */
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
  int64_t current, peak, allocated, freed;
} vram_stat;

enum { VRAM_ALL = 0, VRAM_SMALL_POOL = 1, VRAM_LARGE_POOL = 2 };

/* torch's DeviceStats, and then what the driver would say. The arrays are indexed as above. */
typedef struct {
  vram_stat allocation[3], segment[3], active[3], inactive_split[3];
  vram_stat allocated_bytes[3], reserved_bytes[3], active_bytes[3], inactive_split_bytes[3], requested_bytes[3];
  vram_stat oversize_allocations, oversize_segments;
  int64_t num_alloc_retries, num_ooms, num_oom_rejections, num_sync_all_streams, num_device_alloc, num_device_free;
  int64_t max_split_size; /* -1 if there is none */
  uint64_t total, driver_free;
} vram_ledger_stats;

/* A private pool is a part of a ledger whose free blocks serve only its own requests, as a CUDA graph's do. It is known
 * by a number: torch's pair (a, b) is a << 32 | b, and 0 is the ledger's ordinary cache. */
enum {
  VRAM_HELD = 1,  /* it is in use, so its free segments stay reserved */
  VRAM_LENDS = 2, /* a request of the ordinary cache that would fail may take its free blocks */
  VRAM_UNCUT = 4  /* its blocks are never cut */
};

/* Names the private pool for a request, or 0. Called on the requesting thread, with no lock held. */
typedef uint64_t (*vram_router)(void* ledger, uint64_t stream);
#define VRAM_UNBOOKED UINT64_MAX /* from a router: the request books nothing, and cannot fail */

typedef struct {
  uint64_t private_pool, segment_address, segment_size, address, size;
} vram_location;

typedef struct {
  const char* address;
  size_t nbytes;
} vram_range;

/* `change` is the entry's size, and negative for a refund. The totals are the ledger's afterwards. */
typedef void (*vram_listener)(void* ledger, void* address, int64_t change, size_t allocated, size_t reserved);

typedef struct {
  /* A pool lives while it is retained or has a block. */
  void (*retain)(void* pool);
  void (*release)(void* pool);

  /* A block that counts against the pool's size. No memory is touched. */
  void* (*allocate)(void* pool, size_t nbytes, vram_error* error);
  /* A block that does not count, and is pinned in `mode` until it is adopted or freed. */
  void* (*allocate_scratch)(void* pool, size_t nbytes, int mode, vram_error* error);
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

  /* Pins may take the pool over its RAM budget: the last unpin of a piece of work should `trim` it.
   * Returns 0, or 1 if some of the bytes are mapped from the spill file, and so call for `verify`. */
  int (*pin)(void* block, size_t offset, size_t nbytes, int mode, vram_error* error);
  void (*unpin)(void* block, size_t offset, size_t nbytes, int trim);
  int (*trim)(void* pool, vram_error* error);
  /* After using pinned bytes and before trusting the result: fails if the disk lost any of the block's data.
   * The range is cut off at the block's end. */
  int (*verify)(void* block, size_t offset, size_t nbytes, vram_error* error);
  /* For a block that was written from lost data: every later pin of it fails too. */
  void (*mark_lost)(void* block);

  void (*empty_cache)(void* pool);
  void (*stats)(void* pool, vram_stats* stats);
  void (*reset_peaks)(void* pool);
  void (*reset_totals)(void* pool);

  /* A ledger keeps one card's books. It lives while its Python object does or it has an entry.
   * While it records history with frames, whatever changes the books takes the GIL first. */

  /* An entry with no memory behind it. Zero bytes books nothing, but still gives an entry. */
  void* (*book)(void* ledger, size_t nbytes, uint64_t stream, vram_error* error);
  void (*refund)(void* entry);
  /* Hands an entry to a pool's block, whose `free` refunds it. The block's earlier entry is refunded now. */
  void (*attach)(void* block, void* entry);
  /* Books and attaches the size that the block was allocated with. */
  int (*charge)(void* ledger, void* block, uint64_t stream, vram_error* error);
  /* Fails as `book` would, but releases no cache, counts no failure and records no event. */
  int (*ledger_room)(void* ledger, size_t nbytes, uint64_t stream, vram_error* error);
  /* Once freed, a block that another stream has used stays active until the ledger's next booking. */
  void (*record_stream)(void* block, uint64_t stream);
  /* Where the ledger's snapshots show a block; 0 if it has no entry. */
  uint64_t (*ledger_address)(void* block);

  void (*ledger_empty_cache)(void* ledger);
  void (*ledger_stats)(void* ledger, vram_ledger_stats* stats);
  void (*ledger_reset_peaks)(void* ledger);
  void (*ledger_reset_totals)(void* ledger);
  /* The listener hears of every ledger's bookings and refunds, on the thread that made them, with no lock held. */
  void (*watch_ledgers)(vram_listener listener);

  /* The size that a pool's block was allocated with. */
  size_t (*nbytes)(void* block);

  /* A pool's block that does not count against its size, for the bytes of a private pool's segment. */
  void* (*reserve)(void* pool, size_t nbytes, vram_error* error);
  void (*route_ledgers)(vram_router router);
  int (*set_private_pool)(void* ledger, uint64_t private_pool, int flags, vram_error* error);
  /* Releases the free segments of one private pool, if it is not held. */
  void (*empty_private_pool)(void* ledger, uint64_t private_pool);
  /* While a graph is being captured, no cache is released and no block that another stream has used becomes free. */
  void (*count_capture)(void* ledger, int change);
  /* All zero for an entry of no bytes. */
  void (*locate)(void* entry, vram_location* location);
  /* Books `size` free bytes at an address, as a request for `nbytes`. */
  void* (*book_at)(void* ledger, uint64_t address, size_t size, size_t nbytes, vram_error* error);
  /* `record_stream` for an entry that no block has. */
  void (*record_entry_stream)(void* entry, uint64_t stream);

  /* Gives the address ranges in which any pool has its blocks, up to `capacity` of them, and returns their number. */
  size_t (*list_arenas)(vram_range* ranges, size_t capacity);
  /* The ledger that has booked a pool's block, or NULL. */
  void* (*ledger_of)(void* block);
} vram_api;

#endif
