"""Other machines, for a test that has only this one."""

from harness import edit_json

# torch and MKL then take the kernels of a processor without AVX, which round otherwise.
OLD_PROCESSOR = {"ATEN_CPU_CAPABILITY": "default", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2"}


def made_elsewhere(run, attempt=1, device="cpu"):
    """Have the record say that the attempt ran on another processor, with another torch and numpy."""

    def change(provenance):
        provenance["hardware"]["cpu"], provenance["device"] = "Other CPU", device
        provenance["versions"]["torch"], provenance["packages"]["numpy"] = "2.0.0", "1.0"

    edit_json(run / f"provenance/attempt-{attempt}.json", change)
    edit_json(run / "manifest.json", lambda manifest: manifest["attempts"][attempt - 1].update(device=device))
    return run
