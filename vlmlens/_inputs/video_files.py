"""Reading chosen frames of a video file as a player shows them. Only the stretches that lead up to them are decoded."""

import io
import os
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
from PIL import Image

from vlmlens._inputs.clips import Clip, Sampling, check_size
from vlmlens._inputs.tone_mapping import from_hlg, from_pq
from vlmlens._work.progress import progress

MAX_SECONDS = 2 * 3600
MAX_FILE_FRAMES = 500_000
MAX_FRAME_PIXELS = 8192 * 4320

# Playlists are left out, since they would make the decoder open other files and addresses.
_OPENING = {"format_whitelist": "mov,matroska,avi,gif,mpegts,mpeg,mpegvideo,ogg,flv,asf"}
_WITHOUT_TIMES = ("avi", "asf")  # these stamp frames in the order of decoding
_HIGH_DYNAMIC_RANGE = {16: from_pq, 18: from_hlg}  # by the transfer function's number in ITU-T H.273


class _Timeline(NamedTuple):
    """In the stream's own ticks."""

    frames: list[int]  # when each appears
    key_frames: list[int]  # those at which decoding can begin
    end: int


def sampled_clip(source: Any, sampling: Sampling) -> Clip:
    is_path = isinstance(source, str | os.PathLike)
    name = os.path.expanduser(source) if is_path else str(getattr(source, "name", "The video's data"))
    if is_path and not os.path.isfile(name):
        hint = " Addresses are not fetched; download it first." if "://" in name else ""
        raise FileNotFoundError(f"There is no video file {name}.{hint}")
    with open(name, "rb") if is_path else _as_file(source) as file:
        try:
            with av.open(file, "r", container_options=_OPENING) as container:
                return _read(container, sampling, name)
        except av.FFmpegError as error:
            raise ValueError(f"{name} is damaged, or is no video in a common format: {error.strerror}.") from None


def _as_file(source: Any) -> AbstractContextManager[BinaryIO]:
    if not hasattr(source, "read"):
        return io.BytesIO(source)
    source.seek(0)
    return nullcontext(source)


def _read(container: Any, sampling: Sampling, name: str) -> Clip:
    stream = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        raise ValueError(f"{name} holds no video that can be decoded.")
    if stream.width * stream.height > MAX_FRAME_PIXELS:
        raise ValueError(f"{name} is {stream.width}×{stream.height}; the limit is {MAX_FRAME_PIXELS:,} pixels a frame.")
    _check_length((container.duration or 0) / av.time_base, stream.frames, name)

    timeline = _timeline(container, stream, name)
    times = [float((tick - timeline.frames[0]) * stream.time_base) for tick in timeline.frames]
    duration = float((timeline.end - timeline.frames[0]) * stream.time_base)
    _check_length(duration, len(times), name)
    indices = sampling.chosen(times, duration)
    check_size(len(indices), (stream.width, stream.height))

    decoded = _decoded(container, stream, timeline, [timeline.frames[index] for index in indices], name)
    frames = progress("Decoding", decoded, total=len(indices), unit="frame")
    first, *later = (_as_shown(frame, stream) for frame in frames)
    frames = first, *(frame.resize(first.size) for frame in later)  # a recorded call may change its resolution
    chosen_times = [times[index] for index in indices]
    return Clip(frames, tuple(indices), tuple(chosen_times), sampling.interval(chosen_times, duration), duration)


def _check_length(seconds: float, n_frames: int, name: str) -> None:
    if seconds > MAX_SECONDS or n_frames > MAX_FILE_FRAMES:
        raise ValueError(
            f"{name} is over the limit of {MAX_SECONDS // 3600} hours or {MAX_FILE_FRAMES:,} frames. Cut it first."
        )


def _timeline(container: Any, stream: Any, name: str) -> _Timeline:
    """From the packets' headers alone. A phone's frames come at uneven times, so no frame rate can replace this."""
    lasting: dict[int, int] = {}
    key_frames = []
    n_packets = 0
    for packet in container.demux(stream):
        if not packet.size:
            continue
        n_packets += 1
        _check_length(0, n_packets, name)
        if packet.is_corrupt:
            raise ValueError(f"{name} is truncated or damaged, at frame {n_packets - 1}.")
        if packet.pts is None:
            raise ValueError(f"{name} does not say when its frames are shown. Convert it to MP4.")
        if packet.is_keyframe:
            key_frames.append(packet.pts)
        if not (packet.is_discard or _is_hidden(packet, stream)):  # a trimmed clip keeps frames that are only decoded
            lasting[packet.pts] = packet.duration or 0
    if (
        container.format.name in _WITHOUT_TIMES
        and stream.codec_context.has_b_frames
        and list(lasting) == sorted(lasting)
    ):
        raise ValueError(
            f"{name} stores its frames out of order, and does not say when they are shown. Convert it to MP4."
        )
    frames = sorted(tick for tick in lasting if key_frames and tick >= min(key_frames))
    if not frames:
        raise ValueError(f"{name} is truncated or damaged: it has no frame.")
    end = frames[-1] + (lasting[frames[-1]] or max(1, (frames[-1] - frames[0]) // max(1, len(frames) - 1)))
    _check_is_whole(container, stream, n_packets, float(end * stream.time_base), name)
    return _Timeline(frames, sorted(key_frames), end)


def _is_hidden(packet: Any, stream: Any) -> bool:
    """VP8 and VP9 may keep a frame that only others refer to in a packet of its own. Its first byte says so."""
    codec = stream.codec_context.codec.canonical_name
    if codec not in ("vp8", "vp9"):
        return False
    first, last = memoryview(packet)[0], memoryview(packet)[-1]
    if codec == "vp8":
        return not first & 0b1_0000
    flags = first << 1 if first & 0b11_0000 == 0b11_0000 else first  # profile 3 has a spare bit
    is_several_frames = last & 0b1110_0000 == 0b1100_0000
    return not (is_several_frames or flags & 0b1010)  # it neither shows an earlier frame nor itself


def _check_is_whole(container: Any, stream: Any, n_packets: int, seconds: float, name: str) -> None:
    """A file that was cut short may still have a header that promises the rest."""
    hours, minutes, rest = map(float, stream.metadata.get("DURATION", "0:0:0").split(":"))  # Matroska's
    promised = 3600 * hours + 60 * minutes + rest
    if stream.duration and n_packets < stream.frames:
        promised = float(stream.duration * stream.time_base)
    if seconds < promised - max(0.25, 2 * seconds / n_packets):
        raise ValueError(
            f"{name} is truncated: it should last {promised:.2f} s, but its frames end at {seconds:.2f} s."
        )


def _decoded(container: Any, stream: Any, timeline: _Timeline, ticks: list[int], name: str) -> Iterator[Any]:
    frames: Iterator[Any] = iter(())
    reached = None
    for tick in ticks:
        key_frame = timeline.key_frames[bisect_right(timeline.key_frames, tick) - 1]
        if reached is None or reached < key_frame:
            frames = _from_key_frame(container, stream, timeline, key_frame)
        frame = next((frame for frame in frames if frame.is_corrupt or frame.pts >= tick), None)
        if frame is None or frame.is_corrupt or frame.pts != tick:
            raise ValueError(f"{name} is damaged near {float((tick - timeline.frames[0]) * stream.time_base):.2f} s.")
        reached = tick
        yield frame


def _from_key_frame(container: Any, stream: Any, timeline: _Timeline, key_frame: int) -> Iterator[Any]:
    """Some formats seek only roughly, so this aims a second early and skips packets up to the key frame."""
    container.seek(max(key_frame - int(1 / stream.time_base), min(0, timeline.key_frames[0])), stream=stream)
    has_begun = False
    for packet in container.demux(stream):
        has_begun = has_begun or (packet.is_keyframe and packet.pts == key_frame)
        if has_begun:
            yield from (frame for frame in packet.decode() if frame.pts >= key_frame)  # earlier ones lack a reference


def _as_shown(frame: Any, stream: Any) -> Image.Image:
    """In ordinary colours, with square pixels, and turned and mirrored as the file asks."""
    width = round(frame.width * (stream.sample_aspect_ratio or 1))
    check_size(1, (width, frame.height))
    if tone_mapped := _HIGH_DYNAMIC_RANGE.get(frame.color_trc):
        pixels = tone_mapped(frame.reformat(width=width, format="rgb48le").to_ndarray() / np.float32(65535))
    else:
        pixels = frame.reformat(width=width, format="rgb24").to_ndarray()
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        (x_to_x, x_to_y, _), (y_to_x, y_to_y, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)
        if abs(x_to_y) > abs(x_to_x):
            pixels = pixels.swapaxes(0, 1)[:: np.sign(x_to_y), :: np.sign(y_to_x)]
        else:
            pixels = pixels[:: np.sign(y_to_y) or 1, :: np.sign(x_to_x) or 1]
    return Image.fromarray(np.ascontiguousarray(pixels))
