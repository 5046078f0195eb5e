#pragma once

#include <memory>
#include <vector>

#include "autograd/output_hooks.h"

namespace bucketred {

class Group;

// The groups of this process, as far as one needs to know of the others. Each has communicators of
// its own, so two that are in one backward must not both launch while it runs. One that is idle is
// no obstacle. Any thread may call these, and they take no group's lock.
namespace neighbours {

// `number` is the group's place in the order in which the rounds of one backward end.
void add(uint64_t number, std::weak_ptr<Group> group,
         std::weak_ptr<autograd::OutputHooks> output_hooks);

// In that order.
std::vector<std::shared_ptr<Group>> all();

// Whether the task will pass through a forward of a group other than the one with this number.
bool are_in_graph(uint64_t number, const autograd::Task& task);

}  // namespace neighbours
}  // namespace bucketred
