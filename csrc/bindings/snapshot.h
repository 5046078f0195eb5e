#pragma once

#include <Python.h>

#include <vector>

namespace bucketred {

// Tells quickly whether any of a list of dicts has changed: it is asked in every round, about all
// the dicts of a module tree. It holds no reference, so that the garbage collector sees every
// cycle; its user must keep the dicts, their keys and their values alive. Needs the GIL.
class Snapshot {
 public:
  // Watches all items of a dict.
  void add_dict(PyObject* dict) {
    dicts_.push_back({dict, PyDict_GET_SIZE(dict)});
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) items_.push_back({key, value});
  }

  // Watches one item of a dict.
  void add_item(PyObject* dict, PyObject* key) {
    singles_.push_back({dict, {key, PyDict_GetItem(dict, key)}});
  }

  bool is_current() const {
    auto item = items_.begin();
    for (const auto& [dict, size] : dicts_) {
      if (PyDict_GET_SIZE(dict) != size) return false;
      PyObject *key, *value;
      for (Py_ssize_t at = 0; size > 0 && PyDict_Next(dict, &at, &key, &value); ++item) {
        if (key != item->key || value != item->value) return false;
      }
    }
    for (const auto& [dict, single] : singles_) {
      if (PyDict_GetItem(dict, single.key) != single.value) return false;
    }
    return true;
  }

 private:
  struct Item {
    PyObject* key;
    PyObject* value;
  };

  std::vector<std::pair<PyObject*, Py_ssize_t>> dicts_;
  std::vector<Item> items_;
  std::vector<std::pair<PyObject*, Item>> singles_;
};

}  // namespace bucketred
