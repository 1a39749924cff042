// This folder comes before torch's own on the include path. Some of torch's headers include these three, which
// declare every operator and take seconds to read, although nothing here needs them.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
