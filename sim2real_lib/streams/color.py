"""Converting high dynamic range (ITU-R BT.2100) and wide-gamut pixels to 8-bit sRGB."""

from functools import cache

import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc

HDR_TRANSFERS = ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67  # PQ and HLG
# Linear RGB to BT.709 primaries, from BT.2020 and from Display P3.
GAMUT_MATRICES: dict[int, list[list[float]]] = {
    ColorPrimaries.BT2020: [
        [1.6605, -0.5876, -0.0728],
        [-0.1246, 1.1329, -0.0083],
        [-0.0182, -0.1006, 1.1187],
    ],
    ColorPrimaries.SMPTE432: [
        [1.2249, -0.2249, 0],
        [-0.0421, 1.0421, 0],
        [-0.0196, -0.0786, 1.0983],
    ],
}
BT2020_LUMINANCE = 0.2627, 0.6780, 0.0593
REFERENCE_WHITE = 203  # cd/m², the HDR luminance that corresponds to linear sRGB 1
HLG_PEAK, HLG_GAMMA = 1000, 1.2  # of the reference display, in cd/m²; its system gamma
KNEE = 0.6  # linear values above it are compressed, so that highlights are not clipped
MAX_CODE = 2**16 - 1
BLOCK_ROW_COUNT = 16  # the intermediate arrays of one block fit into the CPU cache


@cache
def build_linearization_table(transfer: int) -> np.ndarray:
    """Map each 16-bit code to display light relative to white; for HLG, to scene light."""
    signal = np.linspace(0, 1, MAX_CODE + 1)
    if transfer == ColorTrc.SMPTE2084:
        m1, m2, c1, c2, c3 = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128
        root = signal ** (1 / m2)
        light = (np.maximum(root - c1, 0) / (c2 - c3 * root)) ** (1 / m1) * 10000 / REFERENCE_WHITE
    elif transfer == ColorTrc.ARIB_STD_B67:
        a, b, c = 0.17883277, 0.28466892, 0.55991073
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + b) / 12)
    else:  # standard dynamic range is treated as sRGB, like every other frame
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return light.astype(np.float32)


@cache
def build_srgb_table() -> np.ndarray:
    """Map 16-bit linear light to 8-bit sRGB."""
    light = np.linspace(0, 1, MAX_CODE + 1)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.round(255 * signal).astype(np.uint8)


def convert_to_srgb(codes: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Convert uint16 (H, W, 3) to uint8. `transfer` and `primaries` are FFmpeg's enum values."""
    if primaries == ColorPrimaries.UNSPECIFIED:  # BT.2100 permits no others
        primaries = ColorPrimaries.BT2020
    matrix = np.array(GAMUT_MATRICES.get(primaries, np.eye(3)), np.float32)
    pixels = np.empty(codes.shape, np.uint8)
    for row in range(0, len(codes), BLOCK_ROW_COUNT):
        rows = slice(row, row + BLOCK_ROW_COUNT)
        light = build_linearization_table(transfer).take(codes[rows].reshape(-1, 3).T)  # (3, N)
        if transfer == ColorTrc.ARIB_STD_B67:  # the opto-optical transfer function
            luminance = np.array(BT2020_LUMINANCE, np.float32) @ light
            light *= HLG_PEAK / REFERENCE_WHITE * luminance ** (HLG_GAMMA - 1)
        light = matrix @ light
        if transfer in HDR_TRANSFERS:
            # The largest channel approaches 1, with slope 1 at the knee. One gain keeps the hue.
            peak = np.maximum(light.max(axis=0), KNEE)
            light *= (1 - (1 - KNEE) ** 2 / (peak + 1 - 2 * KNEE)) / peak
        indices = (light.clip(0, 1) * MAX_CODE + 0.5).astype(np.uint16)
        pixels[rows] = build_srgb_table().take(indices).T.reshape(-1, *codes.shape[1:])
    return pixels
