"""Whatever the user calls a video, as a few upright frames and the times at which a player shows them."""

import io
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import Image

from vlmlens._conversion import integer, is_column, listed, number, quoted
from vlmlens._extras import require
from vlmlens._inputs.clips import Clip, Sampling, check_size
from vlmlens._inputs.images import ImageLike, load_image

VideoLike = str | os.PathLike[str] | bytes | BinaryIO | Clip | Sequence[ImageLike] | np.ndarray | torch.Tensor


def load_video(
    source: VideoLike,
    *,
    n_frames: int | None = None,
    fps: float | None = None,
    times: Sequence[float] | None = None,
    start: float = 0,
    end: float | None = None,
) -> Clip:
    """Sample frames from a video file, or make a clip of frames that you already have.

    A file gives the frames that a player shows at the chosen moments: by default, at 8 evenly spaced ones. No frame
    is taken twice. A list or an array of frames is kept whole, and `times` or `fps` says when they are shown: by
    default, one a second.

    Args:
        source: A path, a file's bytes, an open file, or frames in any form that `load_image` reads.
        n_frames: How many frames to spread evenly.
        fps: How many frames to take from each second.
        times: The moments to take, in seconds.
        start: Where sampling by `n_frames` or `fps` begins, in seconds.
        end: Where it ends.
    """
    sampling = _checked_sampling(n_frames, fps, times, start, end)
    if isinstance(source, Clip):
        if sampling != Sampling(None, None, None, 0, None):
            raise ValueError("This clip is already sampled. Give the options when its video is loaded.")
        return source
    if isinstance(source, str | os.PathLike | bytes | bytearray) or hasattr(source, "read"):
        require("av", "video")
        from vlmlens._inputs.video_files import sampled_clip

        return sampled_clip(source, sampling)
    if not is_column(source) or not len(source) or getattr(source, "ndim", 1) not in (1, 4):  # type: ignore[arg-type]
        raise TypeError(
            f"A video is a path, a file's bytes, or a list or 4-axis array of frames; not {quoted(source)}."
        )
    return _clip_of_frames(list(source), sampling)  # type: ignore[arg-type]


def holds_frames(source: Any) -> bool:
    """Whether this is one video's frames, and not several videos."""
    if isinstance(source, np.ndarray | torch.Tensor) and source.ndim > 1:
        return source.ndim == 4
    return is_column(source) and len(source) > 0 and all(map(_is_picture, source))


def _is_picture(source: Any) -> bool:
    if isinstance(source, np.ndarray | torch.Tensor):
        return source.ndim in (2, 3)
    if isinstance(source, Mapping):
        return _is_picture(source.get("bytes") or source.get("path"))
    if isinstance(source, bytes | bytearray):
        with suppress(OSError, ValueError), Image.open(io.BytesIO(source)) as image:
            return image.format not in ("GIF", "MPEG")
    if isinstance(source, str | os.PathLike):
        moving = (".gif", ".mpg", ".mpeg")  # Pillow lists these too
        suffix = PurePath(source).suffix.lower()
        return str(source).startswith("data:image") or (
            suffix in Image.registered_extensions() and suffix not in moving
        )
    return isinstance(source, Image.Image)


def _checked_sampling(n_frames: Any, fps: Any, times: Any, start: Any, end: Any) -> Sampling:
    if sum(option is not None for option in (n_frames, fps, times)) > 1:
        raise ValueError("Give one of `n_frames`, `fps` and `times`.")
    sampling = Sampling(
        n_frames=None if n_frames is None else integer(n_frames, "`n_frames`", minimum=1),
        fps=None if fps is None else number(fps, "`fps`"),
        times=None if times is None else [number(time, "A time") for time in listed(times)],
        start=number(start, "`start`"),
        end=None if end is None else number(end, "`end`"),
    )
    if sampling.fps is not None and not 0 < sampling.fps < np.inf:
        raise ValueError(f"`fps` is a number above 0, not {fps}.")
    if sampling.start < 0 or (sampling.end is not None and sampling.end <= sampling.start):
        raise ValueError(f"`start` is at least 0, and `end` comes after it; these are {start} and {end}.")
    if sampling.times is not None:
        if not sampling.times or sampling.times[0] < 0 or (np.diff(sampling.times) <= 0).any():
            raise ValueError(f"`times` are seconds from 0, in rising order; not {quoted(times)}.")
        if sampling.start or sampling.end:
            raise ValueError("`times` says it all, so `start` and `end` have no place.")
    check_size(sampling.n_frames or len(sampling.times or ()), (1, 1))
    return sampling


def _clip_of_frames(sources: list[Any], sampling: Sampling) -> Clip:
    if sampling.n_frames or sampling.start or sampling.end:
        raise ValueError("A list of frames is kept whole. Slice it yourself, and say when they are shown with `times`.")
    first = load_image(sources[0])
    check_size(len(sources), first.size)
    frames = (first, *map(load_image, sources[1:]))
    if odd := [place for place, frame in enumerate(frames) if frame.size != first.size]:
        raise ValueError(
            f"A clip's frames have one size, but frame 0 is {first.size} and {odd[0]} {frames[odd[0]].size}."
        )
    times = sampling.times or [place / (sampling.fps or 1) for place in range(len(frames))]
    if len(times) != len(frames):
        raise ValueError(f"There are {len(times)} times for {len(frames)} frames.")
    interval = sampling.interval(times, 0) if sampling.times else 1 / (sampling.fps or 1)
    return Clip(frames, tuple(range(len(frames))), tuple(times), interval, round(times[-1] + interval, 9))
