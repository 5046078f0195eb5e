"""Each check of layers can fail. `make lint` runs them on the real sources."""

import pytest

from support import layers

CLASS = "namespace bucketred {\nclass Queue {};\n}"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("reducer/a.h", '#include "shard/queue.h"', "shard/ is not below reducer/"),
        ("replicate/a.cpp", '#include "shard/queue.h"', "shard/ is not below replicate/"),
        ("shard/a.cpp", '#include "replicate/b.h"', "replicate/ is not below shard/"),
        ("comm/shm/a.h", '#include "../../shard/queue.h"', "Give its path from csrc/"),
        ("core/a.h", "#include <c10/util/Half.h>", "must compile without torch"),
        ("monitor/a.h", '#include "kernels/pack.h"', "must compile without torch"),
        ("reducer/a.h", "namespace bucketred {\nclass Queue;\n}", "declares Queue"),
        ("extra/a.h", "", "csrc/extra is in no layer"),
    ],
)
def test_a_folder_that_uses_one_that_is_not_below_it_is_named(name, text, words, tmp_path):
    (problem,) = layers.cpp_problems(write(tmp_path, {"shard/queue.h": CLASS, name: text}))
    assert words in problem


def test_a_folder_may_use_itself_those_below_it_and_torchs_classes(tmp_path):
    files = {
        "shard/queue.h": f'#include "shard/a.h"\n#include "core/a.h"\n{CLASS}',
        "bindings/a.h": "#include <torch/python.h>\nnamespace bucketred {\nclass Queue;\n}",
        "comm/a.h": "namespace c10d {\nclass Queue;\n}",
    }
    assert not layers.cpp_problems(write(tmp_path, files))


def test_a_part_beyond_the_twentieth_is_refused(tmp_path):
    files = {f"_part{number}/__init__.py": "from bucketred import _C" for number in range(19)}
    assert not layers.python_problems(write(tmp_path, files))
    (problem,) = layers.python_problems(write(tmp_path, {"extra.py": ""}))
    assert "21 top-level parts" in problem


@pytest.mark.parametrize("line", ["import bucketred", "from bucketred import _C, DDP"])
def test_a_low_part_cannot_reach_a_high_one_by_its_public_name(line, tmp_path):
    (problem,) = layers.python_problems(write(tmp_path, {"_comm/a.py": line, "patch.py": line}))
    assert problem.startswith("_comm/a.py imports from the package's root")
