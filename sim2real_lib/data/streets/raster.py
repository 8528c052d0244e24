"""Rasterizing a street's polygons into per-pixel geometry buffers, which `shading` colors."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from sim2real_lib.data.streets.mesh import Label, to_vector
from sim2real_lib.data.streets.scene import SIDEWALK_WIDTH, Street

FOCAL_LENGTH = 0.72  # in image widths: a field of view of 70°
HORIZON = 0.48  # in image heights
NEAR_PLANE, FAR_PLANE = 0.4, 400  # meters
SHADOW_TEXELS_PER_METER = 14
SHADOW_MARGIN = 40  # meters around the road


@dataclass
class View:
    """Arrays of shape (H, W) or (H, W, 3)."""

    label: np.ndarray
    color: np.ndarray
    point: np.ndarray  # in world coordinates, so that textures do not move with the camera
    ray: np.ndarray  # from the camera, with z = 1
    depth: np.ndarray
    normal: np.ndarray
    sunlight: np.ndarray  # the cosine of the sun's angle of incidence, or 0 in shadow


class Rasterizer:
    def __init__(self, street: Street) -> None:
        self.street, self.sun_direction = street, street.sun_direction.astype(np.float32)
        self.vertices, normals, colors, labels = street.mesh.to_arrays()
        # An extra last row describes the ground plane: an uncovered pixel has the face index -1.
        self.labels = np.append(labels, Label.TERRAIN).astype(np.uint8)
        self.normals = np.vstack([normals, to_vector(0, 1, 0)])
        self.colors = np.vstack([colors, to_vector(0, 1, 0)])
        # Each face lies in the plane normal · point = offset.
        self.offsets = np.append(compute_dot_product(normals, self.vertices[:, 0]), np.float32(0))
        lit_faces = np.flatnonzero(normals @ self.sun_direction > 0.02)
        lit_faces = lit_faces[np.argsort(self.vertices[lit_faces, :, 1].mean(1), kind="stable")]
        extent = np.array([2 * SHADOW_MARGIN, street.length + 2 * SHADOW_MARGIN])
        self.shadow_map = rasterize_polygons(
            self.project_to_shadow_map(self.vertices[lit_faces]),
            lit_faces,
            *(extent * SHADOW_TEXELS_PER_METER).astype(int),
        )

    def project_to_shadow_map(self, points: np.ndarray) -> np.ndarray:
        """Project `points` along the sun's direction onto the ground, in texel coordinates."""
        sun = self.sun_direction
        ground_points = points[..., ::2] - points[..., 1:2] * sun[::2] / sun[1]
        return (ground_points + SHADOW_MARGIN) * SHADOW_TEXELS_PER_METER

    def render_view(
        self, camera_position: np.ndarray, rotation: np.ndarray, height: int, width: int
    ) -> View:
        """`rotation` is a small (yaw, pitch) in radians, approximated by shifting the image."""
        focal_length = FOCAL_LENGTH * width
        center = np.array([width / 2, HORIZON * height]) + focal_length * rotation
        is_front_facing = self.normals[:-1] @ camera_position > self.offsets[:-1]
        is_ahead = self.vertices[..., 2].max(1) > camera_position[2] + NEAR_PLANE
        visible_faces = np.flatnonzero(is_front_facing & is_ahead)
        relative = self.vertices[visible_faces] - camera_position
        projected = focal_length * relative[..., :2] * [1, -1] / relative[..., 2:].clip(NEAR_PLANE)
        face = rasterize_polygons(center + projected - 0.5, visible_faces, width, height)

        x, y = np.meshgrid(np.arange(width) - center[0], center[1] - np.arange(height))
        ray = np.dstack([x / focal_length, y / focal_length, np.ones_like(y)]).astype(np.float32)
        normal, label, color = (
            values.take(face, 0) for values in (self.normals, self.labels, self.colors)
        )
        incidence = np.minimum(compute_dot_product(normal, ray), -1e-4)
        depth = (self.offsets[face] - normal @ camera_position) / incidence
        depth = depth.clip(NEAR_PLANE, FAR_PLANE)
        point = camera_position + depth[..., None] * ray
        is_ground, is_sky = (face < 0) & (y < 0), (face < 0) & (y >= 0)
        label[is_ground], color[is_ground] = self.sample_ground(*point[is_ground].T[::2])
        label[is_sky] = Label.SKY
        sunlight = (normal @ self.sun_direction).clip(0) * ~self.compute_shadow_mask(point)
        return View(label, color, point, ray, depth, normal, sunlight)

    def compute_shadow_mask(self, points: np.ndarray) -> np.ndarray:
        u, v = self.project_to_shadow_map(points).astype(int).transpose(2, 0, 1)
        row_count, column_count = self.shadow_map.shape
        occluder = self.shadow_map[v.clip(0, row_count - 1), u.clip(0, column_count - 1)]
        normals = self.normals.take(occluder, 0)
        distance = self.offsets[occluder] - compute_dot_product(normals, points)
        return (occluder >= 0) & (distance > 0.12)  # the bias prevents self-shadowing

    def sample_ground(self, x: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels and colors of the ground plane at (x, z)."""
        curb_distance = np.abs(x) - self.street.curb_x
        is_marking = ((np.abs(x) < 0.08) & (z % 7 < 3)) | (np.abs(curb_distance + 2.1) < 0.06)
        zone = np.select(
            [is_marking, curb_distance < 0, curb_distance < 0.2, curb_distance < SIDEWALK_WIDTH],
            [0, 1, 2, 3],
            default=4,
        )
        labels = np.array([Label.ROAD] * 2 + [Label.SIDEWALK] * 2 + [Label.TERRAIN])
        colors = [
            (0.85, 0.85, 0.8),  # lane marking
            (0.2, 0.2, 0.18),  # asphalt
            (0.6, 0.6, 0.57),  # curb
            (0.42, 0.38, 0.32),  # sidewalk
            (0.12, 0.3, 0.04),  # grass
        ]
        return labels[zone], np.array(colors)[zone]


def compute_dot_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i", a, b)


def rasterize_polygons(
    polygons: np.ndarray, indices: np.ndarray, width: int, height: int
) -> np.ndarray:
    """Return, for each pixel, the entry of `indices` of the last polygon that covers it, or -1."""
    canvas = Image.new("I", (width, height), -1)
    draw = ImageDraw.Draw(canvas)
    is_inside = (polygons.max(1) > 0).all(1) & (polygons.min(1) < [width, height]).all(1)
    outlines = polygons[is_inside].reshape(-1, 2 * polygons.shape[1]).round().tolist()
    for outline, index in zip(outlines, indices[is_inside].tolist(), strict=True):
        draw.polygon(outline, index)
    return np.asarray(canvas)
