#pragma once

#include <c10/util/FunctionRef.h>

#include "comm/membership.h"

namespace bucketred {

// The transport of whichever generation is current. A launch that fails says so only when it is
// waited for, so a loss never cuts a backward short.
class ElasticTransport final : public Transport, private ControlChannel {
 public:
  ElasticTransport() { drop(); }

  void follow(Membership::Generation generation);

  // Lets go of the generation. Nothing may be in flight, or ever be waited for.
  void drop();

  // Has a thread free the memory of those that were dropped, which nobody needs to wait for.
  void clean_up();

  // Throws a PeerLost if the generation is over.
  void check() const { now_.abort_signal->check(); }
  void check_not_interrupted() const { now_.abort_signal->check_not_interrupted(); }

  ControlChannel& channel() override { return *this; }
  void hang_up() override { now_.abort_signal->give_up(); }
  bool is_past_quiet() const override;

  at::Tensor allocate(int64_t numel, at::ScalarType type, c10::Device device) override {
    return now_.transport->allocate(numel, type, device);
  }

  bool can_use(const at::Tensor& tensor) const override { return now_.transport->can_use(tensor); }
  bool takes_terms(c10::Device device) const override {
    return now_.transport->takes_terms(device);
  }
  bool is_ordered(c10::Device device) override { return now_.transport->is_ordered(device); }

  std::unique_ptr<Work> sum(const at::Tensor& tensor, const Term& term) override;
  std::unique_ptr<Work> scatter(const at::Tensor& all, const at::Tensor& mine) override;
  std::unique_ptr<Work> broadcast(const at::Tensor& tensor, int source) override;
  std::unique_ptr<Work> gather(const at::Tensor& mine, const at::Tensor& all) override;

 private:
  int rank() const override { return now_.transport->rank(); }
  int size() const override { return now_.transport->size(); }
  int label(int rank) const override { return now_.labels.at(rank); }
  void raw_or(std::span<uint64_t> words) override { now_.transport->channel().raw_or(words); }

  std::unique_ptr<Work> launch(c10::function_ref<std::unique_ptr<Work>(Transport&)> collective);

  Membership::Generation now_;
  std::vector<std::shared_ptr<Remains>> remains_;
};

}  // namespace bucketred
