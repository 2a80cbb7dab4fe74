import os
import select
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from gradcli.cli import app
from tests.cli.conftest import RECIPES

COMMANDS = typer.main.get_command(app).commands
BRIEF = {"--limit": 64, "--trial-steps": 1}
COMPLETIONS = [
    ("vari", "variance"),
    ("grads --checkp", "--checkpoints"),
    ("grads --by l", "layer"),
]


@pytest.mark.parametrize("command", COMMANDS)
def test_the_example_in_the_help_runs(cli, monkeypatch, tmp_path, command):
    monkeypatch.chdir(tmp_path)
    examples = cli(command, "-h").out.partition("Example:\n")[2].partition("\n\n")[0]
    example = examples.splitlines()[-1]  # an earlier one may name the user's own files
    words = shlex.split(example.replace(" recipes/", f" {shlex.quote(str(RECIPES))}/"))
    assert words[:2] == ["gradcli", command]
    options = {option for parameter in COMMANDS[command].params for option in parameter.opts}
    brief = [f"{option}={value}" for option, value in BRIEF.items() if option in options]
    outcome = cli(*words[1:], *brief)
    assert outcome.code == 0, outcome.err


@pytest.fixture
def shell(request, tmp_path, monkeypatch):
    """The shell's program, with gradcli on the path and its completion script in `script`."""
    if (program := shutil.which(request.param)) is None:
        pytest.skip(f"{request.param} is not installed")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    Path("script").write_text(output("env", f"_GRADCLI_COMPLETE=source_{request.param}", "gradcli"))
    return program


def output(*words):
    return subprocess.run(words, capture_output=True, text=True, check=True, timeout=60).stdout


@pytest.mark.parametrize("shell", ["bash"], indirect=True)
def test_bash_completes(shell):
    for line, word in COMPLETIONS:
        words = f"COMP_WORDS=(gradcli {line}); COMP_CWORD={len(line.split())}"
        script = f"source ./script; {words}; _gradcli_completion gradcli; echo ${{COMPREPLY[*]}}"
        assert output(shell, "-c", script).split() == [word]


@pytest.mark.parametrize("shell", ["fish"], indirect=True)
def test_fish_completes(shell):
    for line, word in [*COMPLETIONS, ("grads scr", "script")]:
        found = output(shell, "--no-config", "-c", f"source script; complete -C 'gradcli {line}'")
        assert found.split()[0] == word


@pytest.mark.parametrize("shell", ["zsh"], indirect=True)
def test_zsh_completes(shell):
    screen, terminal = pytest.importorskip("pty").openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen([shell, "-fi"], start_new_session=True, **streams) as process:

        def answers(keys, expected):
            os.write(screen, keys.encode())
            seen = b""
            while expected.encode() not in seen and select.select([screen], [], [], 20)[0]:
                seen += os.read(screen, 4096)
            return expected.encode() in seen

        try:
            setup = "bindkey -e; autoload compinit; compinit -uD; source ./script; echo $((6*7))!\n"
            assert answers(setup, "42!")
            for line, word in [*COMPLETIONS, ("grads scr", "script")]:
                # Tab completes the line, which is then echoed in capitals.
                assert answers(f"gradcli {line}\t\x01echo \x05| tr a-z A-Z\n", word.upper())
        finally:
            process.kill()
            os.close(screen)
            os.close(terminal)
