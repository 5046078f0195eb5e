#pragma once

#include "depot/supply.h"
#include "transport/mail.h"

namespace bucketred {

// Asks each other rank's Server for its share. A device's shares go through the host.
std::unique_ptr<Supply> make_served_supply(Units units, std::shared_ptr<Mail> mail);

}  // namespace bucketred
