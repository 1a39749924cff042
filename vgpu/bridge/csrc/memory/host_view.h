// Device memory lent out as host memory for longer than one op: to numpy, DLPack's consumers and collectives.
#pragma once

namespace vgpu {

void register_host_views();
// Changes one of torch's DLPackExchangeAPI tables in place, since consumers keep its address.
void adapt_exchange_table(void* table);

}  // namespace vgpu
