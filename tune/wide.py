"""A wider search, over both stages.

python tune/wide.py STORE MODEL [TRIALS]
"""

import sys

from ray import tune

import vaeclip

space = {
    "gmm_threshold": tune.uniform(0.05, 0.99),
    "kl_weight": tune.loguniform(1e-4, 10),
    "key_library": tune.choice([False, True]),
    "matcher_learning_rate": tune.loguniform(3e-5, 3e-3),
    "learning_rate": tune.loguniform(2e-4, 1e-2),
    "similarity_weight": tune.uniform(0, 2),
    "semantic_width": tune.choice([32, 64, 128, 256]),
    "dropout": tune.uniform(0, 0.6),
    "modality_dropout": tune.uniform(0.1, 0.6),
}
store, model, *trials = sys.argv[1:]
vaeclip.tune(store, model, space, trials=trials[0] if trials else 64)
