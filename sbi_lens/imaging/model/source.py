"""A source of any shape: Gaussians on nested grids, in a frame that moves with the arcs."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from sbi_lens.imaging.model.light import Sight, SmoothHost, Source
from sbi_lens.physics.light.gaussians import along_axis, scattered
from sbi_lens.physics.mass.power_law import per_row
from sbi_lens.runtime.columns import batch_rows

_SPACING = 1.8  # widths, between the Gaussians of one grid: their sum is then flat to 0.5%
_WIDEST, _WIDEST_FOUND = 0.55, 0.12  # arcsec; wider light that no source led to is the lens's
_SIGNIFICANT = 3.0  # sigma, for light that the last source lacked to count
_LEAST_VISIBLE = 0.25  # signal to noise of a Gaussian at its prior's width
_FIRST_STRENGTH, _TUNINGS = 0.4, 2


@dataclass(frozen=True)
class Frame:
    """Shifts and stretches the source plane so that the arcs' rays keep their mean and covariance.

    A change of slope mostly rescales the source. Were the grid fixed, its prior would so favour
    the slope that it was laid for.
    """

    weights: Tensor  # of the rays, summing to 1
    moments: Tensor  # (5,): the means of x and y, then the Cholesky factor of their covariance

    @classmethod
    def around(cls, sight: Sight, weights: Tensor) -> "Frame":
        weights = weights.flatten() / weights.sum()
        return cls(weights, _moments(weights, *sight.source_plane)[:, 0])

    def places(self, sight: Sight, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """From (scenes, ...) positions in the source plane. The arcs' mean lies at 0."""
        mean_x, mean_y, xx, yx, yy = (
            per_row(values, x) for values in _moments(self.weights, *sight.source_plane)
        )
        u = (x - mean_x) / xx
        v = (y - mean_y - yx * u) / yy
        return self.moments[2] * u, self.moments[3] * u + self.moments[4] * v

    def undone(self, sight: Sight, places: Tensor) -> tuple[Tensor, float, complex]:
        """For one scene: where complex places of the frame lie in the source plane, and the
        radius and the ellipticity there of a unit circle."""
        now = _moments(self.weights, *sight.source_plane)[:, 0]
        after, before = (m[[2, 0, 3, 4]].reshape(2, 2).tril() for m in (now, self.moments))
        back = after @ before.inverse()
        (xx, xy), (_, yy), area = *(back @ back.T).tolist(), float(back.det())
        moved = torch.view_as_complex(torch.view_as_real(places) @ back.T + now[:2])
        return moved, area**0.5, complex(xx - yy, 2 * xy) / (xx + yy + 2 * area)


def _moments(weights: Tensor, x: Tensor, y: Tensor) -> Tensor:
    x, y = x.flatten(1), y.flatten(1)
    mean_x, mean_y = x @ weights, y @ weights
    x, y = x - mean_x[:, None], y - mean_y[:, None]
    xx = ((x * x) @ weights + 1e-6).sqrt()
    yx = (x * y) @ weights / xx
    return torch.stack([mean_x, mean_y, xx, yx, ((y * y) @ weights + 1e-6 - yx**2).sqrt()])


@dataclass(frozen=True)
class FlexibleSource(Source):
    """For one scene at a time. Each Gaussian's prior is `strengths[level] * envelope` wide."""

    frame: Frame
    centres: Tensor  # complex, in the frame
    widths: Tensor
    levels: Tensor  # which grid each is on, from the finest
    envelope: Tensor  # the brightness to expect there
    strengths: Tensor

    @classmethod
    def laid(
        cls,
        sight: Sight,
        brightness: Tensor,
        excess: Tensor,
        precision: Tensor,
        finest: float,
        most: int,
        strengths: Tensor | None = None,
    ) -> "FlexibleSource":
        """The Gaussians that the data can best see, around a first guess at the source.

        On each of the camera's rays, `brightness` is that guess, `excess` what it left of the
        data, and `precision` the inverse variance of either.
        """
        brightness, excess, precision = (t.flatten() for t in (brightness, excess, precision))
        seen = brightness.clamp(min=0) * precision.sqrt()
        frame = Frame.around(sight, (seen**2 / (seen + 3)) * (seen > 0.05 * seen.max()))
        x, y = (t.flatten() for t in frame.places(sight, *sight.source_plane))
        mean = torch.complex(*frame.moments[:2])
        theta_e, blur = sight.scene["theta_e"].item(), sight.camera.blur
        reach = 0.6 * theta_e + 0.6
        near = (torch.maximum(x.abs(), y.abs()) < reach + 0.3) & (precision > 0)
        rays = torch.stack([x, y, brightness, excess, precision])[:, near]
        widths = [finest * 2**n for n in range(8) if n < 2 or finest * 2**n < _WIDEST]
        if strengths is None or len(strengths) != len(widths):
            strengths = x.new_full((len(widths),), _FIRST_STRENGTH)
        grids = []
        for level, width in enumerate(widths):
            count = round(reach / (_SPACING * width))
            nodes = _SPACING * width * torch.arange(-count, count + 1).to(x)
            parts = rays.split(batch_rows(x.device) // 4, 1)
            sums = torch.stack([_overlaps(part, nodes, width) for part in parts]).sum(0)
            cover, information = sums[:2] + 1e-20
            known, match = sums[2] / cover, sums[3] / information.sqrt()
            centres = nodes + 1j * nodes[:, None]
            # Light with one image needs no lens to explain it, and is left to the neighbours.
            found = (match - _SIGNIFICANT).clamp(min=0) / information.sqrt()
            found *= ((centres + mean).abs() < 0.7 * theta_e) & (width < _WIDEST_FOUND)
            envelope = _spread(known.clamp(min=0) + found)
            sharpness = width**2 / (width**2 + blur**2)
            visible = strengths[level] * envelope * (information * sharpness**0.75).sqrt()
            columns = [centres, 0 * envelope + width, (0 * envelope).long() + level, envelope]
            grids.append([t.flatten() for t in (*columns, visible)])
        *columns, visible = (torch.cat(column) for column in zip(*grids, strict=True))
        kept = visible.topk(min(max(int((visible > _LEAST_VISIBLE).sum()), 12), most)).indices
        centres, sizes, levels, envelope = (column[kept] for column in columns)
        return cls(frame, centres, sizes, levels, envelope, strengths)

    @property
    def peaks(self) -> Tensor:
        return self.strengths[self.levels] * self.envelope

    def at(self, sight: Sight, x: Tensor, y: Tensor) -> Tensor:
        u, v = self.frame.places(sight, x, y)
        values = scattered(u.flatten(), v.flatten(), self.centres, self.widths, self.peaks)
        return values.unflatten(1, x.shape[1:])[None]

    def changes(self, sight: Sight, nudged: Sight, basis: Tensor, amplitudes: Tensor) -> Tensor:
        (along_x, along_y), (shift_x, shift_y) = (
            self.gradients(sight, basis, amplitudes),
            self.shifts(sight, nudged),
        )
        return (along_x * shift_x).addcmul_(along_y, shift_y)[None]

    def gradients(self, sight: Sight, basis: Tensor, amplitudes: Tensor) -> tuple[Tensor, Tensor]:
        """Of the brightness in the frame, on the rays, for each row of amplitudes."""
        u, v = self.frame.places(sight, *sight.source_plane)
        steep = amplitudes / self.widths**2
        factors = torch.cat([steep, steep * self.centres.real, steep * self.centres.imag])
        total, to_x, to_y = (factors @ basis[0].flatten(1)).unflatten(1, u.shape[1:]).chunk(3)
        return to_x - total * u, to_y - total * v

    def shifts(self, sight: Sight, nudged: Sight) -> tuple[Tensor, Tensor]:
        """How far the rays move in the frame, as (nudges, rows, columns)."""
        before, after = (self.frame.places(s, *s.source_plane) for s in (sight, nudged))
        return after[0] - before[0], after[1] - before[1]

    def gains(self, strengths: Tensor) -> Tensor:
        """The factor on each basis image, were the grids to have these strengths."""
        return (strengths / self.strengths)[self.levels]

    def tuned(self, root: Tensor, amplitudes: Tensor) -> "FlexibleSource":
        """With the strengths of most evidence, given the amplitudes' posterior under the present
        ones: its mean, and the Cholesky factor of its precision."""
        precision, eye = root @ root.T, torch.eye(len(root)).to(root)
        match, strengths = precision @ amplitudes.double(), self.strengths
        for _ in range(_TUNINGS):
            gain, own = self.gains(strengths).double(), slice(len(self.levels))
            root = torch.linalg.cholesky_ex((precision - eye) * gain * gain[:, None] + eye).L
            covariance = torch.cholesky_inverse(root)
            mean = covariance @ (gain * match)
            change = evidence_update(self.levels, len(strengths), mean[own], covariance.diag()[own])
            strengths = (strengths * change).clamp(0.03, 3)
        return replace(self, strengths=strengths)


@dataclass(frozen=True)
class Host(FlexibleSource):
    """A smooth galaxy around a quasar, as the last amplitude, and Gaussians for its departures.

    Their prior is centred on no light. Alone, they would so leave the even part of a wide ring to
    the lens galaxy, and the lopsided rest would call for too lopsided a lens.
    """

    smooth: SmoothHost

    def at(self, sight: Sight, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([super().at(sight, x, y), self.smooth.at(sight, x, y)], 1)

    def changes(self, sight: Sight, nudged: Sight, basis: Tensor, amplitudes: Tensor) -> Tensor:
        own = self.smooth.changes(sight, nudged, basis[:, -1:], amplitudes[:, -1:])
        return own.add_(super().changes(sight, nudged, basis, amplitudes))

    def gradients(self, sight: Sight, basis: Tensor, amplitudes: Tensor) -> tuple[Tensor, Tensor]:
        return super().gradients(sight, basis[:, :-1], amplitudes[:, :-1])

    def gains(self, strengths: Tensor) -> Tensor:
        return pad(super().gains(strengths), (0, 1), value=1.0)


def _overlaps(rays: Tensor, nodes: Tensor, width: float) -> Tensor:
    """For each Gaussian g of a square grid, the sums over rays of precision times g, g^2,
    g times brightness, and g times excess."""
    x, y, brightness, excess, precision = rays
    along_x, along_y = along_axis(x, nodes, width), along_axis(y, nodes, width)
    weighted = along_y * precision
    pairs = (1, along_x), (along_y, along_x.square()), (brightness, along_x), (excess, along_x)
    return torch.stack([(weighted * factor) @ across.T for factor, across in pairs])


def evidence_update(groups: Tensor, count: int, means: Tensor, variances: Tensor) -> Tensor:
    """The factor on each group's prior width that raises the evidence (MacKay 1992).

    For amplitudes in units of that width, its square is sum(mean^2) / sum(1 - variance). One is
    added to both, so that a group which the data cannot see stays as it is.
    """
    power, measured = (
        values.new_ones(count).index_add_(0, groups, values) for values in (means**2, 1 - variances)
    )
    return (power / measured).sqrt().float()


def _spread(grid: Tensor) -> Tensor:
    """Lets the source grow by a node, and keeps its prior from following the noise."""
    kernel = grid.new_tensor([0.2, 0.6, 0.2])
    return torch.conv2d(grid[None], (kernel * kernel[:, None])[None, None], padding=1)[0]
