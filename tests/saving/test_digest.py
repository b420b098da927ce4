from harness import show, toolkit


def test_tracked_tensors_and_arrays_count_and_plain_numbers_do_not(project, tmp_path):
    def digest(changed):
        values = [f"+{key}={int(key == changed)}" for key in ("number", "tensor", "array")]
        toolkit("train", "cut.yaml", "entry=tracking.main", *values, f"run_dir={tmp_path / changed}", cwd=project)
        return show(tmp_path / changed)["digest"]

    assert digest("nothing") == (first := digest("number"))
    assert first not in (digest("tensor"), digest("array"))
