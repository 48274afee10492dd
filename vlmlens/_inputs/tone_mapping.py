"""Showing a frame of high dynamic range in ordinary colours. The constants are ITU-R BT.2100's."""

import numpy as np

_REFERENCE_WHITE = 203  # nits
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32)
_KNEE, _SHOULDER = 0.4, 0.1  # light below the knee is kept, and all above it is squeezed into what is left


def from_hlg(signal: np.ndarray) -> np.ndarray:
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return _shown(1000 * scene * (scene @ _LUMINANCE)[..., None] ** 0.2, peak=1000)


def from_pq(signal: np.ndarray) -> np.ndarray:
    root = signal ** (1 / 78.84375)
    return _shown(
        10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578), peak=10_000
    )


def _shown(nits: np.ndarray, peak: float) -> np.ndarray:
    light = (nits @ _TO_BT709.T).clip(0) / _REFERENCE_WHITE
    brightest = light.max(-1, keepdims=True).clip(_KNEE)  # one factor for all three channels keeps the hue
    above, most = (np.log1p((x - _KNEE) / _SHOULDER) for x in (brightest, peak / _REFERENCE_WHITE))
    light = (light * (_KNEE + (1 - _KNEE) * above / most) / brightest).clip(0, 1)
    srgb = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (255 * srgb).round().astype(np.uint8)
