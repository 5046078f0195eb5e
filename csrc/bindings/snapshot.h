#pragma once

#include "bindings/python.h"
#include "core/prefetch.h"

namespace bucketred {

// Tells quickly whether any of a list of dicts has changed: it is asked in every round, about all
// the dicts of a module tree. It holds no reference, so that the garbage collector sees every
// cycle; its user must keep the dicts, their keys and their values alive. Needs the GIL.
class Snapshot {
 public:
  // Watches all items of a dict.
  void add_dict(const py::dict& watched) {
    PyObject* dict = watched.ptr();
    dicts_.push_back({dict, version_of(dict), items_.size(), PyDict_GET_SIZE(dict)});
    Item item;
    for (Py_ssize_t at = 0; read(dict, at, item);) items_.push_back(item);
  }

  // Watches one item of a dict.
  void add_item(const py::dict& watched, const py::str& key) {
    PyObject* dict = watched.ptr();
    Single single{dict, version_of(dict), {key.ptr(), PyDict_GetItem(dict, key.ptr())}, 0};
    Item item;
    for (Py_ssize_t at = 0; read(dict, at, item) && item != single.item;) single.position = at;
    singles_.push_back(single);
  }

  bool is_current() const {
    Item item;
    for (size_t number = 0; number < dicts_.size(); ++number) {
      prefetch_beyond(dicts_, number, 96);
      auto [dict, version, next, left] = dicts_[number];
      if (kHasVersions && version_of(dict) == version) continue;
      if (PyDict_GET_SIZE(dict) != left) return false;
      for (Py_ssize_t at = 0; left > 0; --left) {
        if (!read(dict, at, item) || item != items_[next++]) return false;
      }
    }
    for (size_t number = 0; number < singles_.size(); ++number) {
      prefetch_beyond(singles_, number, 320);
      auto [dict, version, then, position] = singles_[number];
      if (kHasVersions && version_of(dict) == version) continue;
      if (read(dict, position, item) && item == then) continue;
      if (PyDict_GetItem(dict, then.key) != then.value) return false;
    }
    return true;
  }

 private:
  struct Item {
    bool operator==(const Item&) const = default;

    PyObject* key;
    PyObject* value;
  };

  struct Whole {
    PyObject* dict;
    uint64_t version;
    size_t first_item;
    Py_ssize_t size;
  };

  struct Single {
    PyObject* dict;
    uint64_t version;
    Item item;
    Py_ssize_t position;  // Where it was. Looking there is faster than looking it up.
  };

  // Before Python 3.13, a dict has a number that moves with every write. 3.12 deprecates it, and
  // in 3.13 it misses writes to an object's attributes.
#if PY_VERSION_HEX < 0x030D0000
  static constexpr bool kHasVersions = true;
  static uint64_t version_of(PyObject* dict) {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#pragma GCC diagnostic pop
  }
#else
  static constexpr bool kHasVersions = false;
  static uint64_t version_of(PyObject*) { return 0; }
#endif

  static bool read(PyObject* dict, Py_ssize_t& at, Item& item) {
    return PyDict_Next(dict, &at, &item.key, &item.value);
  }

  // See [Note: prefetching].
  template <typename Watched>
  static void prefetch_beyond(const std::vector<Watched>& watched, size_t at, size_t table_bytes) {
    constexpr size_t kAhead = 18;
    if (at + 2 * kAhead >= watched.size()) return;
    prefetch(watched[at + 2 * kAhead].dict, sizeof(PyDictObject));
    if (kHasVersions) return;
    const auto* dict = reinterpret_cast<const PyDictObject*>(watched[at + kAhead].dict);
    if (dict->ma_used == 0 || watched[at + kAhead].dict == watched[at + kAhead - 1].dict) return;
    // An object's attributes may share their keys, and then have a table of half the size.
    const auto* values = reinterpret_cast<const char*>(dict->ma_values);
    values ? prefetch(values - 32, 32 + table_bytes / 2) : prefetch(dict->ma_keys, table_bytes);
  }

  std::vector<Whole> dicts_;
  std::vector<Item> items_;
  std::vector<Single> singles_;
};

}  // namespace bucketred
