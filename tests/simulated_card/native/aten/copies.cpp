// `copy_`, with CUDA's rules for when the host waits and when it may use pinned memory again.
#include <torch/library.h>

#include "aten/install.h"
#include "aten/tensors.h"
#include "card/findings.h"
#include "card/memory.h"
#include "card/pending.h"
#include "card/streams.h"

namespace simulated_card {
namespace {

// Between two cards, it runs on the source's stream, and the target's stream waits on both sides.
void copy_on_cards(const at::Tensor& to, const at::Tensor& from) {
  const Stream source = current_stream(from.get_device()), target = current_stream(to.get_device());
  if (source != target) order_after(source, record(target));
  const Launch launch(source, "launches", "copy_");
  touch(launch, from, /*writes=*/false);
  touch(launch, to, /*writes=*/true);
  on_host(to).copy_(on_host(from));
  if (source != target) order_after(target, record(source));
}

std::string_view bytes_of(const at::Tensor& on_host) {
  const Span span = span_of(on_host);
  return {reinterpret_cast<const char*>(span.begin), span.size()};
}

// Memory that is not pinned is read before the call returns. Pinned memory is read at any time
// until the host has waited, so it must not have changed by then.
void copy_to_card(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const Stream stream = current_stream(to.get_device());
  const Launch launch(stream, "copies", "to the card");
  const bool is_from_pinned = is_pinned(from.storage().data());
  if (is_from_pinned) touch(launch, from, /*writes=*/false);
  touch(launch, to, /*writes=*/true);
  on_host(to).copy_(from);
  if (!non_blocking) return host_waits(record(stream), "copy to the card", /*is_avoidable=*/true);
  if (!is_from_pinned) return;
  const auto check = [launch, source = on_host(from), before = std::string(bytes_of(from))] {
    if (bytes_of(source) == before) return;
    report("pinned memory: the host wrote to it before it had waited for the copy " +
           launch.describe() + ".");
  };
  add_pending(
      std::shared_ptr<Pending>(new Pending{launch.moment(), {span_of(from)}, {}, {}, check}));
}

// Without blocking, pinned memory holds garbage until the host has waited.
void copy_to_host(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const Stream stream = current_stream(from.get_device());
  const Launch launch(stream, "copies", "to the host");
  const bool is_to_pinned = is_pinned(to.storage().data());
  touch(launch, from, /*writes=*/false);
  if (is_to_pinned) touch(launch, to, /*writes=*/true);
  if (!non_blocking || !is_to_pinned) {
    host_waits(record(stream), "copy to the host", /*is_avoidable=*/!non_blocking);
    to.copy_(on_host(from));
    return;
  }
  const at::Tensor target = on_host(to);
  const auto land = [target, values = on_host(from).clone()] {
    const InsideCard inside;
    target.copy_(values);
  };
  target.fill_(target.is_floating_point() || target.is_complex() ? NAN : 113);
  add_pending(std::shared_ptr<Pending>(new Pending{launch.moment(), {}, {span_of(to)}, {}, land}));
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.numel() == 0 || to.is_same(from)) return to;
  if (from._is_zerotensor()) return to.zero_();
  const InsideCard inside;
  if (to.is_cuda() && from.is_cuda()) {
    copy_on_cards(to, from);
  } else if (to.is_cuda()) {
    copy_to_card(to, from, non_blocking);
  } else {
    copy_to_host(to, from, non_blocking);
  }
  return to;
}

}  // namespace

void install_copies() {
  (new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__))
      ->impl("copy_", copy);
}

}  // namespace simulated_card
