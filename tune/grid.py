"""The grid of GMM threshold by KL weight. Each matcher and each style VAE is trained once, and shared.

python tune/grid.py STORE MODEL
"""

import sys

from ray import tune

import vaeclip

space = {
    "gmm_threshold": tune.grid_search([0.1, 0.5, 0.9, 0.99]),
    "kl_weight": tune.grid_search([0.001, 0.01, 0.1, 1.0]),
}
store, model = sys.argv[1:]
vaeclip.tune(store, model, space)
