"""Tables and FITS files in; results and exports out."""
