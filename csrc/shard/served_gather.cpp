#include "shard/served_gather.h"

#include <map>

#include "core/error.h"
#include "shard/gather_server.h"

namespace bucketred {
namespace {

class ServedGatherBackend final : public GatherBackend {
 public:
  ServedGatherBackend(Units units, std::shared_ptr<Communicator> communicator)
      : units_(std::make_shared<Units>(std::move(units))),
        communicator_(std::move(communicator)),
        server_(units_, communicator_) {}

  const Units& units() const override { return *units_; }
  Lead lead() const override { return Lead::cap; }

  std::unique_ptr<Delivery> order(size_t number) override {
    auto delivery = std::make_unique<Parcel>(*this, units()[number]);
    unless_lost([&] { delivery->ask(number); });
    return delivery;
  }

 private:
  class Parcel final : public Delivery {
   public:
    // It allocates all before it asks for anything.
    Parcel(ServedGatherBackend& gather_backend, const Unit& unit)
        : gather_backend_(gather_backend),
          unit_(unit),
          whole_(gather_backend.spares().take(unit.numel, unit.type)) {
      for (const Run& run : unit.shares.runs) {
        const auto [owner, is_new] = shares_.try_emplace(run.rank);
        if (is_new && run.rank != unit.rank && GatherServer::parts_of(unit, run.rank).empty()) {
          owner->second = unit.allocate(unit.shares.share, at::kCPU);
        }
      }
      shares_.erase(unit.rank);
    }

    ~Parcel() override {
      try {
        wait();
      } catch (const Error&) {
        // The next order throws it.
      }
    }

    void ask(size_t number) {
      Communicator& communicator = *gather_backend_.communicator_;
      for (const auto& [owner, share] : shares_) {
        if (share.defined())
          work_.append(communicator.receive(share, owner, GatherServer::kShareTag));
        for (const Run& run : GatherServer::parts_of(unit_, owner)) {
          const at::Tensor place = whole_.narrow(0, unit_.place_of(run), run.numel);
          work_.append(communicator.receive(place, owner, GatherServer::kShareTag));
        }
        work_.append(gather_backend_.server_.ask(owner, number));
      }
    }

    at::Tensor land() override {
      unit_.unpack(unit_.share.cpu(), unit_.rank, whole_);
      wait();
      for (const auto& [owner, share] : shares_) {
        if (share.defined()) unit_.unpack(share, owner, whole_);
      }
      return unit_.device.is_cpu() ? whole_ : whole_.to(unit_.device);
    }

   private:
    void wait() {
      gather_backend_.unless_lost([&] { work_.wait(); });
    }

    ServedGatherBackend& gather_backend_;
    const Unit& unit_;
    const at::Tensor whole_;
    std::map<int, at::Tensor> shares_;  // By owner. Undefined if its runs go straight to the whole.
    Work work_;
  };

  // After a failure, the messages that follow would not match.
  void unless_lost(c10::function_ref<void()> action) {
    if (loss_) throw *loss_;
    try {
      action();
    } catch (const Error& error) {
      throw loss_.emplace(error);
    }
  }

  const std::shared_ptr<const Units> units_;
  const std::shared_ptr<Communicator> communicator_;
  GatherServer server_;
  std::optional<Error> loss_;
};

}  // namespace

std::unique_ptr<GatherBackend> make_served_gather_backend(
    Units units, std::shared_ptr<Communicator> communicator) {
  return std::make_unique<ServedGatherBackend>(std::move(units), std::move(communicator));
}

}  // namespace bucketred
