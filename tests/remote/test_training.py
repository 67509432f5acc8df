"""The commands, on a run that lives in a store."""

from support.commands import result, train


def test_a_run_at_a_url_resumes_is_evaluated_and_warm_starts_another(
    cli, s3, tmp_path, monkeypatch
):
    url = f"{s3.url}/runs/a"
    for steps in (2, 4):  # Each start has a cache of its own, as on another machine.
        monkeypatch.setenv("NEURST_LIKE_CACHE", str(tmp_path / f"cache-{steps}"))
        done = cli(*train(url, f"Trainer.train_steps = {steps}"))
        assert done.status == 0, done.err
    assert "Resuming from step 2." in done.out
    assert f"files      {url}" in done.out
    keys = {entry["Key"] for entry in s3.client.list_objects_v2(Bucket=s3.name)["Contents"]}
    names = ("model.keras", "logs/rank-0.log", "checkpoints/4/manifest.json", "report.html")
    assert {f"runs/a/{name}" for name in names} <= keys
    assert "validation: loss" in cli("evaluate", f"--model_dir={url}").out

    start = ["Trainer.warm_start = @WarmStart()", f"WarmStart.path = '{url}'"]
    done = cli(*train(tmp_path / "b", *start, "Trainer.train_steps = 1"))
    assert "8 loaded" in done.out, done.err
    assert result(tmp_path / "b")["step"] == 1
