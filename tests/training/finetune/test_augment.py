from itertools import permutations

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF

from fewpatch.model.pixels import Restain, apply_symmetry, draw_stains, to_unit
from fewpatch.slides.colours import STAINS
from fewpatch.training.finetune import augment
from fewpatch.training.recipe import Augmentation

STILL = {"flip": False, "rotation": "none"}


def pictures(count, side=16):
    return torch.from_numpy(np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8))


def drawn(settings, count, zoom=1):
    return augment.draw(settings, np.random.default_rng(1), count, zoom)


def applied(settings, pixels, parameters, out_px=None):
    side = out_px or pixels.shape[1]
    return augment.Augment(settings, side, side)(pixels, torch.from_numpy(parameters))


def test_colour_jitter_matches_torchvision_in_every_order():
    settings = Augmentation(**STILL, brightness=0.4, contrast=0.4, saturation=0.4, hue=0.4)
    orders = np.array(list(permutations(range(4))))
    factors = np.random.default_rng(2).uniform(0.6, 1.4, (24, 3))
    pixels, parameters = pictures(24), drawn(settings, 24)
    pixels[:, :2] = pixels[:, :2, :, :1]  # grey has no hue
    parameters[:, augment.BEFORE_HUE], parameters[:, augment.AFTER_HUE] = augment.blends(factors, orders)
    operations = TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue
    for row, ours in enumerate(applied(settings, pixels, parameters)):
        expected, amounts = to_unit(pixels)[row], [*factors[row], float(parameters[row, augment.HUE])]
        for index in orders[row]:
            expected = operations[index](expected, amounts[index])
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def test_rotation_matches_torchvision_inside_the_circle():
    settings, pixels = Augmentation(flip=False), pictures(6, 32)
    parameters = drawn(settings, 6)
    angles = np.degrees(np.arctan2(parameters[:, 3], parameters[:, 0]))
    assert np.ptp(angles) > 90
    for ours, image, angle in zip(applied(settings, pixels, parameters), to_unit(pixels), angles, strict=True):
        expected = TF.rotate(image, float(angle), TF.InterpolationMode.BILINEAR)
        torch.testing.assert_close(ours[:, 6:26, 6:26], expected[:, 6:26, 6:26], atol=1e-4, rtol=0)


def test_a_shift_is_a_crop_of_the_reflected_image():
    settings, pixels = Augmentation(**STILL, pad=0.25), pictures(1)
    shifts = drawn(settings, 2000)[:, [2, 5]] * 8  # in pixels
    assert 3.9 < shifts.max() <= 4 and -4 <= shifts.min() < -3.9
    parameters = drawn(settings, 1)
    parameters[0, [2, 5]] = 3 / 8, -4 / 8
    expected = TF.pad(to_unit(pixels), [4], padding_mode="symmetric")[..., 0:16, 7:23]
    torch.testing.assert_close(applied(settings, pixels, parameters), expected, atol=1e-5, rtol=0)


def test_right_angles_and_flips_give_all_eight_symmetries_unblurred():
    settings, pixels = Augmentation(rotation="right-angles"), pictures(1).repeat(64, 1, 1, 1)
    symmetries = torch.cat([apply_symmetry(to_unit(pixels[:1]), index) for index in range(8)])
    errors = (applied(settings, pixels, drawn(settings, 64))[:, None] - symmetries).abs().amax((2, 3, 4))
    assert errors.amin(1).max() < 1e-4
    assert len(errors.argmin(1).unique()) == 8


def test_a_zoomed_crop_keeps_the_scale():
    settings, pixels = Augmentation(**STILL), pictures(1, 24)
    crop = applied(settings, pixels, drawn(settings, 1, zoom=16 / 24), 16)
    torch.testing.assert_close(crop, to_unit(pixels)[..., 4:20, 4:20], atol=1e-5, rtol=0)


def test_restaining_against_a_loop():
    images, stains = to_unit(pictures(2, 4)), draw_stains(np.random.default_rng(3).random((2, 6)), 0.3)
    ours = Restain()(images, torch.from_numpy(stains))
    for n, y, x in np.ndindex(2, 4, 4):
        amounts = np.linalg.solve(STAINS.T, -np.log(images[n, :, y, x].clamp_min(1 / 255).numpy()))
        expected = np.exp(-STAINS.T @ (amounts * stains[n, :3] + stains[n, 3:])).clip(max=1)
        assert ours[n, :, y, x].numpy() == pytest.approx(expected, abs=1e-4)
