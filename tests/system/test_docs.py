"""The manual is true: its samples run, and its commands, links, names and messages exist."""

import inspect
import re
import runpy
import warnings
from xml.etree import ElementTree

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import bucketred
from bucketred.integrations.deepspeed.config import Config
from bucketred.integrations.deepspeed.engine import DeepSpeedEngine
from support import manual, samples
from support.frameworks import on_two_ranks
from support.manual import PAGES, ROOT, Block
from support.oracle import assert_same_on_all_ranks
from support.shell_samples import Shell

on_every_page = pytest.mark.parametrize("page", PAGES)


def product():
    return manual.sources("python", "csrc")


def all_code():
    return " ".join(span for page in PAGES for span in manual.code_in(manual.prose_of(page)))


def mentions(text, name):
    return re.search(rf"\b{re.escape(name)}\b", text)


@on_every_page
def test_every_block_is_in_a_language_that_is_checked_or_is_plain_text(page):
    assert not re.search("```|~~~", manual.prose_of(page)), "A fence is not closed."
    for block in manual.blocks_of(page):
        assert block.language in ("python", "sh", "json", "text"), str(block)


@on_two_ranks
@pytest.mark.parametrize("block", manual.blocks("python"), ids=str)
def test_a_python_sample_runs_and_leaves_the_ranks_alike(block):
    with samples.running(block) as scope:
        values = list(scope.values())
        for wrapper in (each for each in values if isinstance(each, DistributedDataParallel)):
            if not isinstance(wrapper, bucketred.DDP) or not wrapper.stats()["rounds"]:
                take_a_step(wrapper, scope.get("optimizer"))
            if isinstance(wrapper, bucketred.DDP):
                assert_same_on_all_ranks(bucketred.full_state_dict(wrapper))
        module = scope.get("module")
        if isinstance(module, samples.Net):
            assert_same_on_all_ranks(module.state_dict())


def take_a_step(wrapper, optimizer):
    """For a sample that only wraps. Batches differ, so only a mean keeps the ranks alike."""
    if isinstance(wrapper.module, samples.Net) and wrapper.module.head.weight.requires_grad:
        wrapper(samples.batch_of(0)).backward()
        (optimizer or torch.optim.SGD(wrapper.parameters(), lr=0.1)).step()


@on_two_ranks
@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        ("bucketred.DDP(no_such_fixture)", NameError, "no_such_fixture"),
        ("def unused():\n    print()", AssertionError, r"No rank has run lines \[12\]"),
    ],
)
def test_a_sample_that_does_not_run_in_full_fails(text, error, words):
    with pytest.raises(error, match=words), samples.running(Block("page.md", 10, "python", text)):
        pass


@pytest.mark.parametrize("block", manual.blocks("json"), ids=str)
def test_a_json_sample_is_a_config_of_which_every_key_counts(block, monkeypatch):
    monkeypatch.setattr("bucketred.integrations.deepspeed.config._mentioned", set())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Config(block.text).give_notice()


@pytest.mark.parametrize("block", manual.blocks("sh"), ids=str)
def test_a_shell_sample_names_only_what_exists(block):
    Shell().check(block.text)


def is_a_message(span):
    return span.startswith("bucketred ") and span in product()


@on_every_page
def test_a_command_in_the_text_names_only_what_exists(page):
    for span in manual.code_in(manual.prose_of(page)):
        program, _, arguments = span.partition(" ")
        if arguments and Shell.knows(program) and not is_a_message(span):
            Shell().check(span)


@pytest.mark.parametrize(
    "line",
    [
        "make dmeo",
        "make demo FLAGS=1",
        "pip install '.[transformer]'",
        "python -m bucketred.exprot a b",
        "python -m bucketred.export a b --master",
        "python -m bucketred.bench stepz",
        "bucketred stor --port 1",
        "bucketred run --stores a:1 train.py",
        "torchrun -m bucketred.patch examples/digit.py",
        "torchrun examples/digits.py --stocks",
        "unchecked program",
    ],
)
def test_a_wrong_command_is_noticed(line):
    with pytest.raises(AssertionError):
        Shell().check(line)


@on_every_page
def test_every_link_reaches_its_file_and_heading(page):
    for link in manual.links_of(page):
        if not link.startswith("https://"):
            name, _, anchor = link.partition("#")
            target = (ROOT / page).parent / name if name else ROOT / page
            assert target.exists(), link
            assert not anchor or anchor in manual.anchors_of(target), link
            if target.suffix == ".svg":
                ElementTree.parse(target)


def test_the_readme_links_every_page():
    assert set(PAGES[1:]) <= set(manual.links_of("README.md"))


def test_every_page_that_the_sources_name_exists():
    assert set(re.findall(r"docs/[\w-]+\.md", product() + manual.read("Makefile"))) <= set(PAGES)


@on_every_page
def test_the_names_and_paths_in_the_text_exist(page):
    owners = {
        "model": bucketred.DDP,
        "optimizer": bucketred.ShardedOptimizer,
        "engine": DeepSpeedEngine,
    }
    for span in manual.code_in(manual.prose_of(page)):
        for name in re.findall(r"\bBUCKETRED_\w+", span):
            assert mentions(manual.sources("python", "csrc", "tests"), name), span
        if found := re.match(r"(model|optimizer|engine)\.(\w+)\(", span):
            assert hasattr(owners[found[1]], found[2]), span
        if found := re.match(r"bucketred\.(?!json)(\w+)", span):
            modules = (ROOT / "python/bucketred").iterdir()
            assert found[1] in [*bucketred.__all__, *(path.stem for path in modules)], span
        if re.fullmatch(r"(csrc|python|tests|bench|examples)/[\w./]+", span):
            assert (ROOT / span).exists(), span


def test_each_file_that_the_architecture_says_to_start_at_is_in_its_folder():
    rows = re.findall(
        r"^\| (`(?:csrc|python)/.*) \|.*\|(.*)\|$",
        manual.read("docs/architecture.md"),
        re.MULTILINE,
    )
    assert rows
    for folders, files in rows:
        for file in manual.code_in(files):
            assert any((ROOT / folder / file).exists() for folder in manual.code_in(folders)), file


def test_each_class_and_method_that_the_architecture_names_exists():
    page, source = manual.read("docs/architecture.md"), product()
    spans = manual.code_in(manual.prose_of("docs/architecture.md"))
    found = [re.fullmatch(r"([A-Z][a-z]\w+|DDP)(?:(?:::|\.)(\w+))?", span) for span in spans]
    named = {match.groups() for match in found if match and match[1] != "None"}
    named |= {(name, None) for name in re.findall(r"[├└]─ ([A-Z]\w+)", page)}
    assert len(named) > 40
    for owner, member in named:
        assert re.search(rf"\b(class|struct) {owner}\b", source), owner
        definition = rf"{owner}::{member}\(|def {member}\(|[\w>&] {member}[(;]"
        assert not member or re.search(definition, source), (owner, member)


def test_the_public_names_and_variables_are_all_in_the_manual():
    stock = dir(DistributedDataParallel)
    methods = [name for name in vars(bucketred.DDP) if name[0] != "_" and name not in stock]
    internal = ["named_module_buffers", "modules_buffers", "require_backward_grad_sync"]
    for name in {*bucketred.__all__, *methods}.difference(internal):
        assert mentions(manual.read("docs/api.md"), name), name
    calls = [bucketred.DDP, bucketred.shard, bucketred.save, bucketred.load_safetensors]
    arguments = {name for call in calls for name in inspect.signature(call).parameters}
    variables = re.findall(r'(?:VARIABLE = |environ\.get\()"(BUCKETRED_\w+)"', product())
    code = all_code()
    assert not [name for name in {*arguments, *variables} - {"options"} if not mentions(code, name)]


def test_the_defaults_of_our_arguments_are_those_in_the_table():
    rows = re.findall(r"^\| `(\w+)` \| `([^`]+)` \|", manual.read("docs/api.md"), re.MULTILINE)
    parameters = inspect.signature(bucketred.DDP).parameters.values()
    ours = {p.name: repr(p.default) for p in parameters if p.kind is p.KEYWORD_ONLY}
    assert ours.items() <= {name: value.replace('"', "'") for name, value in rows}.items()


@on_two_ranks
def test_every_key_of_stats_is_in_the_manual():
    module, code = samples.Net(), all_code()
    model, _ = bucketred.shard(module, torch.optim.SGD(module.parameters()), stage=3)
    model(samples.batch_of(0)).backward()
    stats = model.stats(detail=True)
    assert not [key for key in {*stats, *stats["recent"][0]} if not mentions(code, key)]


def test_every_message_that_the_page_of_errors_quotes_is_in_the_sources():
    ours = manual.prose_of("docs/errors.md").partition("\n### At import\n")[2]
    quoted = manual.code_in(" ".join(re.findall(r"^\| (`.*?) \|", ours, re.MULTILINE)))
    assert quoted
    patterns = {words: ".{1,80}".join(map(re.escape, words.split(" … "))) for words in quoted}
    assert not [words for words, pattern in patterns.items() if not re.search(pattern, product())]


def test_the_chart_shows_the_figures_of_the_benchmarks():
    chart = runpy.run_path(str(ROOT / "bench/chart.py"))
    drawn = chart["draw"](manual.read(chart["FIGURES"]))
    assert manual.read(chart["CHART"]) == drawn, "It is stale. Run: python bench/chart.py"
