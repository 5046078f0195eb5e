#include "core/descriptor.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/error.h"
#include "core/limits.h"

namespace bucketred {
namespace {

constexpr uint64_t kFormat = 2;

// Every number is a LEB128 varint, and every sequence starts with its length.
class Writer {
 public:
  template <typename Number>
  void number(const Number& value) {
    auto rest = static_cast<uint64_t>(value);
    for (; rest >= 0x80; rest >>= 7) bytes.push_back(static_cast<char>(rest | 0x80));
    bytes.push_back(static_cast<char>(rest));
  }

  template <typename Sequence>
  void sequence(const Sequence& values) {
    number(values.size());
    for (auto value : values) number(static_cast<std::make_unsigned_t<decltype(value)>>(value));
  }

  std::string bytes;
};

class Reader {
 public:
  Reader(const std::string& bytes, const std::string& writer) : bytes_(bytes), writer_(writer) {}

  template <typename Number>
  void number(Number& value) {
    const uint64_t wide = next();
    value = static_cast<Number>(wide);
    require(static_cast<uint64_t>(value) == wide);
  }

  void sequence(std::string& text) {
    const uint64_t length = next_length();
    limit(length, limits::kNameBytes, "bytes in the name of a tensor", "Shorten it");
    text.resize(length);
    for (char& each : text) number(reinterpret_cast<unsigned char&>(each));
  }

  void sequence(std::vector<int64_t>& values) {
    const uint64_t length = next_length();
    limit(length, limits::kDimensions, "dimensions in one tensor", "Reshape it");
    values.resize(length);
    for (int64_t& value : values) number(value);
  }

  // A number of items, each of which takes at least one of the bytes that are left.
  uint64_t next_length() {
    const uint64_t length = next();
    require(length <= bytes_.size() - position_);
    return length;
  }

  uint64_t next() {
    uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
      require(!done());
      const auto byte = static_cast<uint8_t>(bytes_[position_++]);
      require((shift < 63 || byte <= 1) && (shift == 0 || byte != 0));
      value |= uint64_t{byte & 0x7fu} << shift;
      if (byte < 0x80) return value;
    }
  }

  bool done() const { return position_ == bytes_.size(); }

  static void require(bool condition) {
    if (condition) return;
    throw Error(Error::Kind::mismatch,
                "A rank described its parameters in a format that this rank cannot read. "
                "Install the same version of bucketred on every host.");
  }

  void limit(uint64_t count, uint64_t most, const char* what, const char* fix) const {
    if (count <= most) return;
    throw Error(Error::Kind::usage, "On " + writer_ + ", the module has more than " +
                                        std::to_string(most) + " " + what +
                                        ", which is bucketred's limit. " + fix + ".");
  }

 private:
  const std::string& bytes_;
  const std::string& writer_;
  size_t position_ = 0;
};

// Whether a tensor can have it.
bool is_sound(const Descriptor& descriptor) {
  constexpr int32_t kWidestType = 16;
  std::vector<int64_t> order = descriptor.order;
  std::ranges::sort(order);
  for (int64_t dim = 0; dim < std::ssize(order); ++dim) {
    if (order[dim] != dim) return false;
  }
  return descriptor.role <= Role::sharded && order.size() == descriptor.shape.size() &&
         std::ranges::none_of(descriptor.shape, [](int64_t size) { return size < 0; }) &&
         descriptor.wire_bytes >= (descriptor.role == Role::parameter ? 1 : 0) &&
         descriptor.wire_bytes <= kWidestType;
}

// It stops counting just beyond the limit. An empty dimension counts as one.
uint64_t count_elements(const Descriptor& descriptor) {
  uint64_t count = 1;
  for (int64_t size : descriptor.shape) {
    const auto factor = static_cast<uint64_t>(std::max<int64_t>(size, 1));
    if (factor > limits::kElements / count) return limits::kElements + 1;
    count *= factor;
  }
  return count;
}

template <typename Archive, typename D>
void visit(Archive& archive, D& descriptor) {
  archive.sequence(descriptor.name);
  archive.number(descriptor.role);
  archive.sequence(descriptor.shape);
  archive.sequence(descriptor.dtype);
  archive.sequence(descriptor.layout);
  archive.sequence(descriptor.device);
  archive.number(descriptor.device_slot);
  archive.sequence(descriptor.route);
  archive.number(descriptor.wire_type);
  archive.number(descriptor.wire_bytes);
  archive.sequence(descriptor.order);
  archive.number(descriptor.trainable);
  archive.number(descriptor.lazy);
  archive.number(descriptor.fresh);
  archive.number(descriptor.unbucketed);
}

}  // namespace

int64_t Descriptor::numel() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

bool Descriptor::fits(const Descriptor& other) const {
  return shape == other.shape && dtype == other.dtype && layout == other.layout &&
         device == other.device && device_slot == other.device_slot && route == other.route &&
         lazy == other.lazy;
}

std::string encode(std::span<const Descriptor> descriptors) {
  Writer writer;
  writer.number(kFormat);
  writer.number(descriptors.size());
  for (const Descriptor& descriptor : descriptors) visit(writer, descriptor);
  return std::move(writer.bytes);
}

std::vector<Descriptor> decode(const std::string& bytes, const std::string& writer) {
  constexpr const char* kSplit = "Wrap it in parts";
  Reader reader(bytes, writer);
  Reader::require(reader.next() == kFormat);
  const uint64_t count = reader.next_length();
  reader.limit(count, limits::kTensors, "parameters and buffers", kSplit);
  std::vector<Descriptor> descriptors;
  for (uint64_t elements = 0; descriptors.size() < count;) {
    visit(reader, descriptors.emplace_back());
    Reader::require(is_sound(descriptors.back()));
    elements += count_elements(descriptors.back());
    reader.limit(elements, limits::kElements, "elements", kSplit);
  }
  Reader::require(reader.done());
  return descriptors;
}

std::string name_shape(std::span<const int64_t> shape) {
  std::string text = "[";
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    text.append(dim > 0 ? ", " : "").append(std::to_string(shape[dim]));
  }
  return text + "]";
}

}  // namespace bucketred
