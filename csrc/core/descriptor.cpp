#include "core/descriptor.h"

#include <functional>
#include <numeric>

#include "core/error.h"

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
  explicit Reader(const std::string& bytes) : bytes_(bytes) {}

  template <typename Number>
  void number(Number& value) {
    value = static_cast<Number>(next());
  }

  template <typename Sequence>
  void sequence(Sequence& values) {
    const uint64_t length = next();
    require(length <= bytes_.size() - position_);
    values.resize(length);
    for (auto& value : values) number(value);
  }

  uint64_t next() {
    uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
      require(!done() && shift < 64);
      const auto byte = static_cast<uint8_t>(bytes_[position_++]);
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

 private:
  const std::string& bytes_;
  size_t position_ = 0;
};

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
  archive.number(descriptor.aside);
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

std::vector<Descriptor> decode(const std::string& bytes) {
  Reader reader(bytes);
  Reader::require(reader.next() == kFormat);
  std::vector<Descriptor> descriptors;
  for (uint64_t left = reader.next(); left > 0; --left) visit(reader, descriptors.emplace_back());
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
