#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace bucketred {

// A parameter's position in the roster: the same number on every rank.
using Index = uint32_t;

enum class Role : uint8_t {
  parameter,  // A replica: its gradient is averaged.
  buffer,     // Takes rank 0's value in every round.
  cache,      // A buffer that takes rank 0's value at construction only.
  sharded,    // A slice that an inner wrapper manages. Only its name is of interest.
};

// What one rank says about one tensor of its module.
struct Descriptor {
  std::string name;
  Role role = Role::parameter;

  // Ranks must agree on these.
  std::vector<int64_t> shape;
  std::string dtype;
  std::string layout;
  std::string device;       // The device's type.
  int32_t device_slot = 0;  // Which of this rank's devices of that type, in order of appearance.
  std::string route;        // How its gradient is reduced: "in bfloat16", "by a comm hook".

  // These follow from `dtype` and `route`.
  int32_t wire_type = 0;  // Opaque here: the element type in which its gradient travels.
  int32_t wire_bytes = 0;

  // Ranks may differ in these.
  std::vector<int64_t> order;  // Element order: its dimensions from slowest to fastest.
  bool trainable = false;
  bool lazy = false;        // It has no shape or value yet.
  bool fresh = false;       // It has yet to take its value from another rank.
  bool unbucketed = false;  // Its gradient must stay out of buckets.

  int64_t numel() const;
  int64_t bytes() const { return numel() * wire_bytes; }

  // Whether a gradient of one can take the other's place in a bucket.
  bool fits(const Descriptor& other) const;

  bool operator==(const Descriptor&) const = default;
};

std::string encode(std::span<const Descriptor> descriptors);

// Throws an Error for bytes that describe no tensors, or too much: see core/limits.h. It is for the
// reader to refuse, since all ranks read the same bytes and only one may have written them.
std::vector<Descriptor> decode(const std::string& bytes, const std::string& writer = "a rank");

// "[32000, 512]"
std::string name_shape(std::span<const int64_t> shape);

}  // namespace bucketred
