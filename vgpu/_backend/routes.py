"""Which of the bridge's kernels runs each of torch's ops.

The host route runs the CPU's kernel on CPU aliases of the operands. The device route runs that same kernel
on the device tensors, which is right when it touches no data itself: it makes views or calls other ops.
"""

import torch

from vgpu.bridge._library import library

_HOST, _DEVICE, _HOST_BY_ENTRY = range(3)  # Route in csrc/kernel.h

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
_ANY_DEVICE = {
    "copy_": {"self", "src"},
    "index": {"indices"},
    "_index_put_impl_": {"indices"},
    "_nested_from_padded": {"cpu_nested_shape_example"},
    "_ctc_loss": {"input_lengths", "target_lengths"},
    "_ctc_loss_backward": {"input_lengths", "target_lengths"},
}

_LAYOUTS = (
    ("CPU", "PrivateUse1", "CPU"),
    ("SparseCPU", "SparsePrivateUse1", "sparse"),
    ("SparseCsrCPU", "SparseCsrPrivateUse1", "sparse"),
    ("NestedTensorCPU", "NestedTensorPrivateUse1", "nested"),
)


def install() -> None:
    for cpu_key, key, table in _LAYOUTS:
        for op in _ops_with(cpu_key) - _ops_with(key):
            schema = _schema(op)
            on_device = _is_in(_DEVICE_KERNELS[table], op) or _is_view(schema) or (table != "CPU" and _moves(schema))
            _register(schema, key, _DEVICE if on_device else _HOST_BY_ENTRY if _is_in(_BY_ENTRY, op) else _HOST)
    composites = _ops_with("CompositeExplicitAutograd") | _ops_with("CompositeExplicitAutogradNonFunctional")
    for op in composites - _ops_with("PrivateUse1"):
        schema = _schema(op)
        if _is_in(_HOST_COMPOSITES, op):
            _register(schema, "PrivateUse1", _HOST)
        elif _may_allocate(schema):
            _register(schema, "PrivateUse1", _DEVICE)
    for op in _ops_with("CompositeImplicitAutograd") - _ops_with("PrivateUse1"):
        if _is_in(_CALL_FACTORIES, op):
            for key in ("PrivateUse1", "AutogradPrivateUse1"):
                _register(_schema(op), key, _DEVICE)


def _ops_with(key: str) -> set[str]:
    """Names such as "add.Tensor"."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def _schema(op: str) -> torch.FunctionSchema:
    name, _, overload = op.partition(".")
    return torch._C._dispatch_find_schema_or_throw(f"aten::{name}", overload).schema()


def _is_in(table: set[str], op: str) -> bool:
    return op in table or op.partition(".")[0] in table


def _is_view(schema: torch.FunctionSchema) -> bool:
    first = schema.arguments[0].alias_info if schema.arguments else None
    return first is not None and not first.is_write


def _moves(schema: torch.FunctionSchema) -> bool:
    return any(argument.name == "device" for argument in schema.arguments)


def _may_allocate(schema: torch.FunctionSchema) -> bool:
    return not _is_view(schema) and schema.name != "aten::_unsafe_view"


def _register(schema: torch.FunctionSchema, key: str, route: int) -> None:
    names = _ANY_DEVICE.get(schema.name.removeprefix("aten::"))
    any_device = sum(1 << i for i, argument in enumerate(schema.arguments) if argument.name in names) if names else 0
    library().vgpu_route(schema.name.encode(), schema.overload_name.encode(), key.encode(), route, any_device)
