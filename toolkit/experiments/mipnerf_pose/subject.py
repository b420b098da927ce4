"""A folder in TAVA's animal format: its actions, and the lists that split their frames."""

from collections.abc import Collection, Iterator
from pathlib import Path

from toolkit import ToolkitError
from toolkit.experiments.mipnerf_pose.camera_file import CameraFile
from toolkit.experiments.mipnerf_pose.motion_file import Motion, read_motion
from toolkit.experiments.mipnerf_pose.views import Split, View

# For each split, its list of frames and its positions among a frame's cameras.
SPLITS = {
    "train": ("train", slice(0, None, 2)),
    "val_view": ("train", slice(1, None, 2)),
    "val_ind": ("val_ind", slice(1, None, 2)),
    "val_ood": ("val_ood", slice(1, None, 2)),
    "test": ("test", slice(1, 2)),
}
# Poses unlike the training ones. Their score is `val/psnr`.
VALIDATION = "val_ood"


class Subject:
    def __init__(self, root: Path, downscale: int = 1) -> None:
        self._root, self._downscale = root, downscale
        self._action_names = sorted(path.parent.name for path in root.glob("*/camera.json"))
        self._actions: dict[str, tuple[CameraFile, Motion]] = {}
        if not self._action_names:
            raise ToolkitError(
                f"{root} has no ACTION/camera.json. Point data.root at one subject's folder, which holds its "
                "actions and splits/."
            )

    def read_splits(self, required: Collection[str]) -> dict[str, Split]:
        """The required splits, and any other that has a list of its own."""
        trained = {(action, frame) for _, action, frame in self._listed("train")}
        for place, action, frame in self._listed(VALIDATION):
            if (action, frame) in trained:
                raise ToolkitError(f"{place}: '{action} {frame}' is in train.txt too, but must be unseen. Remove one.")
        return {name: self._read_split(name) for name in SPLITS if name in required or self._list_path(name).exists()}

    def _read_split(self, name: str) -> Split:
        list_name, positions = SPLITS[name]
        views = []
        for place, action, frame in self._listed(list_name):
            camera_file, motion = self._action(action)
            if frame >= len(motion.matrices):
                raise ToolkitError(
                    f"{place} lists frame {frame}, but {motion.path} has {len(motion.matrices)} frames, counted "
                    "from 0. Correct the line."
                )
            cameras = list(camera_file.cameras(frame, place).items())
            if not cameras[positions]:
                raise ToolkitError(
                    f"{camera_file.path}, frame {frame} has {len(cameras)} camera(s), but the split {name} starts "
                    f"at camera number {positions.start + 1}. Add a camera, or remove {place}."
                )
            for camera_id, camera in cameras[positions]:
                image = self._root / action / "image" / camera_id / f"{frame:08d}.png"
                if not image.is_file():
                    raise ToolkitError(f"{image} is missing, but {place} needs it. Restore it, or remove the line.")
                views.append(View(image, self._downscale, camera.downscaled(self._downscale), motion, frame))
        return Split("val" if name == VALIDATION else name, views)

    def _action(self, name: str) -> tuple[CameraFile, Motion]:
        if name not in self._actions:
            motion = read_motion(self._root / name / "meta_data.npz")
            self._actions[name] = CameraFile(self._root / name / "camera.json"), motion
            _, first_motion = next(iter(self._actions.values()))
            motion.require_skeleton(first_motion.skeleton, str(first_motion.path))
        return self._actions[name]

    def _list_path(self, name: str) -> Path:
        return self._root / "splits" / f"{name}.txt"

    def _listed(self, name: str) -> Iterator[tuple[str, str, int]]:
        """For each line: its place, its action and its frame."""
        path = self._list_path(name)
        try:
            text = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ToolkitError(
                f"{path} is not readable as UTF-8 text ({error}). Write it, with a line 'ACTION FRAME' for each frame."
            ) from error
        if not text.strip():
            raise ToolkitError(f"{path} is empty, but a split needs a frame. Add a line 'ACTION FRAME'.")
        for number, line in enumerate(text.split("\n"), start=1):
            place, words = f"{path}, line {number}", line.strip().rsplit(maxsplit=1)
            if not words:
                continue
            if len(words) != 2 or not words[1].isdecimal():
                raise ToolkitError(f"{place} is {line[:80]!r}, but must be 'ACTION FRAME', as in 'run 12'. Correct it.")
            if words[0] not in self._action_names:
                raise ToolkitError(
                    f"{place} names the action {words[0]!r}, but no such folder has a camera.json. "
                    f"Use one of: {', '.join(self._action_names)}."
                )
            yield place, words[0], int(words[1])
