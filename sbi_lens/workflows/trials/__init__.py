"""What a worker does for one survey of a calibration, for each kind of config."""
