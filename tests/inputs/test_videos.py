"""Video files as cameras and editors save them. Each frame shows its own number as a grey level."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest

from tests.plain import picture
from vlmlens import load_video
from vlmlens._inputs import video_files

UNEVEN = np.cumsum([0, *[33] * 10, *[200] * 10, *[17] * 19]).tolist()  # milliseconds
EVEN = list(range(0, 4000, 100))


def numbered(number):
    pixels = np.full((48, 64, 3), 10 + 6 * number, dtype=np.uint8)
    pixels[:16, :16] = 255, 0, 0
    return pixels


def write(path, ticks=EVEN, codec="libx264", prepare=lambda stream: None, draw=numbered, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=10)
        stream.height, stream.width, _ = draw(0).shape
        stream.gop_size = 8
        stream.time_base = stream.codec_context.time_base = Fraction(1, 10 if path.suffix == ".avi" else 1000)
        stream.options = {"crf": "10", "qmax": "2" if codec == "mpeg4" else "40"}
        prepare(stream)
        for number, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(draw(number))
            frame.pts, frame.time_base = tick, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def numbers_shown(clip):
    return [round((np.asarray(frame)[20:28, 20:28].mean() - 10) / 6) for frame in clip.frames]


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.MOV", "libx265"), ("a.webm", "libvpx-vp9"), ("a.mkv", "libx264"), ("a.ts", "libx264")],
)
def test_uneven_frames_are_those_that_a_player_shows(tmp_path, name, codec):
    path = write(tmp_path / name, UNEVEN, codec)
    moments = [0, 0.31, 0.6, 2.329, 2.33, 2.6]
    clip = load_video(path, times=moments)
    expected = [max(number for number, tick in enumerate(UNEVEN) if tick <= round(1000 * moment)) for moment in moments]
    assert list(clip.indices) == numbers_shown(clip) == expected
    assert clip.times == pytest.approx([UNEVEN[number] / 1000 for number in expected])


@pytest.mark.parametrize(
    ("options", "expected", "interval"),
    [
        ({}, list(range(0, 40, 5)), 0.5),
        ({"fps": 1}, [0, 10, 20, 30], 1),
        ({"n_frames": 2, "start": 1, "end": 2}, [10, 15], 0.5),
        ({"fps": 25, "start": 3.7}, [37, 38, 39], 0.1),
    ],
)
@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.avi", "mpeg4")])
def test_the_user_chooses_the_frames(tmp_path, options, expected, interval, name, codec):
    path = write(tmp_path / name, codec=codec)
    for source in (path, path.read_bytes(), io.BytesIO(path.read_bytes())):
        clip = load_video(source, **options)
        assert list(clip.indices) == numbers_shown(clip) == expected and clip.interval == pytest.approx(interval)


def test_frames_that_lean_on_those_before_a_key_frame_are_read(tmp_path):
    open_groups = {"crf": "10", "x264-params": "open-gop=1:b-adapt=0:scenecut=0"}
    path = write(tmp_path / "a.mp4", prepare=lambda stream: setattr(stream, "options", open_groups))
    assert [numbers_shown(load_video(path, times=[number / 10]))[0] for number in range(40)] == list(range(40))


def test_reordered_frames_without_times_are_refused(tmp_path):
    with pytest.raises(ValueError, match="out of order"):
        load_video(write(tmp_path / "a.avi"))


def test_a_trimmed_clip_begins_where_its_editor_cut_it(tmp_path):
    clip = load_video(write(tmp_path / "a.mp4", [tick - 300 for tick in EVEN]), fps=1)
    assert numbers_shown(clip) == [3, 13, 23, 33] and clip.times[0] == 0


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_phones_rotation_is_applied(tmp_path, quarters, is_mirrored):
    path = write(
        tmp_path / "a.mp4", prepare=lambda stream: stream.set_display_rotation(90 * quarters, hflip=is_mirrored)
    )
    upright = np.rot90(numbered(0), quarters)  # the angle counts anticlockwise
    shown = np.asarray(load_video(path).frames[0]).astype(int)
    assert np.abs(shown - (upright[:, ::-1] if is_mirrored else upright)).mean() < 4


def test_wide_pixels_become_square(tmp_path):
    path = write(tmp_path / "a.mp4", prepare=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", 2))
    assert load_video(path).frames[0].size == (128, 48)


def test_colours_follow_the_files_own_matrix_and_transfer_curve(tmp_path):
    def saved(name, luma=128, blue=128, red=128, **tags):
        planes = np.concatenate(
            [np.full((rows, 64), level, np.uint8) for rows, level in ((48, luma), (12, blue), (12, red))]
        )
        with av.open(str(tmp_path / name), "w") as container:
            stream = container.add_stream("libx264", rate=10, width=64, height=48)
            for tag, value in tags.items():
                setattr(stream.codec_context, tag, value)
            container.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")), *stream.encode()])
        return np.asarray(load_video(tmp_path / name).frames[0])[24, 32].astype(int)

    assert np.abs(saved("green.mp4", 173, 42, 26, colorspace=1) - [0, 255, 0]).max() <= 4  # BT.709's green
    ordinary = saved("grey.mp4", colorspace=1)
    high_range = saved("pq.mp4", colorspace=9, color_primaries=9, color_trc=16)  # half way up is about 100 nits
    assert np.abs(ordinary - 130).max() <= 3 and high_range.min() > 145 and np.ptp(high_range) <= 3


def noisy(number):
    return np.random.default_rng(number).integers(0, 256, (48, 64, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})],
    ids=["late", "early", "mkv"],
)
def test_a_truncated_file_is_refused_before_any_frame_is_decoded(tmp_path, monkeypatch, name, options):
    content = write(tmp_path / name, draw=noisy, **options).read_bytes()
    monkeypatch.setattr(video_files, "_decoded", None)
    with pytest.raises(ValueError, match=r"truncated|damaged"):
        load_video(content[: len(content) // 2], end=1)


def test_damage_on_the_way_to_a_frame_is_not_painted_over(tmp_path):
    content = bytearray(write(tmp_path / "a.mp4", draw=noisy).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 3000] = bytes(3000)
    with pytest.raises(ValueError, match="damaged"):
        load_video(content, fps=10)
    assert len(load_video(content, end=0.5)) == 5


def test_a_few_spoilt_bytes_in_a_frame_are_noticed(tmp_path):
    path = write(tmp_path / "a.mp4", draw=noisy)
    with av.open(str(path)) as container:
        middle = next(packet.pos + packet.size // 4 for packet in container.demux(video=0))
    content = bytearray(path.read_bytes())
    content[middle : middle + 300] = bytes(300)
    with pytest.raises(ValueError, match="damaged"):
        load_video(content, times=[0.3])


def test_limits_are_refused_before_any_frame_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(video_files, "_decoded", None)
    with pytest.raises(ValueError, match="limit of 2 hours"):
        load_video(write(tmp_path / "long.mkv", [0, 3 * 3_600_000]))
    with pytest.raises(ValueError, match="limit of 768"):
        load_video(write(tmp_path / "a.mp4"), fps=1e9)
    monkeypatch.setattr(video_files, "MAX_FRAME_PIXELS", 1000)
    with pytest.raises(ValueError, match="64×48; the limit"):
        load_video(tmp_path / "a.mp4")


def test_a_playlist_is_not_followed(tmp_path):
    (tmp_path / "list.mp4").write_text(f"ffconcat version 1.0\nfile {write(tmp_path / 'a.mp4').name}\n")
    with pytest.raises(ValueError, match="no video in a common format"):
        load_video(tmp_path / "list.mp4")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("nowhere.mp4", {}, "no video file nowhere.mp4"),
        (b"not a video", {}, "no video in a common format"),
        (picture(0), {}, "A video is"),
        ([picture(0), picture(1, (9, 9))], {}, "one size"),
        ([picture(0)] * 2, {"times": [0]}, "1 times for 2 frames"),
        ([picture(0)] * 2, {"times": [1, 0]}, "rising order"),
        ([picture(0)] * 2, {"n_frames": 1}, "kept whole"),
        ([picture(0)] * 2, {"fps": 1, "times": [0, 1]}, "Give one of"),
    ],
)
def test_mistakes_are_named(source, options, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        load_video(source, **options)


@pytest.mark.parametrize("transfer", [16, 18], ids=["pq", "hlg"])
def test_bright_greys_of_high_dynamic_range_stay_apart(tmp_path, transfer):
    def mark(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries = transfer, 9

    def greys(number):
        return np.uint8([0, 128, 191, 217, 255]).repeat(16)[None, :, None].repeat(48, 0).repeat(3, 2)

    (frame,) = load_video(write(tmp_path / "a.mp4", EVEN[:3], prepare=mark, draw=greys), n_frames=1).frames
    black, middle, *bright = np.asarray(frame)[24, 8::16, 1].astype(int)
    assert black < 4 and np.diff([middle, *bright]).min() > 8 and bright[-1] > 250
    assert transfer == 16 or abs(middle - 137) < 4  # half of HLG's signal is 50.7 nits, a quarter of reference white


def test_vp9s_hidden_frames_are_not_counted(tmp_path):
    scene = np.asarray(picture(0, (192, 48)))

    def draw(number):
        pixels = scene[:, number : number + 64].copy()
        pixels[16:32, 16:32] = 10 + 6 * number
        return pixels

    def looking_ahead(stream):
        stream.gop_size, stream.options = (
            100,
            {"b": "200k", "auto-alt-ref": "1", "lag-in-frames": "25", "deadline": "realtime", "cpu-used": "5"},
        )

    with (
        av.open(write(tmp_path / "a.webm", EVEN, "libvpx-vp9", looking_ahead, draw)) as source,
        av.open(tmp_path / "b.mkv", "w") as target,
    ):
        stream = target.add_stream_from_template(source.streams.video[0])
        splitter, count = av.bitstream.BitStreamFilterContext("vp9_superframe_split", source.streams.video[0]), 0
        tick = 0
        for whole in source.demux():
            for packet in splitter.filter(whole) if whole.size else ():
                if packet.pts is None:  # a hidden frame gets a time of its own, as some encoders give it
                    packet.pts = packet.dts = tick + 1
                tick, packet.stream, count = packet.pts, stream, count + 1
                target.mux(packet)
    clip = load_video(tmp_path / "b.mkv", fps=10)
    assert count > 40 and list(clip.indices) == numbers_shown(clip) == list(range(40))
