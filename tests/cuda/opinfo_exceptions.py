"""Where the virtual card departs from OpInfo. Dtypes are regular expressions. docs/cuda.md repeats the list."""

LISTED = {
    # Listed by default, but torch has them for the CPU only, and a card refuses them too.
    "sparse.mm.reduce": ".*",
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu": ".*",
    # For the infinity norm, the CPU's gradient is NaN and the card's is finite.
    "renorm": "complex64",
    # A step of the gradient's formula overflows, and the CPU's reference is in complex64.
    "logaddexp": "complex32",
    "pow": "complex32",
}

UNLISTED = {
    # These entries cover some dtypes of an op that takes more.
    "broadcast_shapes": ".*",
    "nn.functional.silu.complex": ".*float.*",
    "bmm.triton_optimized": "complex.*",
    "lu_unpack": "u?int.*|bool|b?float16",
    # Looking for a bool gradient would slow every dropout's backward.
    "native_dropout_backward": "bool",
}

# How many of each op's error inputs are exceptions.
ERROR_INPUTS = {
    # Torch expects these not to raise, on any device.
    "clamp_max": 1,
    "clamp_min": 1,
    "__rmod__": 1,
    "__rpow__": 1,
    "__rsub__": 1,
    # A card lacks the op, and says that instead.
    "histogramdd": 1,
}
