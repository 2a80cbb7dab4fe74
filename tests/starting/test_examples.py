import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from hatchling import build

import gradcli
from gradcli import InputError
from gradcli.recipe import read_recipe

ROOT = Path(__file__).parents[2]
NAMES = sorted(path.stem for path in (ROOT / "recipes").glob("*.yaml"))


def tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("name", NAMES)
def test_an_example_is_the_bundled_recipe_with_files_of_its_own(name, tmp_path):
    started = gradcli.init(example=name)
    copy, original = read_recipe("recipe.yaml"), read_recipe(ROOT / "recipes" / f"{name}.yaml")
    file, source = (getattr(read.data, read.data.source) for read in (copy, original))
    assert file.resolve().is_relative_to(tmp_path) and file.read_bytes() == source.read_bytes()
    assert {path for path in tree() if path.is_file()} == set(started.files)
    assert "recipes/" not in Path("recipe.yaml").read_text() and len(started.commands) == 1
    if copy.model.factory:
        assert gradcli.grads(gradcli.load(), limit=2).table.grad_norm.sum() > 0


@pytest.mark.parametrize("taken", ["recipe.yaml", "digits.py", "data", "data/digits.csv"])
@pytest.mark.parametrize("make", [Path.touch, lambda path: path.symlink_to("absent")])
def test_nothing_is_written_if_anything_is_in_the_way(taken, make):
    Path(taken).parent.mkdir(exist_ok=True)
    make(Path(taken))
    before = tree()
    with pytest.raises(InputError, match=f"^{taken}: already there"):
        gradcli.init(example="digits_mlp")
    assert tree() == before


def test_a_second_example_shares_the_files_of_the_first():
    gradcli.init(example="digits_mlp")
    started = gradcli.init(example="digits_tract", out="a b.yaml")
    assert started.files == [Path("a b.yaml")]
    assert started.commands == ["gradcli tract 'a b.yaml' --trial"]


def test_plain_init_proposes_a_command_or_else_copies_an_example():
    Path("net.py").write_text("open('ran', 'w')\nclass Net(nn.Module): ...")
    Path("my data.csv").touch()
    before = tree()
    with pytest.raises(InputError, match=r"init --model net\.py:Net --data 'my data\.csv'"):
        gradcli.init()
    assert tree() == before
    for path in before:
        path.unlink()
    assert Path("digits.py") in gradcli.init().files


def test_the_wheel_of_the_source_archive_runs_outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    archive = tmp_path / build.build_sdist(str(tmp_path))
    with tarfile.open(archive) as source:
        source.extractall(tmp_path / "source", filter="data")
    monkeypatch.chdir(*(tmp_path / "source").iterdir())
    wheel = tmp_path / build.build_wheel(str(tmp_path))
    with zipfile.ZipFile(wheel) as built:
        built.extractall(tmp_path / "site")
        carried = set(built.namelist())
    own = (path.relative_to(ROOT) for path in (ROOT / "gradcli").rglob("*.*"))
    assert {path.as_posix() for path in own if "__pycache__" not in path.parts} <= carried
    assert "gradcli/py.typed" in carried

    # -S leaves out the .pth file through which an editable install would find the checkout.
    paths = [str(tmp_path / "site"), *(p for p in sys.path if p.endswith("-packages"))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    (tmp_path / "work").mkdir()
    for words in (["init", "--example", "digits_mlp"], ["variance"]):
        run = subprocess.run(
            [sys.executable, "-S", "-m", "gradcli", *words],
            cwd=tmp_path / "work",
            env=environment,
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines()[1].startswith("fc1.weight,4096,1797,")
