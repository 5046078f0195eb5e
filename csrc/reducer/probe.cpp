#include "reducer/probe.h"

#include <ATen/ops/isfinite.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace bucketred {

void Probe::inspect_sparse(const Slot& slot) {
  if (!is_on_ || !slot.grad().defined()) return;
  const at::Tensor& gradient = slot.grad();
  const at::Tensor values = gradient.is_sparse() ? gradient._values() : gradient.values();
  add(at::isfinite(values).all().logical_not().view(1), {&slot});
}

void Probe::add(at::Tensor flags, std::vector<Source> sources) {
  const c10::Device device = flags.device();
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  const std::lock_guard lock(mutex_);
  readings_.push_back({std::move(flags), std::move(sources), stream});
}

// This rank's part of the warning, or nothing.
std::string Probe::find(const Inventory& inventory) {
  std::unordered_set<Source> raised;
  for (const std::lock_guard lock(mutex_); const Reading& reading : readings_) {
    const c10::StreamGuard on_its_stream(reading.stream);
    const at::Tensor flags = reading.flags.cpu();
    for (size_t number = 0; number < reading.sources.size(); ++number) {
      if (flags.const_data_ptr<bool>()[number]) raised.insert(reading.sources[number]);
    }
  }
  raised.erase(nullptr);
  const auto turn = [&](const Slot* slot) {
    const auto found = arrivals_.find(slot);
    return found == arrivals_.end() ? arrivals_.size() : found->second;
  };
  std::vector<const Slot*> slots;
  for (const auto& slot : inventory.slots()) {
    if (raised.contains(slot.get()) || raised.contains(slot->shard.get())) {
      slots.push_back(slot.get());
    }
  }
  if (slots.empty()) return "";
  const std::string& first = (*std::ranges::min_element(slots, {}, turn))->name();
  return slots.size() == 1 ? first : c10::str(first, ", and then of ", slots.size() - 1, " more");
}

std::optional<std::string> Probe::report(const Inventory& inventory, ControlChannel& channel,
                                         int64_t round) {
  if (!is_on_) return std::nullopt;
  const std::string mine = find(inventory);
  uint64_t words[] = {!mine.empty(), was_found_};  // A replacement has not seen the last round.
  channel.all_reduce_or({"the search for non-finite gradients"}, words);
  was_found_ = words[0];
  if (!words[0] || words[1]) return std::nullopt;

  constexpr size_t kShown = 4;
  std::string places;
  std::vector<int> rest;
  size_t shown = 0;
  for (const Answer& answer :
       all_gather_bytes_by_label(channel, {"the report of non-finite gradients"}, mine)) {
    if (answer.text.empty()) continue;
    if (++shown > kShown) {
      rest.insert(rest.end(), answer.ranks.begin(), answer.ranks.end());
    } else {
      places += c10::str(shown > 1 ? "; " : "", "on ", name_ranks(answer.ranks),
                         " in the gradient of ", answer.text);
    }
  }
  std::ranges::sort(rest);
  if (!rest.empty()) places += "; and on " + name_ranks(rest);
  return c10::str("A NaN or infinity first appeared in round ", round, ", before the sum: ", places,
                  ". Look at the batch there, and at what lies between that parameter and the "
                  "loss. Under a loss scale, an occasional one is normal.");
}

void Probe::end_round() {
  if (!is_on_) return;
  arrivals_.clear();
  const std::lock_guard lock(mutex_);
  readings_.clear();
}

}  // namespace bucketred
