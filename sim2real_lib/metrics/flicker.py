"""The warping error: the change between consecutive frames that optical flow does not explain."""

from collections.abc import Sequence

import cv2
import numpy as np
from torch import Tensor


def compute_warping_error(
    source: Tensor, videos: Sequence[Tensor], indices: Sequence[int]
) -> list[float]:
    """For each video, the mean of |frame t - warped frame t + 1| over t in `indices`, in 0..255.

    All videos are uint8 (N, 3, H, W), and are warped along the optical flow of `source`. Pixels
    that become occluded or leave the frame are excluded.
    """
    totals, value_count = np.zeros(len(videos)), 0
    for t in indices:
        coordinates, is_visible = estimate_optical_flow(*map(to_array, source[t : t + 2]))
        value_count += 3 * is_visible.sum()
        for video_index, video in enumerate(videos):
            frame, next_frame = (to_array(pixels).astype("float32") for pixels in video[t : t + 2])
            error = np.abs(frame - warp_image(next_frame, coordinates))
            totals[video_index] += error[is_visible].sum(dtype=float)
    return (totals / max(value_count, 1)).tolist()


def estimate_optical_flow(
    frame: np.ndarray, next_frame: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's coordinates in `next_frame` (H, W, 2), and a mask of the valid ones.

    A pixel is valid if it stays in the frame, and the backward flow returns it to within 1 pixel.
    """
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    flow.setFinestScale(0)  # full resolution, since the frames are small
    a, b = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (frame, next_frame))
    forward, backward = (flow.calc(*pair, None) for pair in [(a, b), (b, a)])  # type: ignore[call-overload]
    coordinates = forward + np.moveaxis(np.indices(a.shape, np.float32)[::-1], 0, -1)
    is_inside = ((coordinates >= 0) & (coordinates <= np.array(a.shape[::-1]) - 1)).all(-1)
    round_trip_error = np.linalg.norm(forward + warp_image(backward, coordinates), axis=-1)
    return coordinates, is_inside & (round_trip_error < 1)


def warp_image(image: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Sample `image` bilinearly at (x, y) `coordinates` (H, W, 2)."""
    return cv2.remap(image, coordinates[..., 0], coordinates[..., 1], cv2.INTER_LINEAR)


def to_array(frame: Tensor) -> np.ndarray:
    return frame.permute(1, 2, 0).contiguous().numpy()
