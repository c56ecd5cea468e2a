"""What every command does with a number out of range, and with a failure."""

import pytest
import torch

from logitless.cli import main


@pytest.mark.parametrize(
    ("command", "limits"),
    [
        ("compare --steps 2", "3 or more"),
        ("compare --batch-size 0", "1 or more"),
        ("compare --learning-rate nan", "0 or more, and finite"),
        ("generate m Hi --max-new-tokens 0", "1 or more"),
        ("generate m Hi --temperature inf", "between 0 and"),
        ("generate m Hi --top-p 2", "between 0 and 1"),
        (f"generate m Hi --seed {10**30}", "between 0 and"),
        ("serve m --port 70000", "between 1 and 65535"),
        ("bench loss --seconds inf", "0 or more, and finite"),
    ],
)
def test_a_number_out_of_range_is_named(capsys, command, limits):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert f"{command.split()[-2]}: must be {limits}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("failure", "status", "ending"),
    [
        (torch.OutOfMemoryError(), 2, "or pass --device cpu\n"),
        (ImportError("No safetensors", name="safetensors"), 2, "`transformers` extra\n"),
        (ImportError("No matplotlib", name="matplotlib"), 2, "No matplotlib; install it\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_a_failure_gives_a_status_and_no_traceback(monkeypatch, capsys, failure, status, ending):
    def fail(args):
        raise failure

    monkeypatch.setattr("logitless.cli.check.run", fail)
    assert main(["check"]) == status
    assert capsys.readouterr().err.endswith(ending)
