"""Procedural street geometry. Both domains share a scene; the real one adds random offsets."""

import numpy as np

from sim2real_lib.data.streets.mesh import Label, Mesh, normalize_vectors

WALL_COLORS = [
    (0.85, 0.82, 0.72),
    (0.8, 0.62, 0.36),
    (0.55, 0.22, 0.14),
    (0.8, 0.8, 0.8),
    (0.5, 0.56, 0.62),
]
CAR_COLORS = [
    (0.7, 0.04, 0.03),
    (0.04, 0.12, 0.6),
    (0.85, 0.85, 0.85),
    (0.05, 0.05, 0.06),
    (0.45, 0.47, 0.5),
]
GLASS, RUBBER, STEEL = (0.03, 0.06, 0.1), (0.012, 0.012, 0.012), (0.5, 0.5, 0.52)
SIDEWALK_WIDTH = 2.2  # meters


class Street:
    """`misalignment` scales each object's random offset; 0 gives the synthetic geometry."""

    def __init__(self, seed: int, length: float, misalignment: float = 0.0) -> None:
        self.scene_rng = np.random.default_rng([seed, 0])
        self.offset_rng = np.random.default_rng([seed, 1])
        self.length, self.misalignment = length, misalignment
        self.curb_x = self.scene_rng.uniform(4.6, 5.8)  # distance from the center line
        side = self.scene_rng.choice([-1, 1]) * self.scene_rng.uniform(0.4, 1.0)
        self.sun_direction = normalize_vectors(
            np.array([side, self.scene_rng.uniform(0.9, 1.4), self.scene_rng.uniform(-0.9, -0.2)])
        )
        self.mesh = Mesh()
        # Objects are added back to front: outer rows before inner rows, and far before near.
        for tree_x in range(-70, 70, 7):
            self.add_tree(tree_x, length + self.scene_rng.uniform(5, 12), 1.7, leaf_count=25)
        sidewalk_edge = self.curb_x + SIDEWALK_WIDTH
        for add_object, x, spacing, probability in [
            (self.add_building, sidewalk_edge + 3, 17, 0.75),
            (self.add_hedge, sidewalk_edge + 1.2, 7, 0.35),
            (self.add_tree, sidewalk_edge + 0.2, 9, 0.5),
            (self.add_lamp, self.curb_x + 0.4, 24, 0.8),
            (self.add_car, self.curb_x - 1.0, 6.2, 0.55),
        ]:
            for side in (-1, 1):
                for z in np.arange(length - self.scene_rng.uniform(0, spacing), -spacing, -spacing):
                    if self.scene_rng.random() < probability:
                        add_object(side * x + self.sample_offset(0.12), z + self.sample_offset(0.3))
        self.add_car(
            -1.2 + self.sample_offset(0.1),
            self.scene_rng.uniform(0.3, 0.6) * length + self.sample_offset(0.5),
        )

    def sample_offset(self, std: float) -> float:
        return self.misalignment * self.offset_rng.normal(0, std)

    def sample_color(self, colors: list[tuple[float, float, float]]) -> np.ndarray:
        color = colors[self.scene_rng.integers(len(colors))]
        return np.array(color) * self.scene_rng.uniform(0.8, 1.1)

    def add_building(self, x: float, z: float) -> None:
        floors, bays = self.scene_rng.integers(2, 5), self.scene_rng.integers(3, 7)
        length = self.scene_rng.uniform(10, 15)
        height = 2.9 * floors + self.sample_offset(0.3)
        x = x + np.sign(x) * self.scene_rng.uniform(4.5, 7)
        faces = self.mesh.add_box(
            (x, 0, z), (9, height, length), self.sample_color(WALL_COLORS), Label.BUILDING
        )
        windows = np.array(
            [
                [
                    (bay + 0.27) / bays,
                    (bay + 0.73) / bays,
                    (floor + 0.33) / floors,
                    (floor + 0.8) / floors,
                ]
                for bay in range(bays)
                for floor in range(floors)
            ]
        )
        for face in faces[[0, 3 if x > 0 else 1]]:
            window_frames = windows + np.array(
                [-0.05 / bays, 0.05 / bays, -0.05 / floors, 0.04 / floors]
            )
            self.mesh.add_panels(face, window_frames, (0.9, 0.9, 0.88), Label.BUILDING)
            self.mesh.add_panels(face, windows, GLASS, Label.BUILDING)
        roof_height, roof_color = (
            (3.5, (0.42, 0.11, 0.06)) if floors < 4 else (0.5, (0.2, 0.2, 0.2))
        )
        taper = (0.02, 0.7) if floors < 4 else (1, 1)
        self.mesh.add_box(
            (x, height, z), (9.6, roof_height, length + 0.6), roof_color, Label.BUILDING, taper
        )

    def add_tree(self, x: float, z: float, scale: float = 1.0, leaf_count: int = 150) -> None:
        radius = scale * self.scene_rng.uniform(1.7, 2.9)
        height = self.scene_rng.uniform(2.2, 3.2) * (scale == 1) + radius + self.sample_offset(0.25)
        self.mesh.add_box(
            (x, 0, z), (0.4, height, 0.4), (0.1, 0.06, 0.035), Label.VEGETATION, (0.6, 0.6)
        )
        self.add_foliage(np.array([x, height, z]), radius * np.array([1, 1.15, 1]), leaf_count)

    def add_hedge(self, x: float, z: float) -> None:
        self.add_foliage(np.array([x, 0.8, z]), np.array([0.6, 0.7, 3.2]), 90)

    def add_foliage(self, center: np.ndarray, radii: np.ndarray, count: int) -> None:
        outward = normalize_vectors(self.scene_rng.normal(size=(count, 3)))
        outward = outward[np.argsort(-outward[:, 2])]
        offsets = outward * self.scene_rng.uniform(0.55, 1, (count, 1))
        offsets += self.misalignment * self.offset_rng.normal(0, 0.1, (count, 3))
        green = np.array(
            [self.scene_rng.uniform(0.06, 0.2), self.scene_rng.uniform(0.24, 0.36), 0.03]
        )
        leaf_radius = 2.6 * radii.prod() ** (1 / 3) / count**0.5
        sizes = leaf_radius * self.scene_rng.uniform(0.5, 1.3, (count, 8))
        normals = 0.6 * outward + np.array([-0.4 * np.sign(center[0]), 0.3, -1])
        colors = green * self.scene_rng.uniform(0.7, 1.2, (count, 1))
        self.mesh.add_discs(center + offsets * radii, sizes, normals, colors, Label.VEGETATION)

    def add_lamp(self, x: float, z: float) -> None:
        if self.scene_rng.random() < 0.6:
            self.mesh.add_box((x, 0, z), (0.16, 6.5, 0.16), STEEL, Label.POLE)
            self.mesh.add_box((x - 0.6 * np.sign(x), 6.5, z), (1.4, 0.16, 0.3), STEEL, Label.POLE)
        else:
            self.mesh.add_box((x, 0, z), (0.1, 2.6, 0.1), STEEL, Label.POLE)
            for radius, color in [
                (0.42, self.sample_color(CAR_COLORS[:2])),
                (0.26, np.full(3, 0.9)),
            ]:
                self.mesh.add_discs((x, 2.7, z - 0.1), radius, (0, 0, -1), color, Label.SIGN)

    def add_car(self, x: float, z: float) -> None:
        mesh, body_color, label = self.mesh, self.sample_color(CAR_COLORS), Label.CAR
        length = self.scene_rng.uniform(3.9, 4.6)
        cabin_height = self.scene_rng.uniform(0.5, 0.75) + self.sample_offset(0.04)
        road_face_index, side = (3, -1) if x > 1.5 else (1, 1)
        for dx in (-0.75, 0.75):
            mesh.add_box((x + dx, 0, z), (0.24, 0.35, 0.75 * length), RUBBER, label)
        body = mesh.add_box((x, 0.24, z), (1.8, 0.68, length), body_color, label, (0.93, 0.96))
        mesh.add_panels(body[0], [0, 1, 0, 0.25], (0.04, 0.04, 0.04), label)
        mesh.add_panels(body[0], [0.37, 0.63, 0.32, 0.5], (0.9, 0.9, 0.85), label)
        light_color = (0.6, 0.01, 0.01) if x > 0 else (0.9, 0.9, 0.8)  # right-hand traffic
        mesh.add_panels(
            body[0], [[0.03, 0.24, 0.62, 0.88], [0.76, 0.97, 0.62, 0.88]], light_color, label
        )
        wheels = [(x + 0.91 * side, 0.34, z + end * length) for end in (0.3, -0.3)]
        for radius, color in [(0.36, RUBBER), (0.19, STEEL)]:
            mesh.add_discs(wheels, radius, (side, 0, 0), color, label)
        base = (x, 0.92, z - 0.3 * np.sign(x))
        cabin = mesh.add_box(
            base, (1.66, cabin_height, 0.66 * length), body_color, label, (0.8, 0.62)
        )
        mesh.add_panels(cabin[0], [0.07, 0.93, 0.1, 0.88], GLASS, label)
        mesh.add_panels(
            cabin[road_face_index],
            [[0.07, 0.48, 0.08, 0.86], [0.53, 0.93, 0.08, 0.86]],
            GLASS,
            label,
        )
