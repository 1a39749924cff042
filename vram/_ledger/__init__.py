"""What a card would report: CUDA's caching allocator as bookkeeping, with no memory behind it."""
