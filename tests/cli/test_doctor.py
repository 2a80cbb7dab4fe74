from pathlib import Path

from tests.cli.conftest import write_model


def test_a_clean_bill_still_has_its_header(cli, project):
    Path("model.py").write_text(
        "from torch import nn\n\ndef Net():\n    return nn.Linear(2, 2, bias=False)\n"
    )
    Path("data.csv").write_text("label,a,b\n0,0.01,0\n1,0,0.01\n")
    outcome = cli("doctor", "--fail-on", "warning")
    assert (outcome.code, outcome.out.strip()) == (0, "severity,check,where,value,advice")
    assert "clean bill" in outcome.err


def test_findings_name_ids_and_columns_and_set_the_exit_code(cli, project):
    write_model("x = x.sqrt()")
    Path("data.csv").write_text("key,label,a,b\n[red],0,-1,0\nq,1,1,900\nr,0,2,5\n")
    rows = cli("doctor", "data.id=key").rows
    assert [(row["check"], row["where"]) for row in rows[:2]] == [
        ("nonfinite", "sample 0 (id [red]); layer (root)"),
        ("input_scale", "b"),
    ]
    failed = cli("doctor", "data.id=key", "--fail-on", "error")
    assert failed.code == 3 and "input_scale" in failed.out
    assert cli("doctor", "--fail-on", "hint").code == 2


def test_a_numbered_layer_is_called_a_layer_except_in_the_csv(cli, project):
    Path("model.py").write_text(
        "from torch import nn\n\ndef Net():\n"
        "    net = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2))\n"
        "    net[0].bias.data.fill_(-99)\n"
        "    net.spare = nn.Parameter(net[2].bias.detach().clone())\n"
        "    return net\n"
    )
    assert cli("doctor").rows[0]["where"] == "0"
    shown = [line.strip() for line in cli("report", "--format", "table").out.splitlines()]
    assert "where: layer 0" in shown and "value: 2" in shown
    assert any(line.endswith("Start with dead_units: layer 0.") for line in shown)
    assert "</b> · layer 0" in Path("report/index.html").read_text()
