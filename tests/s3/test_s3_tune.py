from rl_checkpoint.cli.main import main
from rl_checkpoint.cli.tune import sweeps
from rl_checkpoint.sinks import open_folder
from rl_checkpoint.site import load_profile


def test_tune_measures_a_bucket_and_leaves_it_empty(url, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sweeps, "MAX_REPEATS", sweeps.MIN_REPEATS)
    monkeypatch.setattr(sweeps, "IN_FLIGHT", (1, 2))
    monkeypatch.setattr(sweeps, "PRODUCTS", 1)
    out = tmp_path / "site.toml"
    assert main(["tune", url, "--calls=4", "--max-writers=1", "--profile=generic", f"--out={out}"]) == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("max_in_flight", "pinning gives", "MiB idle"))
    assert load_profile(out).measured
    assert not open_folder(url).exists()
