#include "shard/ordered_gather.h"

namespace bucketred {
namespace {

class OrderedGatherBackend final : public GatherBackend {
 public:
  OrderedGatherBackend(std::shared_ptr<Group> group, std::shared_ptr<Turns::UnitTable> shelf)
      : group_(std::move(group)), shelf_(std::move(shelf)) {}

  ~OrderedGatherBackend() override { shelf_->is_open = false; }

  const Units& units() const override { return shelf_->units; }

  void run_locked(c10::function_ref<void()> action) override {
    group_->with_turns([&](Turns& turns) {
      turns_ = &turns;
      action();
    });
  }

  Lead lead() const override { return Lead::beyond_cap; }
  bool reads_off_stream() const override { return false; }
  std::unique_ptr<Delivery> order(size_t unit) override { return turns_->order(*shelf_, unit); }
  void pass(size_t unit) override { turns_->pass(units()[unit]); }

 private:
  const std::shared_ptr<Group> group_;
  const std::shared_ptr<Turns::UnitTable> shelf_;
  Turns* turns_ = nullptr;
};

}  // namespace

std::unique_ptr<GatherBackend> make_ordered_gather_backend(Units units,
                                                           std::shared_ptr<Group> group,
                                                           WrapperId wrapper,
                                                           std::chrono::milliseconds patience) {
  std::shared_ptr<Turns::UnitTable> shelf = group->add_shelf(wrapper, std::move(units), patience);
  return std::make_unique<OrderedGatherBackend>(std::move(group), std::move(shelf));
}

}  // namespace bucketred
