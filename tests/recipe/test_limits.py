import json
import subprocess
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gradcli import InputError
from gradcli.recipe import read_recipe
from gradcli.recipe.schema import SECTIONS
from tests.recipe import test_reader
from tests.recipe.conftest import RECIPE

quick = settings(test_reader.quick, max_examples=200)


def doubling(first, step, times=40):
    entries = [f"a{i + 1}: &a{i + 1} {step.replace('@', f'*a{i}')}" for i in range(times)]
    return f"{{a0: &a0 {first}, {', '.join(entries)}}}"


REFUSED = {
    "aliases": (doubling("x", "[@, @]"), "too large once any aliases are expanded"),
    "merges": (doubling("{k: 1}", "{<<: [@, @]}", 20), "too large once"),
    "long text, often": (doubling("x" * 100_000, "[@, @]", 12), "too large once"),
    "deep by aliases": (doubling("x", "[@]", 100), "limit is 50 levels"),
    "deep": ("[" * 100_000, "limit is 50 levels"),
    "itself": ("[&a {k: *a}]", "an alias contains itself"),
    "merges itself": ("[&a {<<: *a}]", "an alias contains itself"),
    "long": ("[" + "1, " * 400_000 + "]", "limit is 1,000,000 characters"),
    "number": ("{k: " + "9" * 5000 + "}", "over 400 digits"),
}
CAPPED = """\
import json, resource, sys
from gradcli import InputError
from gradcli.recipe import read_recipe
resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for path, overrides in json.load(sys.stdin):
    try:
        read_recipe(path, overrides)
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS binds on Linux only")
def test_refusals_under_a_cap_on_memory_and_time(recipe, tmp_path):
    sound = str(recipe())
    cases = []
    for name, (value, message) in REFUSED.items():
        (tmp_path / name).write_text(f"{RECIPE}loss: {value}\n")
        cases += [(str(tmp_path / name), [], message), (sound, [f"loss={value}"], message)]
    with (tmp_path / "huge").open("wb") as file:
        file.write(b"#" * 2_000_000)
        file.truncate(2**30)
    cases += [(str(tmp_path / "huge"), [], "1,000,000"), (sound, ["a." * 5000 + "a=1"], "levels")]
    asked = json.dumps([case[:2] for case in cases])
    run = subprocess.run(
        [sys.executable, "-c", CAPPED], input=asked, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    for line, (*_, message) in zip(run.stdout.splitlines(), cases, strict=True):
        assert message in line and len(line) < 600


def test_a_python_value_has_the_same_limits(recipe):
    itself, wide = [], [0]
    itself.append(itself)
    for _ in range(40):
        wide = [wide, wide]
    for value, message in [(itself, "nested too deeply"), (wide, "too large")]:
        with pytest.raises(InputError, match=f"override model.args.x: {message}"):
            read_recipe(recipe(), [{"model.args.x": value}])


def test_the_classes_of_imagenet_21k_fit(recipe):
    classes = "".join(f"    n{i:08}: {i}\n" for i in range(21_843))
    assert len(read_recipe(recipe(f"  classes:\n{classes}")).data.classes) == 21_843


KEYS = [".".join((*home, key)) for home, section in SECTIONS.items() for key in section.by_key()]
PIECES = [
    *"[]{}:,-?&*!|>'\"#%@~.= \n\t\0\\/",
    ": ",
    "\n  ",
    "<<",
    "&a ",
    "*a",
    "null",
    "1e999",
    "0x",
]
PIECES += ["1", "-1", "true", "x", "é", "\\ud800", "\\UFFFFFFFF", "model.py:make", "a" * 300, "---"]
noise = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | noise,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(noise, inner, max_size=2),
    max_leaves=4,
)


def read_or_refused(path, overrides=()):
    try:
        assert read_recipe(path, overrides).model.source
    except InputError as error:
        assert str(error)


@quick
@given(st.integers(0, len(RECIPE)), st.integers(0, 12), noise)
@example(0, 0, '"\\UFFFFFFFF"')
def test_a_mangled_recipe_is_read_or_refused(recipe, start, length, text):
    read_or_refused(recipe(text=RECIPE[:start] + text + RECIPE[start + length :]))


@quick
@given(st.sampled_from(KEYS) | noise, noise | values.map(json.dumps))
@example("data.csv", '"~\\ud800"')
@example("data.csv", '"~\\0"')
def test_any_override_is_read_or_refused(recipe, key, text):
    read_or_refused(recipe(), [f"{key}={text}"])


@quick
@given(st.sampled_from(KEYS), values)
def test_any_python_value_is_read_or_refused(recipe, key, value):
    read_or_refused(recipe(), [{key: value}])
