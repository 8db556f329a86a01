"""Each equation against a value worked out without our code."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from torch import tensor

from vaeclip.evidence.ngrams import count_ngrams
from vaeclip.model import losses
from vaeclip.model.calibration import absence_blind, shift_prevalence
from vaeclip.model.fusion import AttentionFusion
from vaeclip.model.matcher import Matcher, key_pairs
from vaeclip.model.network import Network
from vaeclip.papers.mixture import Mixture, clean_by_loss, fit_anchored
from vaeclip.settings import TrainSettings


def close(found, wanted):
    np.testing.assert_allclose(found.detach(), wanted, rtol=1e-4, atol=1e-6)


def test_similarity_loss_aims_at_one_for_real_posts():
    p = 1 / (1 + math.exp(-0.6))
    close(losses.similarity_loss(tensor([0.6, 0.6]), tensor([True, False])), [-math.log(p), -math.log(1 - p)])


def test_the_three_terms_of_the_style_loss():
    close(losses.reconstruction_loss(tensor([[1.0, 2.0]]), tensor([[0.0, 4.0]])), [5])
    close(losses.label_loss(tensor([[1.0, 2.0, 4.0]]).log(), tensor([1])), [math.log(7 / 2)])
    mean, spread, normal = tensor([[0.3, -1.0]]), tensor([[0.5, 2.0]]), torch.distributions.Normal
    wanted = torch.distributions.kl_divergence(normal(mean, spread), normal(0, 1)).sum(1)
    close(losses.kl_to_standard_normal(mean, spread.square().log()), wanted)


def test_info_nce_leaves_related_pairs_out_of_the_negatives():
    torch.manual_seed(0)
    images, texts = torch.nn.functional.normalize(torch.randn(2, 4, 5), dim=2)
    related = losses.related_pairs(tensor([0, 0, 1, 2]), tensor([0, 1, 2, 1]))
    rivals = [[0, 2, 3], [1, 2], [0, 1, 2, 3], [0, 2, 3]]
    wanted = [
        [-math.log(math.exp(3 * a[u] @ b[u]) / sum(math.exp(3 * a[u] @ b[k]) for k in rivals[u])) for u in range(4)]
        for a, b in ((images, texts), (texts, images))
    ]
    close(losses.info_nce(images, texts, 3, related), wanted)


def test_a_pair_loses_weight_when_its_key_pairs_get_worse():
    before, after = tensor([[1.0, 2.0, 0.0], [1.0, 1.0, 0.0]]), tensor([[2.0, 1.0, 0.0], [4.0, 1.0, 0.0]])
    close(losses.influence_factor(before, after), [math.tanh((1 / 2 + 1 / 4) / 2), 1, 1])


def test_attention_fusion():
    fusion = AttentionFusion(2)
    fusion.load_state_dict(
        {"project.weight": 2 * torch.eye(2), "project.bias": torch.ones(2), "score.weight": tensor([[1.0, 0.0]])}
    )
    share = math.exp(3) / (math.exp(3) + math.exp(1))
    close(fusion(tensor([[[1.0, 0.0], [0.0, 5.0]]])), [[share, 5 * (1 - share)]])


@pytest.mark.parametrize("width", [512, 768, 24])
def test_the_preset_has_the_layers_of_tables_2_and_3(width):
    settings = TrainSettings.of({"preset": "vae-clip"})
    network = Network(width, 2, settings)
    kinds = (torch.nn.Conv1d, torch.nn.ConvTranspose1d)
    layers = [
        (m.in_channels, m.out_channels, *m.kernel_size, *m.stride)
        for m in network.style.modules()
        if isinstance(m, kinds)
    ]
    channels = [1, 64, 128, 256, 512, 256, 128, 64, 1]
    assert layers == [(a, b, 3, 2) for a, b in zip(channels, channels[1:])]
    texts = torch.nn.functional.normalize(torch.randn(3, width))
    seen, _, _ = network(texts, texts, network.style_of(texts))
    assert (seen.image.shape[1], seen.style.shape[1], network.fuse(seen).semantic.shape[1]) == (512, 16, 256)
    assert network.style.losses(texts, tensor([0, 1, 0]), None)["reconstruction"].shape == (3,)
    assert (settings.batch_size, settings.epochs, settings.learning_rate, settings.dropout) == (64, 100, 1e-3, 0.3)


def test_the_matcher_starts_as_the_identity():
    vectors = torch.nn.functional.normalize(torch.randn(3, 8))
    close(Matcher(8)(vectors, vectors)[1], vectors)


def test_the_posterior_is_bayes_rule_and_never_turns_back():
    mixture, x = Mixture(0.15, 0.02, 0.0, 0.04, 0.7), np.array([0.05, 0.1])
    clean, noisy = 0.7 * norm.pdf(x, 0.15, 0.02), 0.3 * norm.pdf(x, 0, 0.04)
    np.testing.assert_allclose(mixture.clean_probability(x), clean / (clean + noisy), rtol=1e-5)
    for each in (mixture, Mixture(0.15, 0.05, 0.0, 0.02)):
        assert (np.diff(each.log_odds(np.linspace(-1, 1, 200))) >= 0).all()


@pytest.mark.parametrize("noise", [0.0, 0.2, 0.6, 1.0])
def test_the_anchored_mixture_finds_the_share_of_noise_even_at_the_extremes(noise):
    rng = np.random.default_rng(0)
    cosines = rng.normal(np.where(np.arange(4000) < 4000 * noise, 0, 0.12), 0.025)
    flagged = fit_anchored(cosines, rng.normal(0, 0.025, 4000)).clean_probability(cosines) < 0.5
    assert abs(flagged.mean() - noise) < 0.02


def test_the_published_mixture_calls_the_low_losses_clean():
    posterior = clean_by_loss(np.random.default_rng(0).normal(np.repeat([1, 9], 50), 0.5))
    assert (posterior[:50] > 0.99).all() and (posterior[50:] < 0.01).all()
    assert clean_by_loss(np.zeros(5)).tolist() == [1] * 5


def test_a_key_pair_is_the_nearest_clean_pair_that_shares_nothing():
    angles = np.array([0, 0, 0.1, 0.2, 0.3, 1.5])
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
    images, texts, clean = (
        np.array([0, 0, 1, 2, 3, 4]),
        np.array([0, 1, 2, 0, 3, 4]),
        np.array([1, 1, 0, 1, 1, 1], bool),
    )
    found = key_pairs(vectors, images, texts, clean, np.ones(6))
    assert found[[0, 1, 3, 4, 5]].tolist() == [4, 3, 4, 3, 4]
    assert key_pairs(vectors, images, texts, clean & False, np.ones(6)).tolist() == [-1] * 6


@given(st.lists(st.none() | st.text("ab字!", max_size=8), max_size=5))
def test_ngrams_are_counted_within_each_text(texts):
    counted = count_ngrams(texts)
    for row, text in enumerate(texts):
        framed = f"^{text}$" if text else ""
        grams = Counter(framed[at : at + n] for n in (1, 2, 3) for at in range(len(framed) - n + 1))
        assert sorted(counted[[row]].data) == pytest.approx(sorted(1 + math.log(n) for n in grams.values()))


def test_the_lack_of_an_image_is_made_independent_of_the_class():
    forms, labels = np.repeat([3, 3, 2, 2, 1], [50, 30, 10, 90, 5]), np.repeat([0, 1, 0, 1, 1], [50, 30, 10, 90, 5])
    weights = absence_blind(forms, labels, np.ones(185), np.array([0.4, 0.6]))
    for form in (2, 3):
        assert np.average(labels[forms == form], weights=weights[forms == form]) == pytest.approx(0.6)
    assert not weights[forms == 1].any()


def test_a_shift_of_prevalence_is_bayes_rule():
    shifted = shift_prevalence(tensor([[0.1, 0.9]]).log(), tensor([0.4, 0.6]), 0.02).softmax(1)
    odds = 9 / (0.6 / 0.4) * (0.02 / 0.98)
    close(shifted[0, 1], odds / (1 + odds))
