#pragma once

#include "comm/transport.h"

namespace bucketred {

// A transport for one rank alone. Making it involves no other.
std::unique_ptr<Transport> make_solo_transport();

}  // namespace bucketred
