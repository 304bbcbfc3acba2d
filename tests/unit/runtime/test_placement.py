"""Places, on a scheduler that a test steps. `test_autoscaling.py` has the real Ray."""

import pickle
from concurrent.futures import Future

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import ActorLost
from orchestrator.protocols import RoleSpec
from orchestrator.runtime.deferred import DeferredActor
from orchestrator.runtime.placement import Placement


class Group:
    def __init__(self, scheduler, count, preferred=None):
        self.scheduler, self.count, self.preferred, self.placed = scheduler, count, preferred, []
        scheduler.groups.append(self)

    def nodes(self):
        return self.placed

    def remove(self):
        self.scheduler.groups.remove(self)


class Scheduler:
    """Each node holds one actor. As in Ray, a group is placed whole or not at all."""

    def __init__(self, nodes):
        self.nodes, self.draining, self.groups, self.now = list(nodes), set(), [], 0

    def reserve_one(self, bundle, preferred_node=None):
        return Group(self, 1, preferred_node)

    def reserve_together(self, bundle, count, spread):
        return Group(self, count)

    def draining_nodes(self):
        return self.draining

    @property
    def free(self):
        taken = {node for group in self.groups for node in group.placed} | self.draining
        return [node for node in self.nodes if node not in taken]

    @property
    def demand(self):
        return sum(group.count for group in self.groups if not group.placed)

    def schedule(self, shuffle=lambda groups: None):
        self.now += 1
        shuffle(waiting := [group for group in self.groups if not group.placed])
        for group in waiting:
            free = sorted(self.free, key=lambda node: node != group.preferred)
            if len(free) >= group.count:
                group.placed = free[: group.count]


class Job:
    def __init__(self, scheduler, at_start, size=None, is_shared=True):
        self.scheduler, self.role, self.places = scheduler, RoleSpec("worker", at_start), {}
        self.placement = Placement(scheduler, lambda _: {}, is_shared, lambda: scheduler.now)
        for index in range(size or at_start):
            self.launch(index)

    def launch(self, index):
        self.placement.request(self.role, index, lambda place: self.places.update({index: place}))

    def settle(self):
        for _ in range(4):
            self.placement.advance()
            self.scheduler.schedule()
        return self

    def nodes(self):
        return {index: "".join(place.nodes()) for index, place in self.places.items()}


def test_a_job_holds_nothing_until_all_fit_and_its_demand_is_seen_meanwhile():
    job = Job(scheduler := Scheduler("ab"), 3, size=4).settle()
    assert (job.places, scheduler.free, scheduler.demand) == ({}, ["a", "b"], 3)
    scheduler.nodes.append("c")
    assert job.settle().nodes() == {0: "a", 1: "b", 2: "c", 3: ""}
    assert scheduler.demand == 1


@given(st.randoms(use_true_random=True))
def test_of_two_jobs_that_do_not_both_fit_one_starts_and_the_other_holds_nothing(random):
    scheduler = Scheduler("abcd")
    jobs = [Job(scheduler, 3), Job(scheduler, 3)]
    for _ in range(400):
        random.choice(jobs).placement.advance()
        scheduler.schedule(random.shuffle)
    assert sorted(len(job.places) for job in jobs) == [0, 3]
    assert len(scheduler.free) == 1


def test_a_job_that_loses_some_room_in_the_swap_gives_back_the_rest():
    job = Job(scheduler := Scheduler("abc"), 3)
    job.placement.advance()
    scheduler.schedule()
    thief = scheduler.reserve_one({})
    job.settle()
    assert thief.placed and not scheduler.free and not job.places
    job.settle().settle()
    assert len(scheduler.free) == 2 and not job.places
    thief.remove()
    assert len(job.settle().places) == 3


def test_a_first_actor_gives_back_its_place_alone_and_can_have_one_again():
    job = Job(scheduler := Scheduler("abc"), 3).settle()
    job.placement.release(("worker", 1))
    assert scheduler.free == ["b"]
    job.launch(1)
    assert job.settle().nodes() == {0: "a", 1: "b", 2: "c"}


def test_a_job_that_shrinks_while_it_waits_asks_for_less():
    job = Job(Scheduler("ab"), 3).settle()
    job.placement.release(("worker", 2))
    assert job.settle().nodes() == {0: "a", 1: "b"}


def test_relocating_asks_once_and_the_launch_moves_there_though_it_has_no_room_yet():
    job = Job(scheduler := Scheduler("ab"), 2).settle()
    scheduler.draining.add("a")
    for _ in range(2):
        job.placement.relocate(job.role, 0)
    assert scheduler.demand == 1 and len(scheduler.groups) == 3
    job.launch(0)
    assert scheduler.demand == 1 and len(scheduler.groups) == 2
    scheduler.nodes.append("c")
    assert job.settle().nodes() == {0: "c", 1: "b"}


@pytest.mark.parametrize(
    ("nodes", "draining", "wanted"),
    [("a", "", "a"), ("ab", "", "b"), ("ab", "b", "a"), ("abc", "ab", "c")],
)
def test_a_replacement_gets_a_place_that_is_staying_before_any_other_job(nodes, draining, wanted):
    job = Job(scheduler := Scheduler(nodes), 1).settle()
    job.placement.relocate(job.role, 0)
    scheduler.schedule()
    rival = scheduler.reserve_together({}, 1 if nodes == "a" else 9, spread=False)
    scheduler.draining.update(draining)
    job.launch(0)
    scheduler.schedule(list.reverse if nodes == "a" else list.copy)
    assert job.nodes() == {0: wanted}
    assert scheduler.groups.count(rival) == 1 and len(scheduler.groups) == 2


def test_an_actor_that_died_on_a_draining_node_is_replaced_elsewhere():
    job = Job(scheduler := Scheduler("ab"), 1).settle()
    scheduler.draining.add("a")
    assert job.placement.on_draining_nodes([("worker", 0)]) == [("worker", 0)]
    job.launch(0)
    assert job.settle().nodes() == {0: "b"}


def test_release_and_close_leave_nothing_behind():
    job = Job(scheduler := Scheduler("abc"), 2).settle()
    for index in 0, 1:
        job.placement.relocate(job.role, index)
    job.placement.release(("worker", 0))
    assert len(scheduler.groups) == 2
    waiting = Job(scheduler, 9).settle()
    for each in job, waiting:
        each.placement.close()
    assert not scheduler.groups


def test_on_a_private_ray_actors_start_at_once_and_never_move():
    job = Job(scheduler := Scheduler("abc"), 2, is_shared=False)
    places = dict(job.places)
    job.placement.relocate(job.role, 0)
    job.launch(0)
    assert job.places == places and len(places) == len(scheduler.groups) == 2


class Echo:
    def __reduce__(self):
        return str, ("the real handle",)

    def call(self, method, *arguments):
        answer = Future()
        answer.set_exception(ActorLost()) if method == "die" else answer.set_result(arguments)
        return answer


def test_calls_made_before_an_actor_exists_are_answered_by_it_or_fail_with_it():
    actor = DeferredActor()
    early, fatal = actor.call("echo", 1), actor.call("die")
    assert not early.done()
    actor.become(Echo())
    assert early.result(0) == (1,) and isinstance(fatal.exception(0), ActorLost)
    assert pickle.loads(pickle.dumps(actor)) == "the real handle"

    actor = DeferredActor()
    early = actor.call("echo")
    actor.kill()
    assert all(isinstance(call.exception(0), ActorLost) for call in (early, actor.call("echo")))
