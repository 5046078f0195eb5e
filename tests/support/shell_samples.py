"""Checks a command of the manual without running it: its program, targets, files and flags."""

import contextlib
import functools
import importlib.util
import io
import re
import runpy
import shlex
import string
import sys
import warnings
from unittest import mock

import pytest
from torch.distributed import run as torchrun

from bucketred._cli import deepspeed
from support.manual import ROOT, read, sources

_READERS_OWN = {"train.py", "package.train"}


class Shell:
    """It remembers the folder and the variables from one line to the next."""

    def __init__(self):
        self._folder, self._variables = ROOT, {}

    @staticmethod
    def knows(program):
        return hasattr(Shell, f"_check_{program}")

    def check(self, lines):
        for line in lines.replace("\\\n", " ").splitlines():
            words = shlex.split(string.Template(line).substitute(self._variables), comments=True)
            while words and re.match(r"\w+=", words[0]):
                name, _, self._variables[name] = words.pop(0).partition("=")
            if words:
                assert self.knows(words[0]), f"Nothing checks `{words[0]}`. Add that to {__file__}."
                getattr(self, f"_check_{words[0]}")(*words[1:])

    def _existing(self, name):
        assert (self._folder / name).exists(), f"There is no {name}."
        return self._folder / name

    def _check_cd(self, folder):
        self._folder = self._existing(folder)

    def _check_sbatch(self, script):
        self._existing(script)

    def _check_make(self, *words):
        makefile = read("Makefile")
        for word in words:
            name, is_variable, _ = word.partition("=")
            pattern = rf"\$\({name}\)" if is_variable else rf"^{re.escape(name)}:"
            assert re.search(pattern, makefile, re.MULTILINE), f"The Makefile has no {name}."

    def _check_pip(self, command, *words):
        assert command in ("install", "wheel")
        for extra in re.findall(r"[\w-]+", " ".join(re.findall(r"\[(.*?)\]", " ".join(words)))):
            assert f"\n{extra} = [" in read("pyproject.toml"), f"There is no extra {extra}."

    def _check_bucketred(self, *words):
        self._check_module("bucketred", *words)

    def _check_torchrun(self, *words):
        if words:
            given = torchrun.get_args_parser().parse_args(words)
            self._check_python(
                *["-m"] * given.module, given.training_script, *given.training_script_args
            )

    def _check_python(self, first=None, *words):
        if first == "-c":
            compile(words[0], "-c", "exec")
        elif first == "-m":
            self._check_module(*words)
        elif first and first not in _READERS_OWN:
            self._check_script(first, words)

    def _check_script(self, script, words):
        """Its arguments may be declared in a module beside it."""
        beside = sources(self._existing(script).parent)
        for word in words:
            if word.startswith("--"):
                assert f'"{word.partition("=")[0]}"' in beside, f"{script} has no {word}."
            elif word.endswith(".json"):
                self._existing(word)

    def _check_patched(self, first=None, *words):
        """Other packages' commands have tests of their own."""
        if first == "deepspeed":
            if not (options := deepspeed._parser().parse_args(words)).module:
                self._check_python(options.script)
        elif first == "torchrun":
            self._check_torchrun(*words)
        elif first not in ("accelerate", "bash", "axolotl", "llamafactory-cli", "swift", "trl"):
            self._check_python(first, *words)

    def _check_module(self, module, *words):
        if module in _READERS_OWN:
            return
        assert importlib.util.find_spec(module), f"There is no module {module}."
        if module == "bucketred.patch":
            return self._check_patched(*words)
        command = words[:1] if module == "bucketred" else ()
        known = set(re.findall(r"[\w-]+", _help_of(module, *command)))
        # The benchmarks' words are names of their own. Other commands' are the reader's.
        flags = [word.partition("=")[0] for word in words if word.startswith("--")]
        names = words[: words.index(flags[0])] if flags else words
        for word in [*flags, *(names if module == "bucketred.bench" else ())]:
            assert word in known, f"{module} has no {word}."


@functools.cache
def _help_of(module, *command):
    with (
        mock.patch.object(sys, "argv", [module, *command, "--help"]),
        contextlib.redirect_stdout(io.StringIO()) as output,
        warnings.catch_warnings(),
        pytest.raises(SystemExit) as ending,
    ):
        warnings.simplefilter("ignore", RuntimeWarning)  # Another test may have imported it.
        runpy.run_module(module, run_name="__main__")
    assert not ending.value.code, f"{module} has no command {command}."
    return output.getvalue()
