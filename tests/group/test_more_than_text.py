"""K-FAC, experts, and problems with images and audio, on several workers on real Horovod."""

import numpy as np
import pytest

import orchestrator as orch
from tests.support import media
from tests.support.inline import ROWS
from tests.support.tables import segments_of

pytestmark = pytest.mark.slow


def test_kfac_reaches_the_same_bits_whichever_workers_invert_its_factors(pool, tmp_path):
    def build():
        import keras
        from keras import layers

        middle = [layers.Reshape((3, 1, 1)), layers.Conv2D(4, (2, 1)), layers.BatchNormalization()]
        middle += [layers.Flatten(), layers.Dense(5, "tanh"), layers.Dropout(0.1)]
        model = keras.Sequential([keras.Input((3,)), *middle, layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    np.savez(tmp_path / "rows.npz", **ROWS)
    optimizer = {"name": "kfac", "factors_every": 2, "invert_every": 3}
    train = {"optimizer": optimizer, "steps": 12, "batch_size": 19, "shards": 3}
    job = orch.Job(model=build, data={"train": tmp_path / "rows.npz", "label": "y"}, train=train)
    pool.start(job, 1).run(12)
    wanted = pool.save()
    pool.start(job, 3).run(7)
    pool.seat(pool.actors[1:3]).run(12)
    assert pool.save() == wanted


def test_packed_media_and_experts_on_servers_reach_the_same_bits(pool, tmp_path):
    def job(servers):
        hparams = {"experts_every": 1, "experts": 4, "filter_width": 8}
        train = {"pack": True, "clip_norm": 1}
        sections = {"model": "transformer_moe", "ps": {"shards": servers}}
        return orch.Job(**media.mixed_job(tmp_path, hparams, train, **sections))

    pool.start(job(1), 1).run(12)
    wanted = pool.save(), segments_of(pool), pool.evaluate()
    pool.start(job(2), 3).run(5)
    pool.seat(pool.actors[:2]).run(12)
    assert (pool.save(), segments_of(pool), pool.evaluate()) == wanted
