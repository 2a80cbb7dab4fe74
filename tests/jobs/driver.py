"""Runs the commands in a JSON file as one job, since starting torch takes longer than they do."""

import json
import sys
from pathlib import Path

from gradcli import ranks
from gradcli.cli import app
from gradcli.cli.failures import users_traceback

with ranks.joined(users_traceback):
    codes = []
    for words in json.loads(Path(sys.argv[1]).read_text()):
        try:
            app(words)
        except SystemExit as stop:
            codes.append(stop.code)
    Path(f"codes{ranks.rank()}.json").write_text(json.dumps(codes))
