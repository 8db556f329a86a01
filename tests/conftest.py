import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from world import QUICK, make_corpus, make_encoder, make_text_encoder, unpack_released_outputs

import vaeclip

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


SLOW_FILES = ("test_local_runs.py", "test_cluster.py", "test_tune.py", "test_finetune.py", "test_runtime.py")


def pytest_collection_modifyitems(items):
    """The slow files go first, so that two test processes finish together."""
    items.sort(key=lambda item: (*SLOW_FILES, item.path.name).index(item.path.name))


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Caches and the MLflow database of the whole session."""
    folder = tmp_path_factory.mktemp("home")
    for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"):
        os.environ.pop(name, None)
    os.environ |= {
        "VAECLIP_CACHE": str(folder / "cache"),
        "VAECLIP_TEXT_ENCODER": "none",  # the tests that need one name a tiny one
        "AWS_EC2_METADATA_DISABLED": "true",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), str(Path(__file__).parents[1] / "examples")]),
    }
    os.chdir(folder)
    return folder


@pytest.fixture(scope="session")
def encoder(home):
    return make_encoder(home / "encoder", taught=True)


@pytest.fixture(scope="session")
def text_encoder(home):
    return make_text_encoder(home / "text-encoder")


@pytest.fixture(scope="session")
def corpus(home):
    return make_corpus(home / "corpus", 400)


@pytest.fixture(scope="session")
def store(home, corpus, encoder):
    vaeclip.embed(corpus, home / "store", encoder=encoder, shard_size=128)
    return home / "store"


@pytest.fixture(scope="session")
def model(home, store):
    vaeclip.train(store, home / "model", folds=3)
    return home / "model"


@pytest.fixture(scope="session")
def other_model(home, store):
    vaeclip.train(store, home / "other-model", seed=1, **QUICK)
    return home / "other-model"


@pytest.fixture
def encoded(monkeypatch):
    """The images that the encoder has been given."""
    from vaeclip.features.backbone import Backbone

    images, run = [], Backbone.__call__
    monkeypatch.setattr(
        Backbone,
        "__call__",
        lambda self, items: images.extend(item for item in items if "pixel_values" in item) or run(self, items),
    )
    return images


@pytest.fixture
def sentences(monkeypatch):
    """The texts that the text encoder has been given."""
    from vaeclip.features.sentence_encoder import SentenceEncoder

    texts, run = [], SentenceEncoder.encode
    monkeypatch.setattr(SentenceEncoder, "encode", lambda self, more: texts.extend(more) or run(self, more))
    return texts


@pytest.fixture(scope="session")
def corpora():
    if "VAECLIP_CORPORA" not in os.environ:
        pytest.skip("VAECLIP_CORPORA is not set")
    return Path(os.environ["VAECLIP_CORPORA"])


@pytest.fixture(scope="session")
def released(home):
    return unpack_released_outputs(home / "released")
