"""A galaxy lens with flexible light, from its pixels to its draws and its verdict.

Every step has a fixed most of likelihood calls, and so has the whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.observation import Observation
from sbi_lens.imaging.fit import arc_verdict
from sbi_lens.imaging.fit.arc_summary import summarise
from sbi_lens.imaging.fit.candidates import Candidate
from sbi_lens.imaging.fit.field import Field
from sbi_lens.imaging.fit.foreground import likely_centres, prominence
from sbi_lens.imaging.fit.lens_fit import LensFit
from sbi_lens.imaging.fit.mass_prior import MassPrior, for_arcs, perturbers_of
from sbi_lens.imaging.fit.runoff import Finalist, finalists, shortlist
from sbi_lens.imaging.fit.settings import LensSampling, Tolerances
from sbi_lens.imaging.fit.sharpening import Joint, last_model, restarted
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.runtime.random import Random

_ATTEMPTS, _FULL_FITS = 4, 2
# For usual lenses and for large ones: the radius looked at, and the Einstein radii tried.
_USUAL, _LARGE = (3.4, (0.25, 2.3)), (6.5, (1.9, 4.5))
_FINEST_PIXELS = 0.035  # arcsec; the source has no detail that smaller ones would show
_OFF_CENTRE, _OUT_OF_REGISTER = 0.8, 0.15  # arcsec that a lens may usually lie from its place


@dataclass(frozen=True)
class Attempt:
    fields: list[Field]
    finalists: list[Finalist]
    joint: Joint
    fault: str | None

    @property
    def counter_image(self) -> float:
        return arc_verdict.counter_image(self.joint)

    @property
    def rank(self) -> tuple[bool, float]:
        return self.fault is None, self.counter_image**2 - self.joint.strain


def fit_arcs(
    observation: Observation,
    prior: ScenePrior,
    tolerances: Tolerances,
    sampling: LensSampling,
    random: Random,
) -> LensFit:
    """The band that shows the lens galaxy best leads, and the others are registered to it."""
    observation = replace(observation, bands=tuple(map(_not_too_fine, observation.bands)))
    clearest = [prominence(band, _centres(band)[0]) for band in observation.bands]
    bands, stated = observation.led_by(clearest.index(max(clearest))), for_arcs(prior)
    tried = list[Attempt]()
    for centre, (reach, radii) in islice(_places(bands[0], tried), _ATTEMPTS):
        fields = _fields(bands, centre, reach)
        lead = fields[0]
        mass_prior = MassPrior(
            stated, lead.centre, lead.shape, lead.clarity, random.device, perturbers_of(bands)
        )
        chosen = shortlist(fields, mass_prior, radii, observation.theta_e_guess)
        if tried and not _promising(chosen[0][1], tried):
            continue
        found = finalists(fields, chosen[: 1 if tried else None], mass_prior, tolerances.psf_error)
        joint = found[0].fit.shelved()  # a copy, so that the finalist stays light
        if arc_verdict.shows_arcs(joint):
            joint = last_model(restarted(joint, found[0].coarse))
        tried.append(Attempt(fields, found, joint, arc_verdict.fault(joint, found, tolerances)))
        if len(tried) == _FULL_FITS:
            break
    best = max(tried, key=lambda attempt: attempt.rank)
    # A fit that passes by straining, or by leaving the clearest images out, is no better.
    if best.fault or best.joint.strained or best.counter_image < 0.7 * tried[0].counter_image:
        best = tried[0]
    fit = summarise(best.joint, best.fields[0], best.finalists[0], sampling.draws, random)
    return replace(fit, status=best.fault or fit.status)


def _not_too_fine(cutout: Cutout) -> Cutout:
    factor = int(_FINEST_PIXELS / cutout.pixel_scale)
    return cutout.binned(factor) if factor > 1 else cutout


def _promising(candidate: Candidate, tried: list[Attempt]) -> bool:
    """Whether it shows a counter-image about as clearly as any before it."""
    before = max(attempt.finalists[0].start.counter_image for attempt in tried)
    return candidate.inside and candidate.counter_image > max(0.9 * before, 5.0)


def _centres(cutout: Cutout) -> list[complex]:
    return likely_centres(cutout, cutout.centre, _OFF_CENTRE)


def _places(
    lead: Cutout, tried: list[Attempt]
) -> Iterator[tuple[complex, tuple[float, tuple[float, float]]]]:
    """Centres and sizes to try, for as long as the attempts so far leave doubt."""
    first, *others = _centres(lead)
    yield first, _USUAL
    joint = tried[0].joint
    theta_e, radius = joint.scene["theta_e"].item(), (lead.grid - first).abs()
    room = (lead.good & (radius > _USUAL[0] + 0.5)).sum() > 0.1 * lead.good.sum()
    if room and (tried[0].fault or theta_e > _LARGE[1][0]):
        yield first, _LARGE
    # A faint lens among bright arcs is easily taken for a neighbour, and an image for the lens.
    inside = [each.centre for each in joint.bands[0].foreground.neighbours]
    for centre in others + [place for place in inside if abs(place - first) < 0.7 * theta_e]:
        if all(attempt.fault or attempt.joint.troubled for attempt in tried):
            yield centre, _USUAL


def _fields(bands: tuple[Cutout, ...], centre: complex, reach: float) -> list[Field]:
    """Further bands are first registered by their lens's light, where they show it."""
    lead = Field.around(bands[0], centre, reach)
    fields = [lead]
    for band in bands[1:]:
        expected = band.registration.to_band(lead.centre)
        found = likely_centres(band, expected, _OUT_OF_REGISTER)[0]
        seen = prominence(band, found) > 5 and abs(found - expected) < 4 * _OUT_OF_REGISTER
        field = Field.around(band, found if seen else expected, reach)
        fields.append(field.centred_on(lead.centre) if seen else field)
    return fields
