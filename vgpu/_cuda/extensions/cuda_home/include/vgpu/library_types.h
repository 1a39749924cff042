// What torch's headers need of the libraries that vgpu does not have. Any real use of one fails to compile.
#pragma once

#include "../cuda_fp16.h"

typedef struct cublasContext* cublasHandle_t;
typedef struct cublasLtContext* cublasLtHandle_t;
typedef struct cusparseContext* cusparseHandle_t;
typedef struct cusolverDnContext* cusolverDnHandle_t;
enum cublasStatus_t {};
enum cusparseStatus_t {};
enum cusolverStatus_t {};

namespace nvcuda {}
