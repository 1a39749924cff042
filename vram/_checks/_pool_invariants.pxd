from vram._base._blocks cimport Heap

cdef require(bint holds, str invariant)
cdef list listed_blocks(Heap* heap)
