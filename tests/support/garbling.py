"""Checkpoints that are wrong inside, and whose checksums are right. `make fuzz` has it run atheris.

Whatever a checkpoint holds, reading it must succeed or raise a `bucketred.Error` of its own.
"""

import contextlib
import io
import json
import pickle
import shutil
import sys
import tempfile
import warnings
import zlib
from pathlib import Path

import torch

import bucketred
from bucketred import export
from bucketred._checkpoint import folder
from bucketred._checkpoint.reader import Reader

FORMAT_1 = Path(__file__).parents[1] / "data" / "checkpoint-format-1"

_ODD_VALUES = [None, True, -1, 0, 3, 1 << 40, 1 << 70, 1.5, "", "x", "../x", (), [], {}, [[]]]
_ODD_VALUES += [torch.Size([2]), torch.Size([1 << 40, 1 << 10]), torch.float64, {"x": 1}]


def garbled_bytes(data, draw):
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 1, 2, 8])):
        at, other = draw.randrange(len(data)), draw.randrange(len(data))
        byte, run = draw.randbytes(1), data[other : other + draw.randint(1, 12)]
        data[at : at + 1] = draw.choice([byte, byte, b"", b"\xff" * 4, run])
    return bytes(data)


def garble_value(root, draw):
    """Replaces or removes one value anywhere in a tree of dicts, lists and objects."""
    slots, waiting = [], [root]
    while waiting:
        node = waiting.pop()
        node = vars(node) if hasattr(node, "__dataclass_fields__") else node
        if isinstance(node, dict | list):
            keys = list(node) if isinstance(node, dict) else range(len(node))
            slots += [(node, key) for key in keys]
            waiting += [node[key] for key in keys]
    (node, key), (other, other_key) = draw.choices(slots, k=2)
    if draw.random() < 0.2:
        del node[key]
    else:
        node[key] = other[other_key] if draw.random() < 0.4 else draw.choice(_ODD_VALUES)
    return root


class Copy:
    """A checkpoint whose files can be replaced, and put back."""

    def __init__(self, source, root):
        self.root = Path(shutil.copytree(source, root))
        self._originals = {f: f.read_bytes() for f in self.root.rglob("*") if f.is_file()}
        self.files = {file.name: file for file in self._originals}

    def read(self, name):
        return self.files[name].read_bytes()

    def restore(self):
        for file, data in self._originals.items():
            file.write_bytes(data)

    def write(self, name, data):
        self.files[name].write_bytes(data)
        if name != folder.MANIFEST:
            manifest = json.loads(self.read(folder.MANIFEST))
            manifest["files"][name] = {"bytes": len(data), "crc32": zlib.crc32(data)}
            self.write(folder.MANIFEST, json.dumps(manifest).encode())

    @contextlib.contextmanager
    def index(self):
        """DCP's own objects, to edit. Only for an index that a save has written."""
        index = pickle.loads(self.read(folder.INDEX))
        yield index
        self.write(folder.INDEX, pickle.dumps(index))

    def put(self, key, value=None, data=None):
        """In the place of the key's object, or of its first chunk."""
        torch.save(value, stream := io.BytesIO())
        data = stream.getvalue() if data is None else data
        with self.index() as index:
            place = next(place for at, place in index.storage_data.items() if at.fqn == key)
            before = self.read(place.relative_path)
            place.offset, place.length = len(before), len(data)
            self.write(place.relative_path, before + data)

    def garble(self, draw, records=("contents",)):
        """One of the manifest, the index, the data, and the `records` in it."""
        way = draw.randrange(6)
        if way == 0:
            fields = garble_value(json.loads(self.read(folder.MANIFEST)), draw)
            with contextlib.suppress(TypeError, ValueError):
                self.write(folder.MANIFEST, json.dumps(fields).encode())
        elif way == 1:
            with contextlib.suppress(AttributeError, RuntimeError), self.index() as index:
                garble_value(index, draw)
        elif way == 2:
            key = draw.choice(records)
            box = [Reader(folder.read_manifest(self.root)).value(key)]
            self.put(key, next(iter(garble_value(box, draw)), None))
        else:
            name = folder.INDEX if way == 3 else draw.choice(sorted(self.files))
            self.write(name, garbled_bytes(self.read(name), draw))


def refusal_of(root):
    """Reads all that `export` does, and `extra`. Returns the error's text, if there is one."""
    try:
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            manifest = folder.read_manifest(root)
            manifest.verify()
            reader = Reader(manifest)
            export._tensors(reader, masters=True), reader.value("extra"), reader.habits()
    except bucketred.Error as error:
        return str(error)
    return None


def main():
    """Takes the name of the file to replace, a folder for the corpus, and libFuzzer's flags."""
    import atheris

    name, corpus, *flags = sys.argv[1:]
    for module in [module for key, module in sys.modules.items() if "._checkpoint." in key]:
        classes = [each for each in vars(module).values() if isinstance(each, type)]
        for each in (each for owner in [module, *classes] for each in vars(owner).values()):
            if getattr(each, "__module__", "") == module.__name__ and hasattr(each, "__code__"):
                atheris.instrument_func(each)
    with tempfile.TemporaryDirectory() as scratch:
        copy = Copy(FORMAT_1, Path(scratch) / "copy")
        (Path(corpus) / "sample").write_bytes(copy.read(name))

        def feed(data):
            copy.write(name, data)
            refusal_of(copy.root)

        atheris.Setup([sys.argv[0], corpus, *flags], feed)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
