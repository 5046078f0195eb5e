#include "autograd/marker.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <cstdio>

#if defined(BUCKETRED_CUDA) && __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#define BUCKETRED_NVTX
#endif

namespace bucketred::autograd {

Marker::Marker(const char* name, int64_t number) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
#ifndef BUCKETRED_NVTX
  if (!callbacks) return;
#endif
  char numbered[64];
  if (number >= 0) {
    std::snprintf(numbered, sizeof(numbered), "%s %lld", name, static_cast<long long>(number));
    name = numbered;
  }
  if (callbacks) {
    record_ = std::make_unique<at::RecordFunction>(std::move(*callbacks));
    record_->before(std::string(name));
  }
#ifdef BUCKETRED_NVTX
  nvtxRangePushA(name);
#endif
}

Marker::~Marker() {
#ifdef BUCKETRED_NVTX
  nvtxRangePop();
#endif
}

std::function<void()> with_profiler(std::function<void()> work) {
  auto state = c10::ThreadLocalDebugInfo::current();
  if (!state) return work;
  return [work = std::move(work), state, callbacks = at::get_record_function_tls_()] {
    const c10::DebugInfoGuard guard(state);
    const auto restore = c10::make_scope_exit(
        [before = at::get_record_function_tls_()] { at::set_record_function_tls_(before); });
    at::set_record_function_tls_(callbacks);
    work();
  };
}

}  // namespace bucketred::autograd
