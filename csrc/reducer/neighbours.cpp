#include "reducer/neighbours.h"

#include <pthread.h>

#include <algorithm>
#include <map>
#include <mutex>

namespace bucketred::neighbours {
namespace {

struct Registry {
  struct Entry {
    std::weak_ptr<Group> group;
    std::weak_ptr<autograd::OutputHooks> output_hooks;
  };

  // A forked child starts with none: the groups that it has inherited are the parent's.
  static Registry& instance() {
    static Registry* current = [] {
      pthread_atfork(nullptr, nullptr, [] { current = new Registry; });
      return new Registry;
    }();
    return *current;
  }

  std::mutex mutex;
  std::multimap<uint64_t, Entry> wrappers;  // By their group's number.
};

}  // namespace

void add(uint64_t number, std::weak_ptr<Group> group,
         std::weak_ptr<autograd::OutputHooks> output_hooks) {
  Registry& registry = Registry::instance();
  const std::lock_guard lock(registry.mutex);
  std::erase_if(registry.wrappers,
                [](const auto& pair) { return pair.second.output_hooks.expired(); });
  registry.wrappers.emplace(number, Registry::Entry{std::move(group), std::move(output_hooks)});
}

std::vector<std::shared_ptr<Group>> all() {
  std::vector<std::shared_ptr<Group>> groups;
  Registry& registry = Registry::instance();
  const std::lock_guard lock(registry.mutex);
  const auto& wrappers = registry.wrappers;
  for (auto at = wrappers.begin(); at != wrappers.end(); at = wrappers.upper_bound(at->first)) {
    if (auto group = at->second.group.lock()) groups.push_back(std::move(group));
  }
  return groups;
}

bool are_in_graph(uint64_t number, const autograd::Task& task) {
  Registry& registry = Registry::instance();
  const std::lock_guard lock(registry.mutex);
  return std::ranges::any_of(registry.wrappers, [&](const auto& pair) {
    const auto output_hooks = pair.first == number ? nullptr : pair.second.output_hooks.lock();
    return output_hooks && output_hooks->find(task);
  });
}

}  // namespace bucketred::neighbours
