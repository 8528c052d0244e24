"""Shading a view as a simulator does, or as a camera records it. Both give uint8 (H, W, 3)."""

import numpy as np
from scipy.ndimage import gaussian_filter, map_coordinates

from sim2real_lib.data.streets.mesh import Label, to_vector
from sim2real_lib.data.streets.raster import View, compute_dot_product

SUPERSAMPLING = 2
NOISE_LATTICE = np.random.default_rng(0).normal(size=(33, 33, 33)).astype(np.float32)
ROUGHNESS = np.zeros(max(Label) + 1, np.float32)
ROUGHNESS[[Label.ROAD, Label.SIDEWALK, Label.BUILDING, Label.CAR]] = 0.1, 0.3, 0.1, 0.05
ROUGHNESS[[Label.VEGETATION, Label.TERRAIN]] = 0.75, 0.45


def shade_synthetic(view: View) -> np.ndarray:
    """Untextured, saturated colors under a gray sky, with hard, dark shadows."""
    light = view.color * (0.13 + 0.72 * view.sunlight[..., None])
    sky = to_vector(0.62, 0.64, 0.68) - view.ray[..., 1:2] * to_vector(0.6, 0.5, 0.3)
    light = downsample_image(np.where(view.label[..., None] == Label.SKY, sky, light))
    return to_pixels(light ** (1 / 2.2))


def shade_real(view: View, weather: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Textures, skylight and haze, followed by lens effects, sensor clipping and noise.

    `weather` is a scene's exposure and color cast, as three standard normal samples.
    """
    label, depth = view.label[..., None], view.depth[..., None]
    coarse_noise = sample_noise(view.point * to_vector(0.9, 0.9, 0.45))
    medium_noise = sample_noise(view.point * 5.5)
    fine_noise = sample_noise(view.point * 17) * (7 / view.depth).clip(0, 1)  # fades with depth
    noise = 0.8 * coarse_noise + medium_noise + 1.2 * fine_noise
    texture = np.exp(ROUGHNESS[view.label] * noise)[..., None]
    gray = view.color.mean(-1, keepdims=True)
    desaturation = np.where(label == Label.CAR, 0.05, 0.35)
    color = (view.color + desaturation * (gray - view.color)) * texture
    color *= np.where(label == Label.VEGETATION, to_vector(0.6, 0.43, 0.4), 1)

    skylight = to_vector(0.15, 0.2, 0.3) * (1 + 0.3 * view.normal[..., 1:2])
    light = color * (skylight + to_vector(2.2, 2.05, 1.9) * view.sunlight[..., None])
    ray_length = np.sqrt(compute_dot_product(view.ray, view.ray))
    grazing = 1 + compute_dot_product(view.normal, view.ray) / ray_length
    specular = (
        (0.008 + 0.22 * grazing**4) * (1 + 0.8 * coarse_noise).clip(0) * (view.label == Label.CAR)
    )
    light += specular[..., None] * to_vector(0.7, 0.85, 1.1)
    light += (1 - np.exp(-depth / 1400)) * (to_vector(0.7, 0.85, 1.1) - light)

    clouds = sample_noise(view.ray * to_vector(5, 14, 0) + 9 * weather).clip(0)[..., None]
    sky = to_vector(0.95, 1.25, 1.5) - view.ray[..., 1:2] * to_vector(1.3, 1.1, 0.3)
    light = downsample_image(np.where(label == Label.SKY, sky + 0.45 * clouds, light))

    off_axis = downsample_image(view.ray[..., :1] ** 2 + view.ray[..., 1:2] ** 2)
    light *= np.exp(0.2 * weather[0] + 0.03 * weather[1:] @ [[1, 0, -1], [0, 1, 0]] - off_axis / 2)
    blur_scale = light.shape[1] / 144  # scales the blur with the resolution
    light += 0.06 * gaussian_filter(light, (2 * blur_scale, 2 * blur_scale, 0))  # glare
    light[:, 1:, 0] += 0.3 * (light[:, :-1, 0] - light[:, 1:, 0])  # chromatic aberration
    image = (light - 0.012).clip(0, 1) ** (1 / 1.8)
    image += 0.5 * (image - gaussian_filter(image, (0.8, 0.8, 0)))  # unsharp mask
    return to_pixels(image + rng.normal(0, 0.008, image.shape))


def sample_noise(points: np.ndarray) -> np.ndarray:
    """Return value noise at (H, W, 3) `points`, with a correlation length of about 1."""
    mirrored = np.abs(points % 64 - 32)
    return map_coordinates(NOISE_LATTICE, mirrored.transpose(2, 0, 1), order=1)


def downsample_image(image: np.ndarray) -> np.ndarray:
    """Average each block of SUPERSAMPLING x SUPERSAMPLING samples."""
    offsets = range(SUPERSAMPLING)
    return np.mean(
        [image[i::SUPERSAMPLING, j::SUPERSAMPLING] for i in offsets for j in offsets], axis=0
    )


def to_pixels(image: np.ndarray) -> np.ndarray:
    return (image.clip(0, 1) * 255).round().astype(np.uint8)
