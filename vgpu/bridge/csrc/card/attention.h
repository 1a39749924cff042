// Shortcuts past Python for attention on a card. Decoding calls it in every layer, with caches that the weights
// have just emptied, and then the two calls to Python take longer than the attention itself.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace vgpu {

// Asks vgpu/_cuda/kernels/attention/choice.py, unless this thread's last question was the same.
int64_t choose_card_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                              const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                              std::optional<double> scale, bool grouped);

// Whether this is float32 inference that every card accepts, so that CUDA's rules need not see it.
bool is_plain_attention(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

// Does what vgpu/_cuda/kernels/attention/dense.py would, if the call is a plain one. The stack holds CPU aliases.
bool attend_plainly(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace vgpu
