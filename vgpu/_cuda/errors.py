"""The CUDA runtime's error codes."""

import torch

INVALID_VALUE, INVALID_CONFIGURATION, INVALID_CONTEXT, INVALID_HANDLE = 1, 9, 201, 400
ILLEGAL_STATE, CAPTURE_UNSUPPORTED = 401, 900
OUT_OF_MEMORY, INVALID_DEVICE, PEER_UNSUPPORTED, PEER_ALREADY_ENABLED, COOPERATIVE_TOO_LARGE = 2, 101, 217, 704, 720
ASSERT, ALREADY_REGISTERED, NOT_REGISTERED, MISALIGNED = 710, 712, 713, 716

# Those that programs commonly meet, in the words of cudaGetErrorString.
_TEXTS = {
    0: "no error",
    1: "invalid argument",
    2: "out of memory",
    3: "initialization error",
    4: "driver shutting down",
    9: "invalid configuration argument",
    35: "CUDA driver version is insufficient for CUDA runtime version",
    46: "CUDA-capable device(s) is/are busy or unavailable",
    98: "invalid device function",
    100: "no CUDA-capable device is detected",
    101: "invalid device ordinal",
    201: "invalid device context",
    209: "no kernel image is available for execution on the device",
    214: "uncorrectable ECC error encountered",
    217: "peer access is not supported between these two devices",
    400: "invalid resource handle",
    401: "the operation cannot be performed in the present state",
    600: "device not ready",
    700: "an illegal memory access was encountered",
    701: "too many resources requested for launch",
    702: "the launch timed out and was terminated",
    704: "peer access is already enabled",
    705: "peer access has not been enabled",
    709: "context is destroyed",
    710: "device-side assert triggered",
    712: "part or all of the requested memory range is already mapped",
    713: "pointer does not correspond to a registered memory region",
    715: "an illegal instruction was encountered",
    716: "misaligned address",
    719: "unspecified launch failure",
    720: "too many blocks in cooperative launch",
    800: "operation not permitted",
    801: "operation not supported",
    802: "system not yet initialized",
    803: "system has unsupported display driver / cuda driver combination",
    804: "forward compatibility was attempted on non supported HW",
    900: "operation not permitted when stream is capturing",
    901: "operation failed due to a previous error during capture",
    902: "operation would result in a merge of separate capture sequences",
    904: "capturing stream has unjoined work",
    906: "operation would make the legacy stream depend on a capturing blocking stream",
    907: "operation not permitted on an event last recorded in a capturing stream",
    999: "unknown error",
}


def text_of(code: int) -> str:
    return _TEXTS.get(code, f"error {code}")


def cuda_error(code: int, detail: str = "") -> Exception:
    error = torch.AcceleratorError(f"CUDA error: {text_of(code)}\n{detail}".rstrip())
    vars(error)["error_code"] = code
    return error
