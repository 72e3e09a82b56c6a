"""All the bands of one lens."""

from dataclasses import dataclass, replace

from sbi_lens.imaging.data.cutout import Cutout


@dataclass(frozen=True)
class Observation:
    bands: tuple[Cutout, ...]  # what is known of a quasar's images is in the first
    theta_e_guess: float | None = None

    def led_by(self, first: int) -> tuple[Cutout, ...]:
        """The bands with this one first, and all registered to its pixels."""
        lead = self.bands[first].registration
        order = [first, *(n for n in range(len(self.bands)) if n != first)]
        return tuple(
            replace(self.bands[n], registration=self.bands[n].registration.within(lead, place))
            for place, n in enumerate(order)
        )
