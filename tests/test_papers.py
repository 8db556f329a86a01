"""Each equation against a value worked out without our code."""

import inspect
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import norm
from torch import tensor
from torch.nn.functional import normalize

from vaeclip.features.batch import Batch
from vaeclip.jobs.settings import TrainSettings
from vaeclip.model.fusion import AttentionFusion, Fusion
from vaeclip.papers import robust_matching, vae_clip
from vaeclip.papers.batch_rng import BatchRng
from vaeclip.papers.matcher import Matcher
from vaeclip.papers.mixture import Mixture, fit_anchored
from vaeclip.papers.network import Network
from vaeclip.papers.style_vae import StyleVae
from vaeclip.training.key_library import key_pairs
from vaeclip.training.matching import related_pairs


def close(found, wanted):
    np.testing.assert_allclose(found.detach(), wanted, rtol=1e-4, atol=1e-6)


def batch_of(images, texts):
    embeddings = {"image": images, "text": texts}
    return Batch(embeddings, {modality: values.any(1) for modality, values in embeddings.items()})


def dense(layer, values):
    """A linear layer, in NumPy."""
    return values @ layer.weight.detach().numpy().T + layer.bias.detach().numpy()


def log_loss(logits, labels):
    return np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), labels]


def test_similarity_loss_aims_at_one_for_real_posts():
    cosine = vae_clip.similarity(tensor([[3.0, 4.0]] * 2), tensor([[2.0, 0.0]] * 2))
    p = 1 / (1 + math.exp(-0.6))
    found = vae_clip.similarity_loss(vae_clip.similarity_logit(cosine, 1, 0), tensor([True, False]))
    close(found, [-math.log(p), -math.log(1 - p)])


def test_the_three_terms_of_the_style_loss():
    close(vae_clip.reconstruction_loss(tensor([[1.0, 2.0]]), tensor([[0.0, 4.0]])), [5])
    close(vae_clip.label_loss(tensor([[1.0, 2.0, 4.0]]).log(), tensor([1])), [math.log(7 / 2)])
    mean, std, normal = tensor([[0.3, -1.0]]), tensor([[0.5, 2.0]]), torch.distributions.Normal
    wanted = torch.distributions.kl_divergence(normal(mean, std), normal(0, 1)).sum(1)
    close(vae_clip.kl_to_standard_normal(mean, std.square().log()), wanted)


def test_the_style_vae_trains_on_the_total_of_equation_11():
    torch.manual_seed(0)
    vae, texts, labels = StyleVae(6, 2, "mlp"), torch.randn(3, 6), tensor([0, 1, 1])
    found = vae.losses(texts, labels, 0.7, BatchRng(torch.Generator().manual_seed(1), 3, slice(3)))["loss"]

    def perceptron(layers, values):
        return dense(layers[2], dense(layers[0], values).clip(0))

    mean, log_variance = np.split(perceptron(vae.encoder, texts.numpy()), 2, axis=1)
    noise = torch.randn(3, 16, generator=torch.Generator().manual_seed(1)).numpy()
    rebuilt = perceptron(vae.decoder, mean + np.exp(log_variance) ** 0.5 * noise)
    kl = (mean**2 + np.exp(log_variance) - log_variance - 1).sum(1) / 2
    close(found, ((rebuilt - texts.numpy()) ** 2).sum(1) + 0.7 * kl + log_loss(dense(vae.predictor, mean), labels))


@pytest.mark.parametrize("weight", [1.0, 0.25])
def test_stage_two_trains_on_the_total_of_equation_18(weight):
    torch.manual_seed(0)
    settings = TrainSettings.of({"preset": "vae-clip", "style": "mlp", "similarity_weight": weight})
    network, labels = Network(6, 2, settings, AttentionFusion), np.array([0, 1, 0])
    images, texts, style = *normalize(torch.randn(2, 3, 6), dim=2), torch.randn(3, 16)
    images[2] = 0  # a post without an image has no similarity loss
    found = network.losses(batch_of(images, texts), style, tensor(labels), None)["loss"]

    image, text = dense(network.shared, images.numpy()) * [[1], [1], [0]], dense(network.shared, texts.numpy())
    semantic = dense(network.semantic, np.hstack([image, text, np.zeros((3, 2))])).clip(0)
    features = np.stack([semantic, dense(network.widen_style, style.numpy())], axis=1)
    attention = np.exp(dense(network.fusion.project, features) @ network.fusion.score.weight.detach().numpy().T)
    fused = (attention * features).sum(1) / attention.sum(1)
    label = log_loss(dense(network.classifier, dense(network.hidden, fused).clip(0)), labels)
    cosines = (image * text).sum(1)[:2] / np.linalg.norm(image[:2], axis=1) / np.linalg.norm(text[:2], axis=1)
    p_real = 1 / (1 + np.exp(-cosines))
    close(found, label + weight * np.array([-np.log(p_real[0]), -np.log(1 - p_real[1]), 0]))


def test_info_nce_leaves_related_pairs_out_of_the_negatives():
    torch.manual_seed(0)
    images, texts = normalize(torch.randn(2, 4, 5), dim=2)
    related = related_pairs({"image": np.array([0, 0, 1, 2]), "text": np.array([0, 1, 2, 1])})
    rivals = [[0, 2, 3], [1, 2], [0, 1, 2, 3], [0, 2, 3]]
    wanted = [
        [-math.log(math.exp(3 * a[u] @ b[u]) / sum(math.exp(3 * a[u] @ b[k]) for k in rivals[u])) for u in range(4)]
        for a, b in ((images, texts), (texts, images))
    ]
    close(robust_matching.info_nce(images, texts, 3, related), wanted)


def test_a_pair_loses_weight_when_its_key_pairs_get_worse():
    before, after = tensor([[1.0, 2.0, 0.0], [1.0, 1.0, 0.0]]), tensor([[2.0, 1.0, 0.0], [4.0, 1.0, 0.0]])
    found = robust_matching.influence_factor(robust_matching.loss_ratio(before, after))
    close(found, [math.tanh((1 / 2 + 1 / 4) / 2), 1, 1])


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
    network = Network(width, 2, settings, Fusion)
    kinds = (torch.nn.Conv1d, torch.nn.ConvTranspose1d)
    layers = [
        (m.in_channels, m.out_channels, *m.kernel_size, *m.stride)
        for m in network.style.modules()
        if isinstance(m, kinds)
    ]
    channels = [1, 64, 128, 256, 512, 256, 128, 64, 1]
    assert layers == [(a, b, 3, 2) for a, b in zip(channels, channels[1:])]
    texts = normalize(torch.randn(3, width))
    inputs, _ = network(batch_of(texts, texts))
    assert (inputs.image.shape[1], inputs.style.shape[1], network.fuse(inputs).semantic.shape[1]) == (512, 16, 256)
    assert network.style.losses(texts, tensor([0, 1, 0]), 1, None)["reconstruction"].shape == (3,)
    assert (settings.batch_size, settings.epochs, settings.learning_rate, settings.dropout) == (64, 100, 1e-3, 0.3)


def test_the_matcher_starts_as_the_identity():
    vectors = normalize(torch.randn(3, 8))
    close(Matcher(8)(batch_of(vectors, vectors)).embeddings["text"], vectors)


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
    posterior = robust_matching.clean_posterior(np.random.default_rng(0).normal(np.repeat([1, 9], 50), 0.5))
    assert robust_matching.clean_set(posterior, 0.99).tolist() == [True] * 50 + [False] * 50
    assert (posterior[50:] < 0.01).all() and robust_matching.clean_posterior(np.zeros(5)).tolist() == [1] * 5


def test_a_key_pair_is_the_nearest_clean_pair_that_shares_nothing():
    angles = np.array([0, 0, 0.1, 0.2, 0.3, 1.5])
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
    images, texts = np.array([0, 0, 1, 2, 3, 4]), np.array([0, 1, 2, 0, 3, 4])
    clean = np.array([1, 1, 0, 1, 1, 1], bool)
    found = key_pairs(vectors, images, texts, clean, np.ones(6))
    assert found[[0, 1, 3, 4, 5]].tolist() == [4, 3, 4, 3, 4]
    assert key_pairs(vectors, images, texts, clean & False, np.ones(6)).tolist() == [-1] * 6


@pytest.mark.parametrize(
    ("module", "paper", "equations"),
    [(vae_clip, "Vae-Clip", {*range(1, 19)} - {5, 12}), (robust_matching, "Matching", {*range(1, 12)})],
)
def test_the_manual_leads_from_each_equation_to_a_function_that_cites_it(module, paper, equations):
    manual = (Path(__file__).parents[1] / "docs/model.md").read_text()
    rows = re.findall(rf"(?m)^\| {paper} (\d+) \|.*\| `(\w+)`[^|]*\|$", manual)
    assert {int(number) for number, _ in rows} == equations
    for number, name in rows:
        summary = inspect.getdoc(getattr(module, name)).splitlines()[0]
        assert summary.startswith(f"{paper} Eq.") and re.search(rf"Eq\. {number}\b", summary)
