// The types and constants of CUDA's runtime API.
#pragma once

#include "abi.h"

// vgpu_version.h is generated, and has the version that torch was built with.
#include <vgpu_version.h>
#define CUDART_VERSION VGPU_CUDA_VERSION
#define CUDA_VERSION VGPU_CUDA_VERSION

#define VGPU_ERRORS(define)                                                                                          \
  define(cudaSuccess, 0) define(cudaErrorInvalidValue, 1) define(cudaErrorMemoryAllocation, 2) define(               \
      cudaErrorInitializationError, 3) define(cudaErrorCudartUnloading, 4) define(cudaErrorInvalidConfiguration, 9)  \
      define(cudaErrorInvalidSymbol, 13) define(cudaErrorInvalidDevicePointer, 17)                                   \
          define(cudaErrorInvalidMemcpyDirection, 21) define(cudaErrorInsufficientDriver, 35)                        \
              define(cudaErrorMissingConfiguration, 52) define(cudaErrorInvalidDeviceFunction, 98)                   \
                  define(cudaErrorNoDevice, 100) define(cudaErrorInvalidDevice, 101)                                 \
                      define(cudaErrorNoKernelImageForDevice, 209) define(cudaErrorPeerAccessUnsupported, 217)       \
                          define(cudaErrorInvalidResourceHandle, 400) define(cudaErrorNotReady, 600)                 \
                              define(cudaErrorIllegalAddress, 700) define(cudaErrorLaunchOutOfResources, 701)        \
                                  define(cudaErrorLaunchTimeout, 702) define(cudaErrorPeerAccessAlreadyEnabled, 704) \
                                      define(cudaErrorAssert, 710) define(cudaErrorHostMemoryAlreadyRegistered, 712) \
                                          define(cudaErrorHostMemoryNotRegistered, 713)                              \
                                              define(cudaErrorMisalignedAddress, 716)                                \
                                                  define(cudaErrorLaunchFailure, 719)                                \
                                                      define(cudaErrorCooperativeLaunchTooLarge, 720)                \
                                                          define(cudaErrorNotPermitted, 800)                         \
                                                              define(cudaErrorNotSupported, 801)                     \
                                                                  define(cudaErrorStreamCaptureUnsupported, 900)     \
                                                                      define(cudaErrorStreamCaptureInvalidated, 901) \
                                                                          define(cudaErrorUnknown, 999)

#define VGPU_ENUMERATOR(name, code) name = code,
typedef enum cudaError { VGPU_ERRORS(VGPU_ENUMERATOR) } cudaError_t;
#undef VGPU_ENUMERATOR

typedef struct CUevent_st* cudaEvent_t;
typedef struct CUgraph_st* cudaGraph_t;
typedef struct CUuserObject_st* cudaUserObject_t;
typedef cudaStream_t CUstream;
typedef void (*cudaHostFn_t)(void*);

struct cudaIpcEventHandle_t {
  char reserved[64];
};

#define cudaStreamLegacy ((cudaStream_t)1)
#define cudaStreamPerThread ((cudaStream_t)2)
#define cudaStreamDefault 0
#define cudaStreamNonBlocking 1
#define cudaEventDefault 0
#define cudaEventBlockingSync 1
#define cudaEventDisableTiming 2
#define cudaEventInterprocess 4
#define cudaEventRecordDefault 0
#define cudaEventRecordExternal 1
#define cudaEventWaitDefault 0
#define cudaEventWaitExternal 1
#define cudaHostAllocDefault 0
#define cudaHostAllocPortable 1
#define cudaHostAllocMapped 2
#define cudaHostAllocWriteCombined 4
#define cudaHostRegisterDefault 0
#define cudaHostRegisterPortable 1
#define cudaHostRegisterMapped 2
#define cudaMemAttachGlobal 1
#define cudaUserObjectNoDestructorSync 1
#define cudaGraphUserObjectMove 1

enum cudaMemcpyKind {
  cudaMemcpyHostToHost,
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault
};
enum cudaMemoryType { cudaMemoryTypeUnregistered, cudaMemoryTypeHost, cudaMemoryTypeDevice, cudaMemoryTypeManaged };
enum cudaStreamCaptureStatus {
  cudaStreamCaptureStatusNone,
  cudaStreamCaptureStatusActive,
  cudaStreamCaptureStatusInvalidated
};
enum cudaStreamCaptureMode {
  cudaStreamCaptureModeGlobal,
  cudaStreamCaptureModeThreadLocal,
  cudaStreamCaptureModeRelaxed
};
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize = 8,
  cudaFuncAttributePreferredSharedMemoryCarveout
};
enum cudaSharedCarveout {
  cudaSharedmemCarveoutDefault = -1,
  cudaSharedmemCarveoutMaxL1,
  cudaSharedmemCarveoutMaxShared = 100
};
enum cudaFuncCache {
  cudaFuncCachePreferNone,
  cudaFuncCachePreferShared,
  cudaFuncCachePreferL1,
  cudaFuncCachePreferEqual
};
enum cudaSharedMemConfig {
  cudaSharedMemBankSizeDefault,
  cudaSharedMemBankSizeFourByte,
  cudaSharedMemBankSizeEightByte
};

// _cuda/extensions/runtime/properties.py has their values.
enum cudaDeviceAttr {
  cudaDevAttrMaxThreadsPerBlock = 1,
  cudaDevAttrMaxBlockDimX,
  cudaDevAttrMaxBlockDimY,
  cudaDevAttrMaxBlockDimZ,
  cudaDevAttrMaxGridDimX,
  cudaDevAttrMaxGridDimY,
  cudaDevAttrMaxGridDimZ,
  cudaDevAttrMaxSharedMemoryPerBlock,
  cudaDevAttrTotalConstantMemory,
  cudaDevAttrWarpSize,
  cudaDevAttrMaxRegistersPerBlock = 12,
  cudaDevAttrClockRate,
  cudaDevAttrMultiProcessorCount = 16,
  cudaDevAttrMemoryClockRate = 36,
  cudaDevAttrGlobalMemoryBusWidth,
  cudaDevAttrL2CacheSize,
  cudaDevAttrMaxThreadsPerMultiProcessor,
  cudaDevAttrComputeCapabilityMajor = 75,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor = 81,
  cudaDevAttrMaxRegistersPerMultiprocessor,
  cudaDevAttrCooperativeLaunch = 95,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = 97,
  cudaDevAttrMaxBlocksPerMultiprocessor = 106,
};

struct cudaDeviceProp {
  char name[256];
  size_t totalGlobalMem, totalConstMem, sharedMemPerBlock, sharedMemPerBlockOptin, sharedMemPerMultiprocessor;
  int major, minor, multiProcessorCount, warpSize, l2CacheSize, memoryBusWidth, clockRate, memoryClockRate;
  int maxThreadsPerBlock, maxThreadsPerMultiProcessor, maxBlocksPerMultiProcessor, maxThreadsDim[3], maxGridSize[3];
  int regsPerBlock, regsPerMultiprocessor, cooperativeLaunch;
};

struct cudaPointerAttributes {
  cudaMemoryType type;
  int device;
  void *devicePointer, *hostPointer;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  struct cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};
