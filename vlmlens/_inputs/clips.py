"""Some frames of a video, and which frames are wanted."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from vlmlens._storage.values import storable

MAX_FRAMES = 768
MAX_CLIP_PIXELS = 1_000_000_000
_USUAL_FRAMES = 8


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Clip:
    """The frames that were sampled from a video. `load_video` makes one."""

    frames: tuple[Image.Image, ...]
    """Upright RGB pictures of one size. `at.frame(n)` counts these."""
    indices: tuple[int, ...]
    """Each frame's number in the whole video, from 0."""
    times: tuple[float, ...]
    """When each frame appears, in seconds from the video's start."""
    interval: float
    """The seconds that a sampled frame stands for, on average."""
    duration: float
    """The length of the whole video, in seconds."""

    def __len__(self) -> int:
        return len(self.frames)

    def __repr__(self) -> str:
        width, height = self.frames[0].size
        return f"Clip({len(self)} frames of {width}×{height}, from {self.times[0]:.2f} s to {self.times[-1]:.2f} s)"


@dataclass(frozen=True)
class Sampling:
    """Which frames are wanted. At most one of the first three is given."""

    n_frames: int | None
    fps: float | None
    times: list[float] | None
    start: float
    end: float | None

    def moments(self, duration: float) -> list[float]:
        """The moments at which to take whichever frame is on the screen."""
        end = self.end_within(duration)
        if self.times is not None:
            if self.times[-1] > duration:
                raise ValueError(f"The video lasts {duration:g} s, so it has no frame at {self.times[-1]:g} s.")
            return self.times
        if self.fps is None:
            return np.linspace(self.start, end, self.n_frames or _USUAL_FRAMES, endpoint=False).tolist()
        count = max(1, int(np.ceil((end - self.start) * self.fps - 1e-6)))
        check_size(count, (1, 1))
        return (self.start + np.arange(count) / self.fps).tolist()

    def end_within(self, duration: float) -> float:
        if self.start >= duration:
            raise ValueError(f"The video lasts {duration:g} s, so nothing follows start={self.start:g}.")
        return duration if self.end is None else min(self.end, duration)

    def chosen(self, shown_at: Sequence[float], duration: float) -> list[int]:
        """The frames on the screen at those moments, each once."""
        latest = np.searchsorted(shown_at, np.array(self.moments(duration)) + 1e-6, side="right") - 1
        return np.unique(latest.clip(0)).tolist()

    def interval(self, times: Sequence[float], duration: float) -> float:
        if self.times is None and self.fps is None:
            return (self.end_within(duration) - self.start) / len(times)
        return (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else 1 / (self.fps or 1)


def check_size(n_frames: int, size: tuple[int, int]) -> None:
    if n_frames > MAX_FRAMES:
        raise ValueError(f"{n_frames:,} frames is over the limit of {MAX_FRAMES} in one clip. Sample fewer.")
    if n_frames * size[0] * size[1] > MAX_CLIP_PIXELS:
        raise ValueError(
            f"{n_frames} frames of {size[0]}×{size[1]} is over the limit of {MAX_CLIP_PIXELS:,} pixels in one clip. "
            "Sample fewer."
        )
