// The cards as c10 and ATen see a type of device: its allocators, its guard and its hooks. They are
// DeviceType::CUDA itself, so that code which asks for CUDA or NCCL by name runs too.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "aten/generators.h"
#include "aten/install.h"
#include "aten/tensors.h"
#include "card/findings.h"
#include "card/memory.h"
#include "card/process.h"
#include "card/streams.h"

namespace simulated_card {
namespace {

constexpr size_t kNominalCapacity = size_t{16} << 30;

class CardAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    void* const address = size > 0 ? allocate_on_card(size) : nullptr;
    return {address, address, free_block, device_of()};
  }
  c10::DeleterFnPtr raw_deleter() const override { return free_block; }
  void copy_data(void* to, const void* from, size_t size) const override {
    const Launch launch(current_stream(), "launches", "copy_data");
    launch.touch(Span::at(from, size), /*writes=*/false);
    launch.touch(Span::at(to, size), /*writes=*/true);
    if (size > 0) std::memcpy(bytes_at(to).get(), bytes_at(from).get(), size);
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override { stall(-1); }

  // Like torch's allocator, it passes over memory that has another deleter.
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    if (data.get_deleter() == free_block) record_stream(data.get(), from_torch(stream));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex card) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    const MemoryUse use = memory_use(card);
    for (auto* kind : {&stats.allocated_bytes, &stats.active_bytes, &stats.reserved_bytes}) {
      kind->front().current = use.current;
      kind->front().peak = use.peak;
    }
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex card) override { reset_peak(card); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex card) override {
    const size_t used = memory_use(card).current;
    return {kNominalCapacity - std::min(used, kNominalCapacity), kNominalCapacity};
  }
};

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    void* const address = size > 0 ? allocate_pinned(size) : nullptr;
    return {address, address, free_block, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return free_block; }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

// Kernels run as they are launched, so the host's time is the card's.
struct TimedEvent : Event {
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
};

TimedEvent& event_at(void* handle) { return *static_cast<TimedEvent*>(handle); }

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return card_count(); }
  c10::Device getDevice() const override { return device_of(); }
  void setDevice(c10::Device device) const override { set_current_card(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    return to_torch(current_stream(device.index()));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return to_torch({device.index(), 0});
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool is_urgent) const override {
    const auto pool = is_urgent ? StreamPool::high_priority : StreamPool::low_priority;
    return to_torch(stream_from_pool(device.index(), pool));
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = getStream(stream.device());
    set_current_stream(from_torch(stream));
    return previous;
  }
  bool isStreamCapturing(const c10::Stream&) const override { return false; }
  bool queryStream(const c10::Stream& stream) const override {
    return Event{simulated_card::record(from_torch(stream)), /*was_polled=*/true}.poll();
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    host_waits(simulated_card::record(from_torch(stream)), "stream", /*is_avoidable=*/true);
  }
  void synchronizeDevice(c10::DeviceIndex card) const override { host_waits_for_card(card); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    immortal<CardAllocator>().recordStream(data, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex card,
              c10::EventFlag) const override {
    TORCH_CHECK(card < 0 || card == stream.device_index(), "An event of card ", +card,
                " cannot be recorded on a stream of card ", +stream.device_index(), ".");
    count("events");
    TimedEvent recorded{{simulated_card::record(from_torch(stream))}};
    if (!*event) *event = new TimedEvent;
    event_at(*event) = std::move(recorded);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) order_after(from_torch(stream), event_at(event).clock);
  }
  bool queryEvent(void* event) const override { return !event || event_at(event).poll(); }
  void synchronizeEvent(void* event) const override {
    if (event) host_waits(event_at(event).clock, "event", /*is_avoidable=*/false);
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    const auto elapsed = event_at(second).time - event_at(first).time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<TimedEvent*>(event);
  }
};

class Hooks final : public at::CUDAHooksInterface {
 public:
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return card_count(); }
  c10::DeviceIndex deviceCount() const override { return card_count(); }
  c10::DeviceIndex current_device() const override { return card_or_current(); }
  c10::DeviceIndex getCurrentDevice() const override { return card_or_current(); }
  c10::Device getDeviceFromPtr(void* address) const override { return device_of(card_of(address)); }
  void deviceSynchronize(c10::DeviceIndex card) const override { host_waits_for_card(card); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &immortal<PinnedAllocator>(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return &immortal<CardAllocator>(); }
  at::Generator getNewGenerator(c10::DeviceIndex card) const override {
    return new_generator(card);
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex card) const override {
    return default_generator(card);
  }
};

}  // namespace

void install_device() {
  c10::SetAllocator(c10::kCUDA, &immortal<CardAllocator>());
  c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)] = &immortal<Guard>();
  // Torch made its hooks for "no CUDA" while it was imported, and never looks for others.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

}  // namespace simulated_card
