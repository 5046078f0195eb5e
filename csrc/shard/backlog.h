#pragma once

#include <deque>
#include <map>

#include "core/error.h"
#include "shard/scatter.h"

namespace bucketred {

// Whole gradients by parameter, numbered through all parameter groups of a group.
using Gradients = std::map<size_t, at::Tensor>;

// Adds out of place: a gradient may share its memory with another.
void add_gradient(Gradients& gradients, size_t number, at::Tensor gradient);

// The reduce-scatters that the ranks have agreed on, until they have landed. One thread at a time
// may use it.
class Backlog {
 public:
  // Takes the gradients that are `due` out of `held`.
  void add(std::span<ParamGroup* const> param_groups, std::span<const size_t> due, Gradients& held);

  // Launches all. On a device the last few stay in flight, so that backward need not wait for it.
  void launch(bool is_early);
  void land(size_t but_for = 0);

  // From now on this rank gives zeros and keeps no sums.
  void void_round();

  // An error that has voided the round. This rank has kept in step with the others all the same.
  std::exception_ptr take_error() { return std::exchange(error_, nullptr); }

  void reset() { *this = {}; }

  // Voids the round if `action` throws anything but a PeerLost, and returns whether it did not.
  template <typename Action>
  bool attempt(const Action& action) {
    try {
      action();
      return true;
    } catch (const Error&) {
      throw;
    } catch (const std::exception&) {
      if (!error_) error_ = std::current_exception();
      void_round();
      return false;
    }
  }

 private:
  void add_kind(ParamGroup& param_group, const std::vector<Scatter::Member>& members);

  std::deque<std::unique_ptr<Scatter>> waiting_, in_flight_;
  bool is_void_ = false;
  std::exception_ptr error_;
};

}  // namespace bucketred
