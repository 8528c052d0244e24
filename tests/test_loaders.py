import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from sim2real_lib.data.frames import Frames
from sim2real_lib.data.loaders import PairedLoader, UnpairedLoader


def create_pairs(count):
    """Return equal synthetic and real frames, whose first channel contains the frame's index."""
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (count, 3, 12, 16), generator=generator).byte()
    pixels[:, 0] = torch.arange(count).view(-1, 1, 1)
    return Frames(None, pixels, pixels, "")


@given(st.integers(1, 9), st.integers(1, 5), st.integers(0, 99))
def test_paired_epoch_contains_each_frame_once_with_a_shared_crop_and_flip(count, batch_size, seed):
    loader = PairedLoader(create_pairs(count), batch_size, (8, 8), seed)
    step_count = -(-count // batch_size)
    second_epoch = [loader[step_count + step] for step in range(step_count)]
    x, y = map(torch.cat, zip(*second_epoch, strict=True))
    assert torch.equal(x, y)
    assert sorted((x[:, 0, 0, 0] * 255).round().tolist()) == list(range(count))


def test_about_half_of_the_frames_are_flipped():
    frames = create_pairs(1)
    loader = PairedLoader(frames, 1)
    unflipped_count = sum(torch.equal(loader[step].x, frames.real / 255) for step in range(200))
    assert 70 < unflipped_count < 130


def test_unpaired_frames_meet_their_counterpart_only_by_chance():
    x, y = UnpairedLoader(create_pairs(200), 200)[0]
    assert (x[:, 0, 0, 0] == y[:, 0, 0, 0]).sum() < 6  # the expectation is 1


@given(st.integers(2, 9), st.integers(2, 9), st.integers(1, 5), st.integers(0, 20))
def test_domains_of_unequal_length_give_equal_batches(
    synthetic_count, real_count, batch_size, step
):
    synthetic, real = create_pairs(synthetic_count).synthetic, create_pairs(real_count).real
    batch = UnpairedLoader(Frames(None, synthetic, real, "", paired=False), batch_size)[step]
    assert (len(batch.x), len(batch.y)) == (batch_size, batch_size)


@pytest.mark.slow
def test_spawned_workers_give_the_same_batches_as_the_main_process():
    loader = PairedLoader(create_pairs(5), 2, (8, 8), seed=3)
    workers = DataLoader(
        loader, None, sampler=range(4), num_workers=2, multiprocessing_context="spawn"
    )
    torch.testing.assert_close(list(workers), [loader[step] for step in range(4)], rtol=0, atol=0)


@pytest.mark.parametrize("loader_class", [PairedLoader, UnpairedLoader])
def test_center_crop_takes_the_center_of_both_domains_in_some_batches(loader_class):
    frames = create_pairs(4)
    full_loader, loader = loader_class(frames, 2), loader_class(frames, 2, center_crop=(4, 8))
    cropped_steps = [step for step in range(100) if loader[step].x.shape[2:] == (4, 8)]
    assert 15 < len(cropped_steps) < 45  # the probability is 0.3
    for step in range(100):
        for actual, full in zip(loader[step], full_loader[step], strict=True):
            assert torch.equal(actual, full[..., 4:8, 4:12] if step in cropped_steps else full)
