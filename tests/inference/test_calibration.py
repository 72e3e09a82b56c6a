import numpy as np
import pytest

from sbi_lens.inference.calibration import Trials
from sbi_lens.runtime.random import Random


def summary(width=1.0, shift=0.0, correlation=0.9, surveys=300):
    """The right posterior is a correlated unit normal about a noisy measurement."""
    generator = np.random.default_rng(1)

    def normal(rho, *shape):
        return generator.multivariate_normal(np.zeros(3), rho + (1 - rho) * np.eye(3), shape)

    measured = 50 * normal(0, surveys)
    truths = measured + normal(0.9, surveys)
    draws = measured[:, None] + width * normal(correlation, surveys, 100) + [shift, 0, 0]
    named = (dict(zip("abc", np.moveaxis(x, -1, 0), strict=True)) for x in (truths, draws))
    return Trials.from_draws(*named, Random(0, "test")).summary()


def test_right_posteriors_pass():
    found = summary()
    assert found["faults"] == []
    assert found["tarp_p"] > 0.01
    # Three parameters this alike are worth little more than one.
    assert found["coverage"]["68%"]["error"] > 1.25 * np.sqrt(0.68 * 0.32 / 900)


@pytest.mark.parametrize(("width", "sign"), [(1.4, 1), (0.7, -1)])
def test_posteriors_too_wide_or_too_narrow_fail(width, sign):
    found = summary(width=width)
    assert sign * found["coverage"]["68%"]["standard_errors"] > 3
    assert len(found["faults"]) >= 4
    assert found["tarp_p"] < 0.05


def test_a_shift_is_measured_and_pinned_on_its_parameter():
    found = summary(shift=0.5)
    assert [fault for fault in found["faults"] if "ranks" in fault] == [
        "the ranks of a are not uniform"
    ]
    shifted = found["parameters"]["a"]
    assert shifted["bias"] == pytest.approx(0.5, abs=3 * shifted["bias_err"])
    assert shifted["bias_err"] == pytest.approx(1 / np.sqrt(300), rel=0.15)


def test_tarp_sees_a_wrong_correlation_that_single_ranks_miss():
    found = summary(correlation=0.0, surveys=2000)
    assert min(parameter["rank_p"] for parameter in found["parameters"].values()) > 0.001
    assert found["tarp_p"] < 0.001
