import pytest

from paged_quant.aimdo import LockBudget
from paged_quant.aimdo.backends import machine

GIB = 1 << 30
VERSION_2 = {"memory.max": 8 * GIB, "memory.current": 7 * GIB, "memory.stat": f"file {5 * GIB}\nshmem {GIB}"}
VERSION_1 = {
    "memory.limit_in_bytes": 8 * GIB,
    "memory.usage_in_bytes": 7 * GIB,
    "memory.stat": f"cache 1\ntotal_cache {5 * GIB}\ntotal_shmem {GIB}",
}


@pytest.mark.parametrize(
    ("membership", "folders", "expected"),
    [
        ("0::/", {"": VERSION_2}, (5 * GIB, 8 * GIB)),
        ("0::/", {"": {**VERSION_2, "memory.max": "max"}}, None),
        (
            "0::/slice/job",
            {"slice": VERSION_2, "slice/job": {**VERSION_2, "memory.max": "max"}},
            (5 * GIB, 8 * GIB),
        ),
        ("0::/job", {"": {**VERSION_2, "memory.max": 64 * GIB}, "job": VERSION_2}, (5 * GIB, 8 * GIB)),
        ("5:cpu:/x\n4:memory:/docker/seen-from-outside", {"memory": VERSION_1}, (5 * GIB, 8 * GIB)),
        ("4:memory:/job", {"memory/job": VERSION_1}, (5 * GIB, 8 * GIB)),
        (None, {}, None),
    ],
)
def test_the_tightest_container_limit_counts_and_only_reclaimable_cache_is_available(
    tmp_path, membership, folders, expected
):
    for folder, files in folders.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(f"{text}\n")
    if membership:
        (tmp_path / "membership").write_text(membership)
    assert machine.container_ram(tmp_path, tmp_path / "membership") == expected


def test_the_lock_budget_stays_inside_the_container(monkeypatch):
    monkeypatch.setattr(machine, "container_ram", lambda: (GIB, 2 * GIB))
    budget = LockBudget()
    assert 0 < budget.limit() < 2 * GIB
    assert budget.room() == 0, "too little is free to lock any"


def test_a_budget_is_bounded_by_its_limit_and_by_the_free_ram(monkeypatch):
    monkeypatch.setattr(machine, "system_ram", lambda: (10 * GIB, 64 * GIB))
    tight, loose = LockBudget(4 * GIB), LockBudget(32 * GIB)
    for budget in (tight, loose):
        budget.charge(3 * GIB)
    assert (tight.room(), loose.room(), LockBudget(0).room()) == (GIB, 5 * GIB, 0)


def test_a_pinned_copy_is_counted_once(monkeypatch):
    budget = LockBudget(32 * GIB)
    monkeypatch.setattr(machine, "system_ram", lambda: (10 * GIB - budget.copied, 64 * GIB))
    budget.charge(3 * GIB)
    promised = budget.room()
    budget.copied += 3 * GIB
    assert promised == budget.room() == 5 * GIB
