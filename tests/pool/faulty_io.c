/* Preloaded, it makes file I/O fail as set_fault says. */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

/* 1 full disk, 2 write error, 3 read error, 4 short and interrupted transfers, 5 writes that are lost silently */
static int fault;
static _Atomic unsigned calls;

void set_fault(int kind) { __atomic_store_n(&fault, kind, __ATOMIC_SEQ_CST); }

static ssize_t transfer(long call, int fd, const void* data, size_t nbytes, off_t offset) {
  if (call == SYS_pwrite64 && fault == 1) return errno = ENOSPC, -1;
  if (fault == (call == SYS_pwrite64 ? 2 : 3)) return errno = EIO, -1;
  if (call == SYS_pwrite64 && fault == 5) return syscall(call, fd, "", 1, offset + nbytes - 1), nbytes;
  if (fault == 4 && calls++ % 2) return errno = EINTR, -1;
  return syscall(call, fd, data, fault == 4 && nbytes > 99999 ? 99999 : nbytes, offset);
}

ssize_t pwrite64(int fd, const void* data, size_t n, off_t at) { return transfer(SYS_pwrite64, fd, data, n, at); }
ssize_t pread64(int fd, void* data, size_t n, off_t at) { return transfer(SYS_pread64, fd, data, n, at); }

int madvise(void* address, size_t nbytes, int advice) {
  if (fault == 3 && advice == 22) return errno = EFAULT, -1; /* MADV_POPULATE_READ, on a page that cannot be read */
  return syscall(SYS_madvise, address, nbytes, advice);
}
