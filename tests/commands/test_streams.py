from harness import copy_as_if_killed, refused, rows, show, toolkit


def test_a_gan_on_streams_is_exact(project):
    for nproc in (1, 3):
        toolkit(
            "train", "streams", "steps=25", "checkpoint.every=17", f"nproc={nproc}", f"run_dir=on{nproc}", cwd=project
        )
    resumed = copy_as_if_killed(project / "on3", project / "resumed")
    toolkit("resume", resumed, "nproc=2", cwd=project)
    assert rows(project / "on1") == rows(project / "on3") == rows(resumed)
    assert len({show(project / name)["digest"] for name in ("on1", "on3", "resumed")}) == 1
    assert rows(resumed)[-1]["epoch"] == 5
    assert rows(resumed)[-1]["ragged"] == sum(n * (1 + n % 3) for n in range(145, 151))


def test_a_stream_that_splits_itself_by_rank_is_refused(project):
    assert "different samples" in refused("train", "streams", "split_by_rank=true", "nproc=2", cwd=project)
