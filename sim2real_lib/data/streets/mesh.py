"""Planar polygons in meters: x to the right, y up, z along the road."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from sim2real_lib.data.labels import CITYSCAPES_IDS

VERTEX_COUNT = 8  # of every polygon; a quadrilateral repeats its last vertex


class Label(IntEnum):
    """The Cityscapes ids of the rendered classes."""

    ROAD = CITYSCAPES_IDS["road"]
    SIDEWALK = CITYSCAPES_IDS["sidewalk"]
    BUILDING = CITYSCAPES_IDS["building"]
    POLE = CITYSCAPES_IDS["pole"]
    SIGN = CITYSCAPES_IDS["traffic sign"]
    VEGETATION = CITYSCAPES_IDS["vegetation"]
    TERRAIN = CITYSCAPES_IDS["terrain"]
    SKY = CITYSCAPES_IDS["sky"]
    CAR = CITYSCAPES_IDS["car"]


@dataclass
class Mesh:
    """Polygons in back-to-front order, for the painter's algorithm."""

    parts: list[tuple[np.ndarray, ...]] = field(default_factory=list)

    def add_polygons(
        self, vertices: ArrayLike, normal: ArrayLike, color: ArrayLike, label: Label
    ) -> None:
        """Add polygons (n, V, 3), with one normal and one color each, or one for all."""
        points = np.asarray(vertices, float)
        points = points[:, np.minimum(np.arange(VERTEX_COUNT), points.shape[1] - 1)]
        normals, colors = (np.broadcast_to(v, (len(points), 3)) for v in (normal, color))
        self.parts.append((points, normalize_vectors(normals), colors, np.full(len(points), label)))

    def add_box(
        self,
        base: ArrayLike,
        size: ArrayLike,
        color: ArrayLike,
        label: Label,
        taper: ArrayLike = (1, 1),
    ) -> np.ndarray:
        """Add a box on `base`, with its top scaled by `taper` in x and z. Return its 5 faces."""
        width, height, length = np.asarray(size)
        bottom = np.array([[-1, 0, -1], [1, 0, -1], [1, 0, 1], [-1, 0, 1]]) * [width, 0, length] / 2
        top = bottom * np.insert(np.asarray(taper, float), 1, 0) + np.array([0, height, 0])
        sides = np.stack([bottom, np.roll(bottom, -1, 0), np.roll(top, -1, 0), top], axis=1)
        faces = np.concatenate([sides, top[None]]) + np.asarray(base)
        self.add_polygons(faces, compute_normals(faces), color, label)
        return faces  # near, right, far, left, top

    def add_panels(
        self, face: np.ndarray, rectangles: ArrayLike, color: ArrayLike, label: Label
    ) -> None:
        """Add rectangles on `face`, each (left, right, bottom, top) as fractions of it."""
        spans = np.reshape(rectangles, (-1, 4))
        u, v = spans[:, [0, 1, 1, 0], None], spans[:, [2, 2, 3, 3], None]
        a, b, c, d = face
        vertices = (a + u * (b - a)) * (1 - v) + (d + u * (c - d)) * v
        self.add_polygons(vertices, compute_normals(face[None]), color, label)

    def add_discs(
        self,
        centers: ArrayLike,
        radii: ArrayLike,
        normal: ArrayLike,
        color: ArrayLike,
        label: Label,
    ) -> None:
        """`radii` is a scalar, one value per disc (n, 1), or one per vertex (n, 8)."""
        origins = np.reshape(centers, (-1, 1, 3))
        normals = normalize_vectors(np.broadcast_to(normal, (len(origins), 3)))
        tangent = normalize_vectors(np.cross(normals, [0.01, 1, 0]))[:, None]
        bitangent = np.cross(normals[:, None], tangent)
        angle = np.arange(VERTEX_COUNT)[:, None] * 2 * np.pi / VERTEX_COUNT
        offsets = np.asarray(radii)[..., None] * (
            tangent * np.cos(angle) + bitangent * np.sin(angle)
        )
        self.add_polygons(origins + offsets, normals, color, label)

    def to_arrays(self) -> list[np.ndarray]:
        """Return vertices (N, 8, 3), normals (N, 3), colors (N, 3) and labels (N,)."""
        return [
            np.concatenate(column).astype(np.float32) for column in zip(*self.parts, strict=True)
        ]


def to_vector(x: float, y: float, z: float) -> np.ndarray:
    return np.array([x, y, z], np.float32)


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def compute_normals(faces: np.ndarray) -> np.ndarray:
    return np.cross(faces[:, 3] - faces[:, 1], faces[:, 2] - faces[:, 0])
