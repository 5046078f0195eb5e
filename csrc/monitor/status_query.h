#pragma once

#include <map>
#include <string>
#include <variant>

#include "monitor/rank_status.h"

namespace bucketred::monitor {

enum class NoReply { silent, gone, unreachable };
using StatusReply = std::variant<NoReply, RankStatus::Snapshot>;

// Asks the peer monitors at these addresses, by rank, for their rank's status. All are asked at
// once, so frozen ranks cost one timeout between them. Any thread of any process may call it.
std::map<int, StatusReply> query_status(const std::map<int, std::string>& addresses,
                                        uint64_t secret);

}  // namespace bucketred::monitor
