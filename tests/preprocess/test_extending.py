"""`--extend` over many days: counts that add up, and ids that are evicted and reused."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from ctrforge import DataError
from preprocess import Categorify, Workflow, memory, preprocess
from preprocess.readers import partitions
from preprocess.vocabulary import counting, pending, vocabulary
from tests.support.helpers import ROOT

SAMPLES = ROOT / "tests/data/formats"


def rows_of(words):
    return pd.DataFrame({"word": list(words), "y": np.arange(len(words)) % 2})


def extend_daily(folder, days, operator, **first):
    """Fits on the first day's words with the flags `first`, extends on the others, and yields each result."""
    recipe = {"workflow": Workflow("word" >> operator, label="y"), **first}
    for number, words in enumerate(days):
        result = preprocess(train=rows_of(words), output=folder / str(number), shuffle=False, **recipe)
        recipe = {"workflow": result["workflow"], "extend": True}
        yield result


def words_of(result):
    return pq.read_table(f"{result['workflow']}/categories/0.word.parquet")["value"].to_pylist()


def pending_of(result):
    file = Path(result["workflow"], "history/0.pending.parquet")
    table = pq.read_table(file).to_pydict() if file.exists() else {"value": [], "count": []}
    return dict(zip(table["value"], table["count"], strict=True))


def drifting_days(count, rows=300):
    """Each day's words. Most words vanish after some days, and a few return."""
    random = np.random.default_rng(0)
    return [[f"é{(15 * day + n) % 130}" for n in random.geometric(0.04, rows)] for day in range(count)]


def by_the_manual(days, threshold, capacity, evict_after):
    """Yields each day's vocabulary and pending counts, from the documented rules and plain dicts."""
    words, counts, last_seen = [], Counter(), {}
    for day, rows in enumerate(days):
        counts.update(word for word in rows if word not in words)
        last_seen.update(dict.fromkeys(rows, day))
        idle = {word for word, seen in last_seen.items() if evict_after and day - seen >= evict_after}
        counts = Counter({word: count for word, count in counts.items() if word not in idle})
        free = sorted((n for n, word in enumerate(words) if word in idle), key=lambda n: last_seen[words[n]])
        passing = sorted((w for w in counts if counts[w] >= threshold), key=lambda w: (-counts[w], w))
        passing = passing[: len(free) + capacity - len(words)]
        for position, word in zip(sorted(free[: len(passing)]), passing, strict=False):
            words[position] = word
        words += passing[len(free) :]
        for word in passing:
            del counts[word]
            last_seen[word] = day
        yield list(words), dict(counts)


@pytest.mark.parametrize(
    ("max_size", "evict_after", "on_disk"),
    [
        (0, 0, False),
        (0, 2, False),
        (45, 1, False),
        pytest.param(0, 2, True, marks=pytest.mark.slow),
        pytest.param(45, 1, True, marks=pytest.mark.slow),
    ],
)
def test_ids_and_counts_follow_the_manual(max_size, evict_after, on_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "ROWS_PER_CHUNK", 7)
    spills, real = [], counting.ValueCounts.spill
    monkeypatch.setattr(counting.ValueCounts, "spill", lambda self: spills.append(real(self)))
    if on_disk:
        monkeypatch.setattr(partitions, "_BLOCK_ROWS", 100)
        monkeypatch.setattr(memory.Budget, "of", lambda *_: memory.Budget(1, 2500, 200 << 20, 1000))
    days = drifting_days(10)
    operator = Categorify(freq_threshold=4, max_size=max_size, num_buckets=3)
    found = extend_daily(tmp_path, days, operator, evict_after=evict_after)
    expected = by_the_manual(days, 4, max_size - 5 if max_size else 1000, evict_after)
    before, evictions = [], 0
    for rows, result, (words, counts) in zip(days, found, expected, strict=True):
        assert (words_of(result), pending_of(result)) == (words, counts)
        ids = pq.read_table(f"{result['train']}/part_0.parquet")["word"].to_pylist()
        assert [words[n - 5] if n >= 5 else None for n in ids] == [w if w in words else None for w in rows]
        assert result.get("evicted", 0) == len(set(before) - set(words))
        before, evictions = words, evictions + result.get("evicted", 0)
    assert (evictions > 20, len(spills) > 20) == (evict_after > 0, on_disk)


def test_days_added_one_by_one_give_the_values_of_one_fit(tmp_path):
    days = drifting_days(5)
    *_, last = extend_daily(tmp_path, days, Categorify(freq_threshold=9))
    frequent = {word for word, count in Counter(np.concatenate(days)).items() if count >= 9}
    assert set(words_of(last)) == frequent
    *_, forgetful = extend_daily(tmp_path, days, Categorify(freq_threshold=9), max_pending=0)
    daily = {word for day in days for word, count in Counter(day).items() if count >= 9}
    assert set(words_of(forgetful)) == daily < frequent
    assert not (tmp_path / "4/workflow/history").exists()


def test_the_highest_counts_are_kept_until_newer_values_displace_them(tmp_path):
    noise = [[f"once{day}-{n}" for n in range(50)] for day in range(7)]
    days = [[*"aaaaabbbbb", *noise[0]], *(["c", "c", *words] for words in noise[1:])]
    results = list(extend_daily(tmp_path, days, Categorify(freq_threshold=12), max_pending=4))
    assert [len(pending_of(result)) for result in results] == [4] * 7
    assert pending_of(results[2]).items() >= {"a": 5, "b": 5, "c": 4}.items()
    assert not pending_of(results[5]).keys() & {"a", "b"}
    assert [words_of(result) for result in results[5:]] == [[], ["c"]]


@pytest.mark.parametrize("hashes_collide", [False, True])
def test_the_order_of_rows_does_not_decide_which_counts_are_kept(hashes_collide, tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "ROWS_PER_CHUNK", 7)
    if hashes_collide:
        real = pending.text_hashes
        monkeypatch.setattr(pending, "text_hashes", lambda values: real(values) % 8)
    words = [str(n) for n in range(1000, 1200)]
    kept = [
        list(pending_of(*extend_daily(tmp_path, [day], Categorify(freq_threshold=2), max_pending=30)))
        for day in (words, words[::-1])
    ]
    assert kept[0] == kept[1]
    assert min(kept[0]) < "1100" < max(kept[0])


def test_eviction_starts_counting_when_it_is_turned_on_and_can_be_turned_off(tmp_path):
    *_, result = extend_daily(tmp_path, ["ab", "cd", "cd"], Categorify())
    found = []
    for words, flags in [("ce", {"evict_after": 2}), ("cf", {}), ("gh", {"evict_after": 0})]:
        result = preprocess(
            train=rows_of(words), workflow=tmp_path / "2", extend=True, output=tmp_path / "2", **flags
        )
        found.append("".join(words_of(result)))
    assert found == ["abcde", "fbcde", "fbcdegh"]
    reused = pq.read_table(f"{result['train']}/_reused_ids").to_pylist()
    assert reused == [{"column": "word", "id": 3, "reused_at": 4}]


def test_applying_a_workflow_keeps_its_history_and_counts_nothing(tmp_path):
    *_, last = extend_daily(tmp_path, ["aab", "ccb"], Categorify(freq_threshold=2), evict_after=1)
    preprocess(train=rows_of("zzy"), workflow=last["workflow"], output=tmp_path / "applied")
    stored, copy = (
        json.loads((tmp_path / n / "workflow/workflow.json").read_text()) for n in ("1", "applied")
    )
    assert copy == stored
    assert stored.keys() >= {"history", "lineage", "retention"}


def test_a_workflow_of_the_first_release_extends(tmp_path):
    rows = pd.read_csv(SAMPLES / "raw.csv")
    workflow, sizes = SAMPLES / "v1/workflow", []
    for day in ([*rows.site], ["new", *rows.site[1:]], ["new", *rows.site[1:]], ["newer"] * len(rows)):
        flags = {"extend": True, "freq_threshold": 2, "evict_after": 1, "output": tmp_path}
        result = preprocess(train=rows.assign(site=day), workflow=workflow, **flags)
        workflow = result["workflow"]
        sizes.append(result["columns"]["site"]["cardinality"])
    assert np.diff(sizes).tolist() == [0, 1, 0]


def test_a_stored_history_goes_on(tmp_path):
    """The sample was fitted on `aabbx` and extended by `ccbxy`, with threshold 2 and --evict_after 1."""
    result = preprocess(train=rows_of("ybzz"), workflow=SAMPLES / "evicting", extend=True, output=tmp_path)
    assert words_of(result) == ["y", "b", "z"]


def test_a_damaged_history_is_refused(tmp_path):
    workflow = shutil.copytree(SAMPLES / "evicting/workflow", tmp_path / "workflow")
    (workflow / "history/0.pending.parquet").write_text("")
    with pytest.raises(DataError, match=r"0\.pending\.parquet is damaged"):
        preprocess(train=rows_of("ab"), workflow=workflow, extend=True, output=tmp_path / "next")


@pytest.mark.parametrize("flag", ["--evict_after", "--max_pending"])
def test_mistakes_are_named(cli, flag, tmp_path):
    command = ["preprocess", "--train", SAMPLES / "raw.csv", "--output", tmp_path]
    command += ["--workflow", SAMPLES / "v1/workflow", flag]
    cli(*command, 3).refused(flag, "already fitted")
    cli(*command, -1, "--extend").refused(flag, "0")
