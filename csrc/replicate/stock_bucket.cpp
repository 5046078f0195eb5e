#include "replicate/stock_bucket.h"

#include <c10/util/hash.h>

#include <algorithm>

#include "core/descriptor.h"

namespace bucketred {
namespace {

// The bucket as a whole, then a line for each of its tensors.
std::string describe(const StockBucket& bucket, at::ScalarType wire) {
  const at::Tensor& buffer = bucket.buffer;
  std::string text =
      c10::str("bucket ", bucket.index, bucket.is_last ? ", the last, with " : " with ",
               buffer.numel(), buffer.is_sparse() ? " sparse " : " ",
               c10::getDtypeNames(buffer.scalar_type()).first, " elements in ",
               bucket.parameters.size(), bucket.parameters.size() == 1 ? " tensor" : " tensors");
  if (!buffer.is_cpu())
    text += " in " + c10::DeviceTypeName(buffer.device().type(), true) + " memory";
  if (wire != buffer.scalar_type())
    text += c10::str(", reduced in ", c10::getDtypeNames(wire).first);
  for (size_t number = 0; number < bucket.parameters.size(); ++number) {
    const at::Tensor& parameter = bucket.parameters[number];
    text += c10::str("\nshape ", name_shape(parameter.sizes()));
    if (parameter.layout() == at::kStrided && !parameter.is_contiguous()) {
      text += " and strides " + name_shape(parameter.strides());
    }
    text += c10::str(" for tensor ", number, " of bucket ", bucket.index);
  }
  return text;
}

}  // namespace

// Stock DDP lays a gradient out as its parameter is, so strides matter too.
uint64_t fingerprint(const StockBucket& bucket, at::ScalarType wire) {
  uint64_t hash = 0;
  const auto add = [&](auto value) {
    hash = c10::twang_mix64(hash + static_cast<uint64_t>(value));
  };
  add(bucket.index), add(bucket.is_last), add(wire);
  add(bucket.buffer.scalar_type()), add(bucket.buffer.layout()), add(bucket.buffer.device().type());
  add(bucket.buffer.numel());
  for (const at::Tensor& parameter : bucket.parameters) {
    add(parameter.dim());
    const bool has_strides = parameter.layout() == at::kStrided && !parameter.is_contiguous();
    for (int64_t dim = 0; dim < parameter.dim(); ++dim) {
      add(parameter.size(dim));
      if (has_strides) add(parameter.stride(dim));
    }
  }
  return hash;
}

// Names the first line in which the ranks' descriptions differ.
Error explain_difference(const StockBucket& bucket, at::ScalarType wire, ControlChannel& channel) {
  const std::vector<Answer> answers =
      all_gather_bytes(channel, {"the report of buckets that differ"}, describe(bucket, wire));
  constexpr size_t kShown = 4;
  const std::string& first = answers.front().text;
  size_t alike = first.size();
  for (const Answer& answer : answers) {
    alike = std::min<size_t>(alike, std::ranges::mismatch(first, answer.text).in1 - first.begin());
  }
  const size_t start = alike == 0 ? 0 : first.rfind('\n', alike - 1) + 1;
  std::string message = "The ranks' gradient buckets differ:";
  for (size_t i = 0; i < std::min(answers.size(), kShown); ++i) {
    const std::string& text = answers[i].text;
    message += (i > 0 ? "; " : " ") + text.substr(start, text.find('\n', start) - start) + " on " +
               name_ranks(answers[i].ranks);
  }
  return {Error::Kind::mismatch,
          message +
              ". Give every rank the same trainable parameters, bucket_cap_mb and HookState. "
              "bucketred.attach(ddp) names the parameter, and lets strides and requires_grad "
              "differ."};
}

}  // namespace bucketred
