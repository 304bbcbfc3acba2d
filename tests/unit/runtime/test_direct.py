"""A worker's own connection to a parameter server."""

from dataclasses import replace

import numpy as np
import pytest

from orchestrator.channel import Server
from orchestrator.errors import ActorLost, JobError
from orchestrator.runtime import direct


def test_calls_arrive_in_order_with_their_arrays():
    seen = []

    def call(method, array):
        seen.append(method)
        return 2 * array

    actor, rows = direct.DirectActor(direct.serve("127.0.0.1", call)), np.arange(100_000)
    calls = [actor.call(str(number), rows + number) for number in range(20)]
    for number, each in enumerate(calls):
        np.testing.assert_array_equal(each.result(30), 2 * (rows + number))
    assert seen == list(map(str, range(20)))


def test_an_error_is_raised_in_the_caller_and_the_connection_lasts():
    answers = {"bad": JobError("id 9 is past the table."), "good": 1}
    actor = direct.DirectActor(direct.serve("127.0.0.1", answers.get))
    with pytest.raises(JobError, match="id 9"):
        actor.call("bad").result(30)
    assert actor.call("good").result(30) == 1


def test_a_caller_without_the_key_reaches_nothing():
    seen = []
    endpoint = replace(direct.serve("127.0.0.1", seen.append), key=b"another")
    with pytest.raises(ActorLost, match="did not prove its key"):
        direct.DirectActor(endpoint).call("pull").result(30)
    assert not seen


def test_a_server_that_dies_during_a_call_is_reported_as_lost():
    server = Server("127.0.0.1", b"key", lambda channel: channel.receive())
    with pytest.raises(ActorLost, match=str(server.endpoint.port)):
        direct.DirectActor(server.endpoint).call("pull").result(30)
    server.close()
