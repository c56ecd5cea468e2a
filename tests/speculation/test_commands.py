"""`--drafter`, and `logitless bench dflash`."""

import json
from importlib.util import find_spec

import pytest
from integrations.tiny_models import save_tiny, tiny
from speculation.speculating import drafter_of

from logitless.cli import main


def test_generate_takes_a_drafter_by_name_or_finds_the_sidecar(tmp_path, capsys):
    def run(*flags):
        assert main(["generate", folder, "Hello", "--max-new-tokens", "8", "--dtype", "float32", *flags]) == 0
        out, err = capsys.readouterr()
        return out, "acceptance length: " in err

    folder, drafter = save_tiny(tmp_path / "model", eos_token_id=None), str(tmp_path / "drafter")
    drafter_of(tiny()).save_pretrained(drafter)
    text, drafted = run()
    assert not drafted and run("--drafter", drafter) == (text, True)
    assert main(["dflash", "pack", folder, drafter]) == 0
    capsys.readouterr()
    assert run() == (text, True) and run("--no-drafter") == (text, False)


def test_a_drafter_for_another_model_is_refused_before_the_weights_are_read(tmp_path, capsys):
    folder, drafter = save_tiny(tmp_path / "model"), tmp_path / "drafter"
    (tmp_path / "model" / "model.safetensors").unlink()
    drafter_of(tiny(), num_target_layers=7).save_pretrained(drafter)
    assert main(["generate", folder, "Hello", "--drafter", str(drafter)]) != 0
    assert f"{drafter} is for another target, with depth 7, not 2" in capsys.readouterr().err


@pytest.mark.rare_build
def test_the_benchmark_times_every_contender_and_stage(capsys):
    sizes = "--flat --shape 64x64x300 --layers 3 --block 4 --prompt-tokens 9 --rounds 5"
    command = ["bench", "dflash", *sizes.split(), "--repeats", "1", "--seconds", "0.01", "--bits", "8"]
    assert main([*command, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["results"][0]["rows"]
    assert list(rows) == ["plain step", "8-bit drafter", *["dflash package"] * bool(find_spec("dflash"))]
    assert all(row["each_ms"] > 0 for row in rows.values()) and len(rows["8-bit drafter"]["stages_ms"]) == 5
    assert main([*command, "--mode", "sampled"]) == 0
    assert "x plain step" in capsys.readouterr().out
