"""What a watch finds on real ranks, where the delays are known."""

import launch
import pytest

pytestmark = pytest.mark.xdist_group("watched")


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    launch.torchrun("tests/ranks/watched.py", folder, "counted", ranks=3)
    first, *others = launch.by_rank(folder)
    assert others == [first, first]
    return first


@pytest.mark.parametrize(
    ("scenario", "cause"),
    [
        ("uneven", "batches"),
        ("no sizes", "batches"),
        ("accumulation", "batches"),
        ("accumulation that always synchronises", "batches"),
        ("averaged by hand", "batches"),
        ("a count under a cap", "batches"),
        ("forces", "batches"),
        ("a rank that takes another branch", "batches"),
        ("a loss that waits", "batches"),
        ("a skipped first batch", "batches"),
        ("a skipped first batch without sizes", "batches"),
        ("a skipped first batch and a slow rank", "rank"),
        ("a slow rank", "rank"),
        ("a slow rank without sizes", "rank"),
        ("a slow rank among uneven batches", "rank"),
        ("a slow loader", "loader"),
        ("warming up", None),
        ("healthy", None),
        ("noise", None),
    ],
)
def test_the_waiting_and_its_cause(found, scenario, cause):
    run = found[scenario]
    assert run["waiting"] == pytest.approx(run["truth"], abs=0.02)
    assert run["cause"] == cause
    assert run["slow_ranks"] == ([1] if cause == "rank" else [])
    assert run["loading"] == pytest.approx(0.5 if cause == "loader" else 0, abs=0.02)
    assert len(run["text"].splitlines()) <= 10


def test_the_words(found):
    assert "because rank 1 is slow" in found["a slow rank"]["text"].splitlines()[0]
    assert "cannot be told from noise" in found["no sizes"]["text"]
    assert "no cause is found" in found["noise"]["text"].splitlines()[0]
    assert "Plan with max_total=120, cost=" in found["quadratic under a cap"]["text"]
    assert "about the same time" in found["a slow rank"]["text"]
    assert "global_batch_size=24" in found["accumulation"]["text"]


def test_noise_is_told_from_a_cause(found):
    assert found["noise"]["noise"] == pytest.approx(found["noise"]["truth"], abs=0.02)
    assert found["noise"]["truth"] > 0.15 and found["uneven"]["noise"] < 0.02


@pytest.mark.parametrize("scenario", ["noise", "the wrong size"])
def test_a_bad_fit_is_not_offered(found, scenario):
    assert found[scenario]["cost"] is found[scenario]["gain"] is None
    assert "is bad" in found[scenario]["text"]


def test_times_stay_with_their_batches_after_a_skipped_one(found):
    assert found["a skipped first batch"]["cost"]["size"] == pytest.approx(2e-4, rel=0.05)


@pytest.mark.parametrize(
    "scenario",
    [
        "a forward pass that waits",
        "two wrappers and a skipped first batch",
        "the first of two wrappers",
        "the last of two wrappers",
    ],
)
def test_no_cause_is_claimed_where_own_time_holds_waiting(found, scenario):
    run = found[scenario]
    assert run["waiting"] is run["cause"] is run["cost"] is None
    assert "cannot be told from its waiting" in run["text"]


@pytest.mark.parametrize(
    ("scenario", "term", "seconds"),
    [
        ("quadratic", "size^2", 5e-6),
        ("quadratic under a cap", "size^2", 5e-6),
        ("edges", "edges", 5e-6),
        ("edges under a cap", "edges", 5e-6),
        ("padded", "size", 1e-4),
    ],
)
def test_a_second_run_gains_what_was_predicted(found, scenario, term, seconds):
    run = found[scenario]
    assert run["cost"][term] == pytest.approx(seconds, rel=0.05)
    assert run["waiting"] > 0.15 and run["second"]["truth"] < 0.05
    assert run["predicted_waiting"] == pytest.approx(run["second"]["truth"], abs=0.03)
    assert run["gain"] == pytest.approx(run["gained"], abs=0.05)


@pytest.mark.slow
def test_ddps_real_waits_are_left_out(tmp_path):
    """A busy machine adds to the delays, so this only asks for most of the true waiting."""
    launch.torchrun("tests/ranks/watched.py", tmp_path, "real", "a slow rank among uneven batches")
    ((run,), _) = (results.values() for results in launch.by_rank(tmp_path))
    assert run["waiting"] > 0.6 * run["truth"] > 0.1
