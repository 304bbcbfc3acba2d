"""Comparing the marks of a run and of its replay."""

from orchestrator.runs.trail import METRICS, MODEL, STATE, WEIGHTS, Comparison, Trail


def trail_of(*events, steps=9, **plan):
    trail = Trail()
    for event in {"event": "plan", "steps": steps, **plan}, *events:
        trail.add(event)
    return trail


def log(step, checksums, digest="w", loss=1.0):
    fields = {"checksums": checksums, "digest": digest, "metrics": {"loss": loss}}
    return {"event": "step", "step": step, **fields}


def test_the_first_difference_is_found_between_two_logs():
    run = trail_of(log(3, "aaaabbbbcccc"), log(6, "ddddeeeeffff"))
    replay = trail_of(log(3, "aaaabbbbcccc"), log(6, "dddd0000ffff", digest="other"))
    assert run.compare(replay, range(1, 7)) == Comparison(4, 3, (5, METRICS))
    assert run.compare(replay, range(1, 5)) == Comparison(4, 3)
    assert run.compare(replay, range(6, 7)).differs == (6, WEIGHTS)


def test_a_worker_that_joined_late_has_the_last_checksums_and_a_round_has_one():
    run = trail_of(log(30, "cccc"), pace={"steps": 10})
    replay = trail_of(log(30, "aaaabbbbcccc"), pace={"steps": 10})
    assert not run.compare(replay, range(1, 31)).differs
    assert replay.steps_with(METRICS) == [10, 20, 30]


def test_steps_that_were_rolled_back_count_for_nothing():
    saved = {"event": "checkpoint", "step": 6, "digest": "spoiled"}
    run = trail_of(log(3, "aaaa"), log(6, "0000"), saved, {"event": "rollback", "step": 3})
    assert run.steps_with(METRICS) == [3] and not run.steps_with(STATE)


def test_the_mean_after_an_earlier_end_is_not_compared():
    longer = {"event": "plan", "steps": 9}
    run = trail_of(log(2, "aaaabbbb"), longer, log(3, "cccc", loss=5.0), steps=2)
    replay = trail_of(log(3, "aaaabbbbcccc", loss=2.0))
    assert run.compare(replay, range(1, 4)) == Comparison(3, 3)


def test_a_replay_goes_on_until_its_checkpoint_is_written():
    saved = {"event": "checkpoint", "step": 2, "digest": "s"}
    run, replay = trail_of(saved, log(3, "aaaabbbbcccc")), trail_of(log(3, "aaaabbbbcccc"))
    assert not replay.covers(run, range(1, 4))
    replay.add(saved)
    assert replay.covers(run, range(1, 4))


def test_the_model_counts_at_the_step_that_the_run_last_ended_by_itself():
    def end(step, *before):
        exported = {"event": "export", "step": 1, "weights_sha256": "of the best step"}
        return *before, exported, {"event": "state", "state": "succeeded", "step": step}

    resumed = {"event": "state", "state": "pending", "submitted": True}
    assert trail_of(*end(3), resumed, *end(5)).steps_with(MODEL) == [5]
    assert not trail_of(*end(3), resumed).steps_with(MODEL)
    assert not trail_of(*end(3, {"event": "out_of_time"})).steps_with(MODEL)
