#pragma once

#include "transport/transport.h"

namespace bucketred {

// A transport for one rank alone. Making it involves no other.
std::unique_ptr<Transport> make_solo_transport();

}  // namespace bucketred
