"""The manual agrees with the code, and with itself."""

import ast
import re
from pathlib import Path

import pytest

import nccl_teardown as nt
from nccl_teardown._cli.run import OPTIONS
from support.launcher import ROOT

TREES = [ast.parse(file.read_text()) for file in Path(nt.__file__).parent.rglob("*.py")]
NODES = [node for tree in TREES for node in ast.walk(tree)]


def page(name):
    return (ROOT / "docs" / name).read_text()


@pytest.mark.framework("lightning.pytorch", "pytorch_lightning")
@pytest.mark.xdist_group("lightning")
def test_the_api_reference_is_what_the_docstrings_give():
    from scripts import api_reference

    assert page("api.md") == api_reference.page(), "run `python -m scripts.api_reference`"


def anchors(file):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", file.read_text()))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for file in (*ROOT.glob("docs/**/*.md"), *ROOT.glob("*.md"), *ROOT.glob("benchmarks/*.md")):
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", file.read_text()):
            target = file.parent / path if path else file
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{file.name}: {path}#{anchor}")
    assert broken == []


@pytest.mark.parametrize(
    ("index", "folder"), [("README.md", "docs"), ("CONTRIBUTING.md", "docs/contributors")]
)
def test_every_page_is_listed(index, folder):
    text, pages = (ROOT / index).read_text(), list(ROOT.glob(f"{folder}/*.md"))
    assert pages and [file.name for file in pages if f"({folder}/{file.name})" not in text] == []


def test_the_version_is_the_same_everywhere():
    assert f'\nversion = "{nt.__version__}"' in (ROOT / "pyproject.toml").read_text()
    assert f"\n## {nt.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_every_option_reason_and_kind_is_explained():
    wanted = [("jobs.md", "--" + name.replace("_", "-")) for name in OPTIONS]
    wanted += [("troubleshooting.md", reason) for reason in nt.Reason]
    wanted += [("diagnosis.md", kind) for kind in nt.Diagnosis.Kind]
    assert [word for name, word in wanted if f"`{word}`" not in page(name)] == []


def test_every_message_in_troubleshooting_is_one_that_the_code_has():
    texts = [n.value for n in NODES if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    source = "\n".join([*texts, *(file.read_text() for file in ROOT.glob("csrc/*.cpp"))])
    cells = re.findall(r"(?m)^\| (`.*?`) \|", page("troubleshooting.md"))
    parts = [part for cell in cells for part in re.split(r"`, `|`|\.\.\.", cell)]
    assert len(parts) > 100 and [part for part in parts if part.strip() not in source] == []


def test_every_patched_function_is_listed():
    calls = [n for n in NODES if isinstance(n, ast.Call) and ast.unparse(n.func).endswith(".wrap")]
    names = {call.args[1].value for call in calls if isinstance(call.args[1], ast.Constant)}
    assert (
        len(names) > 15 and [name for name in names if f"{name}`" not in page("patches.md")] == []
    )
