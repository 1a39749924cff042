"""Which of the bridge's kernels runs each of torch's ops.

The host route runs the CPU's kernel on CPU aliases of the operands. The device route runs that same kernel
on the device tensors, which is right when it touches no data itself: it makes views or calls other ops.
"""

import re
from collections.abc import Container

import torch

from vgpu.bridge._library import library
from vgpu.bridge._recipe import Recipe, Route

_ALIASED_FIRST_ARGUMENT = re.compile(r"[^(]*\(Tensor\([^!)]*\)")  # Tensor(a), but not Tensor(a!)

# An entry without an overload name stands for every overload.

# These have a composite kernel that picks its method by device type, or reads data itself.
_HOST_COMPOSITES = {
    "_convolution",
    "_grid_sampler_2d_cpu_fallback",
    "_grid_sampler_2d_cpu_fallback_backward",
    "_nnpack_spatial_convolution",
    "conj_physical_",
    "convolution",
    "convolution_backward",
    "copy_",
    "kaiser_window",
    "ldexp",
    "ldexp_",
    "mkldnn_convolution",
    "mode.values",
}

# These are handed every parameter of a model. The foreach ops need no entry: they are composites that loop.
_BY_ENTRY = {
    "_amp_foreach_non_finite_check_and_unscale_",
    "_fused_adagrad_",
    "_fused_adam_",
    "_fused_adamw_",
    "_fused_sgd_",
}

# These have a CPU kernel, which must see the device tensors.
_DEVICE_KERNELS = {
    "CPU": {
        "_fused_sdp_choice",
        "_nested_tensor_size",
        "is_set_to",
        "native_dropout",  # has no generator argument, so on the host it would draw from the CPU's
        "set_",
    },
    "sparse": {
        "_coalesced_",
        "_dimI",
        "_dimV",
        "_nnz",
        "copy_",
        "copy_sparse_to_sparse_",
        "dense_dim",
        "is_coalesced",
        "resize_",
        "resize_as_sparse_",
        "sparse_dim",
        "sparse_resize_",
        "sparse_resize_and_clear_",
    },
    "nested": {
        "_fused_sdp_choice",
        "_nested_tensor_size",
        "_nested_tensor_storage_offsets",
        "_nested_tensor_strides",
        "copy_",
        "is_same_size",
    },
}

# Composites above autograd that call a factory by device name. The device route gives it their operand's pool.
_CALL_FACTORIES = {
    "_scaled_dot_product_attention_math",
    "combinations",
    "corrcoef",
    "cosine_similarity",
    "cov",
    "ctc_loss",
    "embedding_bag",
    "feature_alpha_dropout",
    "feature_alpha_dropout_",
    "feature_dropout",
    "feature_dropout_",
    "istft",
    "linalg_matrix_power",
    "linalg_matrix_rank",
    "linalg_pinv",
    "logdet",
    "nanquantile",
    "one_hot",
    "pinverse",
    "quantile",
    "scaled_dot_product_attention",
}

# The arguments that may be on another device, as on a card. 0-dim CPU inputs always may.
ANY_DEVICE = {
    "copy_": {"self", "src"},
    "index": {"indices"},
    "_index_put_impl_": {"indices"},
    "_nested_from_padded": {"cpu_nested_shape_example"},
    "_ctc_loss": {"input_lengths", "target_lengths"},
    "_ctc_loss_backward": {"input_lengths", "target_lengths"},
}

# The bridge has kernels of its own for these (csrc/dispatch/storage_ops.cpp).
_NATIVE = {
    "_efficientzerotensor",
    "_reshape_alias",
    "as_strided",
    "empty.memory_format",
    "empty_strided",
    "record_stream",
    "resize_",
    "set_",
    "set_.source_Storage_storage_offset",
    "view",
}

# The prefixes of the dispatch keys, with their tables above.
LAYOUTS = {"": "CPU", "Sparse": "sparse", "SparseCsr": "sparse", "NestedTensor": "nested"}

Routes = dict[tuple[str, str], Recipe]  # by op, such as "add.Tensor", and the prefix of the dispatch key


def choose() -> Routes:
    routes: Routes = {}
    for prefix, table in LAYOUTS.items():
        for op in ops_with(f"{prefix}CPU"):
            text = str(schema_of(op))
            if _is_in(_DEVICE_KERNELS[table], op) or _is_view(text) or (prefix and "Device? device" in text):
                routes[op, prefix] = Recipe(Route.DEVICE)
            else:
                route = Route.HOST_BY_ENTRY if _is_in(_BY_ENTRY, op) else Route.HOST
                routes[op, prefix] = Recipe(route, any_device=_any_device(op))
    for op in ops_with("CompositeExplicitAutograd") | ops_with("CompositeExplicitAutogradNonFunctional"):
        if (op, "") in routes:
            continue
        if _is_in(_HOST_COMPOSITES, op):
            routes[op, ""] = Recipe(Route.HOST, any_device=_any_device(op))
        elif op not in ("_unsafe_view", "_lazy_clone") and not _is_view(str(schema_of(op))):  # it may allocate
            routes[op, ""] = Recipe(Route.DEVICE)
    for op in ops_with("CompositeImplicitAutograd"):
        if _is_in(_CALL_FACTORIES, op) and (op, "") not in routes:
            routes[op, ""] = routes[op, "Autograd"] = Recipe(Route.DEVICE)
    return routes


def register(routes: Routes, backend: str) -> None:
    route = library().vgpu_route
    for (op, prefix), recipe in (_out_composites(routes) | routes).items():
        if prefix or op not in _NATIVE:
            name, _, overload = (op if "::" in op else f"aten::{op}").partition(".")
            route(name.encode(), overload.encode(), (prefix + backend).encode(), recipe)


def _out_composites(routes: Routes) -> Routes:
    """These write to `out` in steps. On the device route, a full disk cannot stop them halfway."""
    return {
        (op, prefix): Recipe(Route.DEVICE)
        for op in ops_with("CompositeImplicitAutograd")
        if "." in op and (op, "") not in routes and any(argument.is_out for argument in schema_of(op).arguments)
        for prefix in ("", "Autograd")
    }


def ops_with(key: str) -> set[str]:
    """Names such as "add.Tensor"."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name[6:] for name in names if name.startswith("aten::")}


def schema_of(op: str) -> torch.FunctionSchema:
    name, _, overload = (op if "::" in op else f"aten::{op}").partition(".")
    return torch._C._dispatch_find_schema_or_throw(name, overload).schema()


def positions(op: str, names: Container[str]) -> int:
    """A mask of the op's arguments that have these names."""
    return sum(1 << i for i, argument in enumerate(schema_of(op).arguments) if argument.name in names)


def _is_in(table: set[str], op: str) -> bool:
    return op in table or op.partition(".")[0] in table


def _is_view(schema: str) -> bool:
    return _ALIASED_FIRST_ARGUMENT.match(schema) is not None


def _any_device(op: str) -> int:
    names = ANY_DEVICE.get(op.partition(".")[0])
    return positions(op, names) if names else 0
