"""A 64-bit checksum that keeps up with memory, in plain C that compilers vectorize for any processor.

Each 512 bytes go through NH, the hash inside UMAC (RFC 4418): add a random key to each word, multiply the words in
pairs, and sum. For any two different inputs, about one key in 2^32 gives the same sum. A plain sum beside it changes
whenever a single word does. Both are then mixed into the running value, so that the order of the chunks matters.
"""

from libc.stdint cimport uint32_t, uint64_t


cdef extern from * nogil:
    void __builtin_prefetch(const void* address)

cdef enum:
    PAIRS = 64  # of 32-bit words in a chunk
    CHUNK_BYTES = 512
    CACHE_LINE_BYTES = 64
    PREFETCH_BYTES = 4096  # the processor's own prefetching stops at the end of a page

cdef uint32_t keys[2 * PAIRS]


cdef inline uint64_t mix(uint64_t value) noexcept nogil:
    """SplitMix64's output function: one to one, and each input bit affects every output bit."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9ULL
    value = (value ^ value >> 27) * 0x94D049BB133111EBULL
    return value ^ value >> 31


cdef uint64_t checksum(const char* data, size_t nbytes, uint64_t so_far) noexcept nogil:
    cdef const uint32_t* words
    cdef uint64_t products
    cdef uint32_t total, left, right
    cdef size_t chunk, i
    for chunk in range(nbytes // CHUNK_BYTES):
        words = <const uint32_t*>(data + chunk * CHUNK_BYTES)
        for i in range(<size_t>(CHUNK_BYTES // CACHE_LINE_BYTES)):
            __builtin_prefetch(<const char*>words + PREFETCH_BYTES + i * CACHE_LINE_BYTES)
        products = total = 0
        for i in range(<size_t>PAIRS):
            left, right = words[i] + keys[i], words[PAIRS + i] + keys[PAIRS + i]
            products += <uint64_t>left * right
            total += left + right
        so_far = mix(mix(so_far ^ products) ^ total)
        so_far += so_far == 0
    return so_far


def of(bytes data not None):
    """The checksum of some bytes, for the tests and the benchmarks."""
    if len(data) == 0 or len(data) % CHUNK_BYTES:
        raise ValueError(f"the length must be a positive multiple of {<int>CHUNK_BYTES}, not {len(data)}")
    return checksum(data, len(data), 0)


for number in range(2 * PAIRS):
    keys[number] = <uint32_t>mix(<uint64_t>(number + 1) * 0x9E3779B97F4A7C15ULL)
