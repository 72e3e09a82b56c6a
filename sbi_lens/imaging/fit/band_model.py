"""One band's model as it stands, and the steps that refine all of it but the mass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.filters import average, bends, significance, smooth
from sbi_lens.imaging.data.noise import PixelNoise
from sbi_lens.imaging.data.psf import SHARED_WIDENING
from sbi_lens.imaging.fit.blobs import Blob
from sbi_lens.imaging.fit.foreground import FittedGalaxy, Foreground, blob_width, fit_galaxy
from sbi_lens.imaging.fit.likelihood import ImageLikelihood, Solution
from sbi_lens.imaging.model.camera import Camera
from sbi_lens.imaging.model.light import Sight, SmoothHost, Source
from sbi_lens.imaging.model.mass import Mass
from sbi_lens.imaging.model.scene import point
from sbi_lens.imaging.model.source import FlexibleSource, Host, evidence_update
from sbi_lens.runtime.columns import Columns, batch_rows

_PSF_REACH = (0.8, 6.0)  # the larger of so many arcsec and core sigmas; wings beyond are smooth
_HOST_PSF_REACH = 2.0  # arcsec; in a smooth ring, the slope rests on faint wings
_FINEST = 0.018  # arcsec, for the source's Gaussians
_BLANK_SHARE = 0.35  # of the rays, which are taken to miss the source
_ONE_IMAGE = 0.8  # Einstein radii in the source plane, beyond which no counter-image would show
_TOLERATED = 3.5  # sigma, above which a patch of residuals loses weight


def arc_camera(cutout: Cutout, spacing: float) -> Camera:
    least = _HOST_PSF_REACH if cutout.quasar else _PSF_REACH[0]
    reach = max(least / cutout.pixel_scale, _PSF_REACH[1] * cutout.psf.core_sigma)
    return replace(cutout, psf=cutout.psf.within(reach)).camera_with(spacing=spacing, margin=0.0)


@dataclass(frozen=True)
class BandModel:
    foreground: Foreground
    likelihood: ImageLikelihood  # of a source, for what the foreground leaves
    scene: Columns  # one row

    @property
    def cutout(self) -> Cutout:
        return self.foreground.cutout

    @cached_property
    def solution(self) -> Solution:
        return self.likelihood.solve(self.scene)

    @property
    def arcs(self) -> Tensor:
        return self.solution.image[0]

    @cached_property
    def residuals(self) -> Tensor:
        """The data less everything, the patterns' share too."""
        left = self.likelihood.cutout.image - self.arcs
        return (left - self.likelihood.noise.explained(left)) * self.cutout.good

    @cached_property
    def unlensed_light(self) -> Tensor:
        """The galaxies and the sky, with their patterns."""
        explained = self.likelihood.noise.explained(self.likelihood.cutout.image - self.arcs)
        quasar = self.foreground.quasar
        departures = self.quasar_light - quasar.image if quasar else 0.0
        return self.foreground.image + self.foreground.sky + explained - departures

    @cached_property
    def quasar_light(self) -> Tensor:
        """A quasar's images, through the PSF that they show."""
        quasar = self.foreground.quasar
        return quasar.as_fitted(self.pattern_amplitudes) if quasar else torch.zeros_like(self.arcs)

    @cached_property
    def pattern_amplitudes(self) -> Tensor:
        return self.likelihood.noise.amplitudes(self.likelihood.cutout.image - self.arcs)[0]

    @cached_property
    def unexplained(self) -> Tensor:
        """The signal to noise of the residuals on the scale of a small blob."""
        sigma = torch.hypot(self.foreground.sigma, 0.1 * self.arcs)
        return significance(self.residuals, sigma, blob_width(self.cutout))

    def source_at(self, x: Tensor, y: Tensor) -> Tensor:
        """Its brightness at (1, ...) positions in the source plane."""
        source, solution = self.likelihood.light, self.solution
        assert isinstance(source, Source)
        parts = (values.reshape(1, 1, -1).split(batch_rows(x.device), 2) for values in (x, y))
        bases = (source.at(solution.sight, *part)[0, :, 0] for part in zip(*parts, strict=True))
        return torch.cat([solution.amplitudes[0] @ basis for basis in bases]).view(x.shape[1:])

    def arcs_in(self, cutout: Cutout, camera: Camera) -> Tensor:
        """The lensed source's brightness on another camera's rays."""
        sight = Sight(self.scene, self.likelihood.mass, cutout, camera)
        return (self.source_at(*sight.source_plane) - self._pedestal).clamp_(min=0)

    @cached_property
    def _pedestal(self) -> float:
        """Even light cannot be told from sky. Left in, it would grow from stage to stage."""
        if self.foreground.quasar:  # a host's smooth profile holds its wings
            return 0.0
        seen = self.likelihood.camera.on_rays(self.cutout.good)
        return max(float(self.solution.brightness[0][seen].quantile(_BLANK_SHARE)), 0.0)

    def arcs_image(self, cutout: Cutout) -> Tensor:
        """The lensed source in other pixels."""
        camera = arc_camera(cutout, 1.01 * self.likelihood.camera.spacing)
        return camera.expose(self.arcs_in(cutout, camera))

    def relaid(self, most: int) -> "BandModel":
        """With the source's Gaussians laid afresh around what it has become."""
        return self.like(self, most)

    def like(self, other: "BandModel", most: int) -> "BandModel":
        """In another model's pixels and noise, so that their costs compare."""
        return self._moved(other.foreground, other.likelihood.camera, other.likelihood.noise, most)

    def carried(self, foreground: Foreground, noise: PixelNoise, most: int) -> "BandModel":
        """Into another band."""
        camera = arc_camera(foreground.cutout, self.likelihood.camera.spacing * 1.3)
        return self._moved(foreground, camera, noise, most)

    def refreshed(
        self,
        foreground: Foreground,
        most: int,
        psf_error: float,
        loose: float,
        spacing: float,
    ) -> "BandModel":
        """In these pixels, with a new source and the errors to expect of a model close to this."""
        camera = arc_camera(foreground.cutout, spacing)
        noise = self._noise(foreground, camera, psf_error, loose)
        return self._moved(foreground, camera, noise, most, superseded=True)

    def _moved(
        self,
        foreground: Foreground,
        camera: Camera,
        noise: PixelNoise,
        most: int,
        superseded: bool = False,
    ) -> "BandModel":
        """The same lens in other pixels, perhaps another band's, with a flexible source."""
        cutout, last = foreground.subtracted, self.likelihood
        brightness = self.arcs_in(cutout, camera)
        sight = Sight(self.scene, last.mass, cutout, camera)
        host = last.light.smooth if isinstance(last.light, Host) else last.light
        if isinstance(host, SmoothHost):  # so that one which does not show is laid as if faint
            brightness += 1e-6 * host.basis(sight)[0, 0]
        template, data = noise.whiten(camera.expose(brightness)), noise.whiten(cutout.image)
        length = template.norm().clamp(min=1e-20)
        brightness = brightness * (template @ data / length).clamp(min=3) / length
        left = cutout.image - camera.expose(brightness)
        area = cutout.pixel_scale**2
        source = FlexibleSource.laid(
            sight,
            brightness,
            camera.on_rays(left - noise.explained(left)) / area,
            camera.on_rays((area / noise.sigma) ** 2) * camera.spacing**2 / area,
            max(0.5 * camera.spacing, _FINEST),
            most,
            last.light.strengths if isinstance(last.light, FlexibleSource) else None,
        )
        if isinstance(host, SmoothHost):
            source = Host(**vars(source), smooth=replace(host, spacing=camera.spacing))
        if superseded:  # two sets of basis images at once would be a fit's peak of memory
            vars(self).pop("solution", None)
            last.forget()
        likelihood = ImageLikelihood(cutout, camera, noise, source, last.mass)
        return BandModel(foreground, likelihood.tuned(self.scene), self.scene)

    def with_mass(self, mass: Mass, scene: Columns) -> "BandModel":
        return BandModel(self.foreground, replace(self.likelihood, mass=mass), scene)

    def foreground_in(
        self, cutout: Cutout, reach: float, neighbours: tuple[FittedGalaxy, ...]
    ) -> Foreground:
        """With the lens's light fitted again to these pixels, now that the arcs are known."""
        arcs, quasar = self.arcs_image(cutout), self.foreground.quasar
        if quasar:
            arcs = arcs + self.quasar_light
            left = self.likelihood.cutout.image - self.arcs
            quasar = quasar.refitted(self.likelihood.noise, left)
            cutout = replace(cutout, psf=quasar.rebuilt_psf)
        others = sum(Foreground(cutout, self.foreground.lens, neighbours).neighbour_images, arcs)
        rest = replace(
            cutout, image=cutout.image - others, noise=torch.hypot(cutout.noise, 0.1 * others)
        )
        lens = fit_galaxy(rest, "light", self.foreground.lens, reach, 2, 2)
        return Foreground(cutout, lens, neighbours, quasar, self.foreground.roughness)

    def unmade(self, blobs: Sequence[Blob]) -> list[Blob]:
        """Those that the source does not make."""
        return [b for b in blobs if self.residuals[b.pixels].sum() > self.arcs[b.pixels].sum()]

    def unlensed(self, blobs: Sequence[Blob]) -> list[Blob]:
        """Those that the source does not make, and that would have no counter-image."""

        def single(blob: Blob) -> bool:
            landed = self.solution.sight.landing(self.cutout.grid.new_tensor([[blob.position]]))
            return bool(torch.hypot(*landed) > _ONE_IMAGE * self.scene["theta_e"])

        return list(filter(single, self.unmade(blobs)))

    def _noise(
        self, foreground: Foreground, camera: Camera, psf_error: float, loose: float
    ) -> PixelNoise:
        """`loose` is the share of the arcs' light by which each pixel may be off."""
        cutout = foreground.subtracted
        arcs = camera.expose(self.arcs_in(cutout, camera))
        sigma = torch.hypot(foreground.sigma, loose * arcs)
        patterns, orders = foreground.patterns
        widening = SHARED_WIDENING * psf_error * max(cutout.psf.core_sigma, 1.0) ** 2 / 2
        wings = psf_error * (arcs - smooth(arcs, 3 * cutout.psf.core_sigma))
        left, gain = cutout.image - arcs, torch.ones_like(orders, dtype=patterns.dtype)
        for _ in range(2):
            noise = PixelNoise(sigma, patterns * gain[:, None, None])
            change = evidence_update(orders + 1, int(orders.max()) + 2, *noise.amplitudes(left))
            gain = (gain * change[orders + 1]).clamp(0.4, 4).where(orders >= 0, 1.0)
        every = [patterns * gain[:, None, None], widening * bends(arcs), wings[None]]
        return PixelNoise(sigma, torch.cat(every))

    def tolerant(self) -> "BandModel":
        """With less weight for patches that nothing explains."""
        cutout, noise, width = self.cutout, self.likelihood.noise, blob_width(self.cutout)
        found = significance(self.residuals, noise.sigma, width).abs()
        if found.max() < _TOLERATED + 1:
            return self
        excess = average((found / _TOLERATED).clamp(min=1) ** 2, cutout.good, width).clamp(min=1)
        noise = replace(noise, sigma=noise.sigma * excess.sqrt())
        return replace(self, likelihood=replace(self.likelihood, noise=noise))

    @cached_property
    def ray_weights(self) -> Tensor:
        """Each ray's share of the arcs' squared signal to noise."""
        sigma = self.likelihood.camera.on_rays(self.likelihood.noise.sigma)
        weights = (self.solution.brightness[0].clamp(min=0) / sigma) ** 2 + 1e-30
        return weights / weights.sum()

    @cached_property
    def source_centre(self) -> complex:
        """Where the rays of the most significant arcs land, from the centre of mass."""
        return complex((torch.complex(*self.solution.sight.source_plane) * self.ray_weights).sum())

    @property
    def source_peak(self) -> complex:
        landed = torch.complex(*self.solution.sight.source_plane).flatten()
        return complex(landed[self.ray_weights.argmax()])

    @property
    def positive_share(self) -> float:
        """Of the arcs' squared signal to noise."""
        squares = (self.arcs / self.foreground.sigma) ** 2
        return float(squares[self.arcs > 0].sum() / squares.sum())

    @cached_property
    def sides(self) -> list[float]:
        """The signal to noise of the arcs on the source's side of the lens, and on the far side.

        Each is what the data show of that half of the model, once the other half is taken off.
        """
        solution, likelihood = self.solution, self.likelihood
        x, y = likelihood.camera.rays
        rays = self.cutout.registration.to_shared(solution.sight.single, x + 1j * y)
        place = rays - point(self.scene, "center").item()
        far = (place * self.source_centre.conjugate()).real < 0
        halves = likelihood.camera.expose(solution.brightness * torch.cat([~far, far]))
        templates = likelihood.noise.whiten(halves)
        seen = (templates * (templates - solution.residuals)).sum(1)
        return (seen / templates.norm(dim=1).clamp(min=1e-10)).tolist()
