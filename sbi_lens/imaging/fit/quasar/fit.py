"""A lensed quasar with flexible light, from its pixels to its draws and its verdict."""

from collections.abc import Callable
from dataclasses import replace

import torch

from sbi_lens.imaging.data.cutout import Cutout, Unfit
from sbi_lens.imaging.data.defects import saturated
from sbi_lens.imaging.fit import verdict
from sbi_lens.imaging.fit.arc_summary import described
from sbi_lens.imaging.fit.delays import Delays
from sbi_lens.imaging.fit.field import Field
from sbi_lens.imaging.fit.lens_fit import LensFit
from sbi_lens.imaging.fit.mass_prior import for_quasars
from sbi_lens.imaging.fit.modelling_error import unweighed_error
from sbi_lens.imaging.fit.quasar.configuration import find_configuration
from sbi_lens.imaging.fit.quasar.errors import MassPosterior
from sbi_lens.imaging.fit.quasar.first_model import first_model
from sbi_lens.imaging.fit.quasar.simple_light import looks_simple, serves_as_well
from sbi_lens.imaging.fit.quasar.stages import best_model
from sbi_lens.imaging.fit.quasar.ties import Ties
from sbi_lens.imaging.fit.quasar.verdict import fault
from sbi_lens.imaging.fit.settings import LensSampling, Tolerances
from sbi_lens.imaging.fit.sharpening import Joint
from sbi_lens.imaging.model.scene import as_columns
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.importance import sample_near
from sbi_lens.inference.results import OK
from sbi_lens.runtime.columns import Columns, n_rows, take
from sbi_lens.runtime.random import Random


def fit_quasar(
    bands: tuple[Cutout, ...],
    prior: ScenePrior,
    tolerances: Tolerances,
    sampling: LensSampling,
    random: Random,
    sersic_fit: Callable[[Cutout], LensFit],
) -> LensFit:
    """The first band leads: its images are tied to the lens, and to the delays."""
    bands = tuple(
        replace(band, quasar=True).keeping(band.good & ~saturated(band)) for band in bands
    )
    try:
        found = find_configuration(bands[0])
    except Unfit as reason:
        return LensFit.of_data(str(reason), bands[0])
    field, joint = first_model(bands, found, for_quasars(prior), tolerances)
    joint = best_model(joint, tolerances.astrometry)
    fit = _summarised(joint, field, tolerances, sampling, random)
    if fit.status == OK and looks_simple(joint):
        simple = sersic_fit(bands[0])
        return simple if serves_as_well(simple, fit) else fit
    return fit


def _summarised(
    joint: Joint, field: Field, tolerances: Tolerances, sampling: LensSampling, random: Random
) -> LensFit:
    """Adds the delays, and samples. A lens that fails keeps the Gaussian at its mode."""
    assert joint.ties
    cutout = joint.bands[0].cutout
    posterior = replace(MassPosterior.of(joint), ties=joint.ties.widened_for(joint.scene))
    space = posterior.space
    mode = posterior.mode_from(space.points(joint.scene)[0])
    normal = random.normal(sampling.draws, len(mode.point)).double()
    points, diagnostics, status = mode.point + normal @ mode.axes.T, {}, OK
    try:
        verdict.stop_at(
            fault(joint, tolerances)
            or verdict.prior_fault(
                joint.prior.stated, space.scenes(mode.point[None]), space.scenes(points)
            )
        )
        if delays := Delays.tie(cutout, joint.ties.positions[0]):
            posterior, untimed = replace(posterior, delays=delays), mode
            mode = posterior.mode_from(mode.point)
            verdict.stop_at(verdict.delay_fault(untimed, mode))
        wanted = sampling.effective_draws
        drawn = sample_near(posterior, mode, wanted, sampling.draws, sampling.max_renders, random)
        diagnostics = drawn.diagnostics
        verdict.stop_at(verdict.sampling_fault(drawn.effective, wanted))
        points = drawn.points
    except Unfit as reason:
        status = str(reason)

    ties, draws = posterior.ties, space.scenes(points)
    if posterior.delays:
        draws |= posterior.delays.distance(ties.fermat_potentials(draws))
    if "theta_e" in space.names:
        draws["theta_e"] = draws["theta_e"] + unweighed_error(joint) * random.normal(len(points))
    order = ties.fermat_potentials(joint.scene)[0].argsort()
    best, draws = (each | _images(ties, each, cutout, order) for each in (joint.scene, draws))
    fit = described(joint, field, best, draws, random)
    return replace(fit, status=status, diagnostics=fit.diagnostics | diagnostics)


def _images(ties: Ties, scenes: Columns, cutout: Cutout, order: torch.Tensor) -> Columns:
    """As measured, and the quasar's magnitude as they and each scene give it."""
    magnitudes = cutout.zero_point - 2.5 * ties.fluxes.log10()
    unlensed = magnitudes + 2.5 * ties.magnifications(scenes).log10()
    measured = as_columns("image", ties.positions[:, order]) | {"image_mag": magnitudes[:, order]}
    return take(measured, order.new_zeros(n_rows(scenes))) | {"quasar_mag": unlensed.mean(1)}
