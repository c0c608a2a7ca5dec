import pytest
from hypothesis import given
from hypothesis import strategies as st

from plugin.model.gpu import NVSWITCH
from plugin.model.topology import choose_replicas, closeness, closest_group
from tests.support.offers import card

FIRST = card(0, path=("root", "port", "switch", "down0"))
PARENTS = {f"{gpu}{n}": gpu for gpu in "abc" for n in range(3)}


def same_letter(a, b):
    return 100 if a[0] == b[0] else 10


def test_closeness_falls_with_distance():
    far = card(1, path=("root2", "port2"), numa=1)
    scores = [
        closeness(FIRST, {NVSWITCH: 18}, far, {NVSWITCH: 18}),
        closeness(FIRST, {far.address: 1}, far, {FIRST.address: 1}),
        closeness(FIRST, {}, card(1, path=("root", "port", "switch", "down1")), {}),
        closeness(FIRST, {}, card(1, path=("root", "port", "switch", "down1", "up", "down")), {}),
        closeness(FIRST, {}, card(1, path=("root", "port2")), {}),
        closeness(FIRST, {}, card(1, path=("root2", "port2")), {}),
        closeness(FIRST, {NVSWITCH: 18, "0000:09:00.0": 4}, far, {}),
    ]
    assert scores == [1810, 110, 50, 40, 30, 20, 10]


@pytest.mark.parametrize(
    ("available", "required", "size", "expected"),
    [
        ("a1 b0 b1", "", 2, "b0 b1"),
        ("a0 a1 b0 b1", "b1", 2, "b0 b1"),
        ("a0 a1 b1", "", 1, "b1"),  # The pair is left for a pod that needs one.
        ("a0 a1 a2 a3 b0 b1", "", 2, "b0 b1"),
        ("a0", "", 2, "a0"),
    ],
)
def test_the_closest_group_is_chosen(available, required, size, expected):
    chosen = closest_group(available.split(), required.split(), size, same_letter)
    assert sorted(chosen) == expected.split()


def test_a_node_with_too_many_groups_to_try_still_gets_a_close_one():
    available = [f"{island}{n}" for n in range(8) for island in "abcd"]
    chosen = closest_group(available, [], 8, same_letter)
    assert len(set(chosen)) == 8
    assert len({name[0] for name in chosen}) == 1


@pytest.mark.parametrize(
    ("packed", "size", "expected"), [(False, 1, "c"), (False, 3, "bcc"), (True, 3, "abb")]
)
def test_replicas_come_from_the_idlest_gpu_or_the_busiest(packed, size, expected):
    available = PARENTS.keys() - {"a0", "a1", "b0"}
    chosen = choose_replicas(PARENTS, available, [], size, packed=packed)
    assert "".join(sorted(PARENTS[name] for name in chosen)) == expected


@given(st.lists(st.sampled_from(list(PARENTS)), unique=True), st.booleans(), st.data())
def test_every_choice_is_one_that_the_kubelet_can_take(available, packed, data):
    size = data.draw(st.integers(0, len(available)))
    required = available[: data.draw(st.integers(0, size))]
    for chosen in (
        closest_group(available, required, size, same_letter),
        choose_replicas(PARENTS, available, required, size, packed=packed),
    ):
        assert len(chosen) == len(set(chosen)) == size
        assert set(required) <= set(chosen) <= set(available)
