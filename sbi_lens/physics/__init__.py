"""Pure batched torch functions, with no I/O. Lengths are in kpc and masses in solar masses."""
