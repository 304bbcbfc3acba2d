"""Mixtures of experts: their arithmetic, their load-balancing loss, and what a worker pulls."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import orchestrator as orch
from orchestrator.api.dry_run import run_inline
from orchestrator.errors import GroupBroken
from tests.support import spelling
from tests.support.commands import events_of
from tests.support.inline import assert_close, weights_of
from workers.models.experts import Experts
from workers.ps.client import Client
from workers.ps.on_demand import OnDemand

MOE = {"experts_every": 1, "experts": 16, "top_k": 1, "filter_width": 8, "dropout": 0}


def job_of(hparams=(), train=(), **sections):
    hparams = MOE | dict(hparams)
    return orch.Job(
        **spelling.settings("uniform", hparams, train, model="transformer_moe", **sections)
    )


@pytest.mark.parametrize("top_k", [1, 2])
def test_each_token_gets_the_gated_sum_of_its_best_experts(top_k):
    layer = Experts(4, top_k, 5, [keras.initializers.RandomNormal(0, 1, seed) for seed in range(3)])
    x = np.random.default_rng(0).normal(size=(2, 6, 3)).astype("float32")
    is_token = np.arange(6) < [[6], [2]]
    ours, balance = layer(x, is_token)

    router, first, second = layer.get_weights()
    wanted, loads, chances = np.zeros_like(x), np.zeros(4), []
    for place in map(tuple, np.argwhere(is_token)):
        chances.append(np.exp(x[place] @ router) / np.exp(x[place] @ router).sum())
        best = np.argsort(-chances[-1])[:top_k]
        gates = chances[-1][best] / (chances[-1][best].sum() if top_k > 1 else 1)
        for expert, gate in zip(best, gates, strict=True):
            hidden = np.maximum(0, x[place] @ first[expert].reshape(3, 5))
            wanted[place] += gate * hidden @ second[expert].reshape(5, 3)
            loads[expert] += 1
    np.testing.assert_allclose(ours, wanted, 1e-4, 1e-5)
    np.testing.assert_allclose(balance, [4 * loads @ np.mean(chances, 0) / loads.sum()] * 2, 1e-5)


@pytest.mark.slow
def test_the_balance_loss_joins_the_loss_by_its_weight_and_is_reported_by_problem(tmp_path):
    job = job_of({"balance_weight": 0.5, "label_smoothing": 0}, {"steps": 1})
    scores = run_inline(job, str(tmp_path)).wait().metrics["eval"]
    for name in "forth", "back":
        surprise, balance = np.log(scores[f"{name}/perplexity"]), scores[f"{name}/balance_loss"]
        assert scores[f"{name}/loss"] == pytest.approx(surprise + 0.5 * balance, 1e-5)
    assert 1 < scores["forth/balance_loss"] != scores["back/balance_loss"]


@pytest.mark.slow
def test_on_servers_only_the_chosen_experts_travel_and_the_weights_are_the_same(tmp_path):
    train = {"steps": 4, "batch_tokens": 24, "shards": 2, "schedule": None}
    train["optimizer"] = {"name": "sgd", "learning_rate": 0.1}
    start = run_inline(job_of(train=train | {"steps": 1}, ps={}), str(tmp_path / "start"))
    local = run_inline(job_of(train=train, init_from=start.output), str(tmp_path / "local"))
    pulled, pull = {}, Client.pull

    def counted(client, ids, step, *rest):
        pulled.setdefault(step, []).extend(ids[0].tolist())
        return pull(client, ids, step, *rest)

    with mock.patch.object(Client, "pull", counted):
        job = job_of(train=train, init_from=start.output, ps={"shards": 2})
        remote = run_inline(job, str(tmp_path / "remote"))
    assert_close(weights_of(remote), weights_of(local))
    assert not events_of(remote, "warning")

    # The encoder's experts that learned are exactly those that were pulled.
    before, after = (
        run.wait().load_model().get_layer("encoder_0_experts").kernels_in.embeddings.numpy()
        for run in (start, local)
    )
    in_steps = [pulled[step] for step in range(4)]
    assert set().union(*in_steps) == set(np.flatnonzero((before != after).any(1)))
    assert all(0 < len(ids) == len(set(ids)) < 16 for ids in in_steps)


def test_a_server_that_is_lost_during_a_pull_inside_a_graph_breaks_the_group():
    """Any other error would fail the run, where this one has the workers regroup."""
    layer = mock.Mock()
    on_demand = OnDemand(mock.Mock(layers=[layer], rows=mock.Mock(side_effect=GroupBroken("lost"))))
    (pull,) = layer.pull_with.call_args.args
    with pytest.raises(GroupBroken, match="lost"), on_demand.raising():
        tf.function(pull, autograph=False)(tf.constant([1], tf.int64))
