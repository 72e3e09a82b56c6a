"""What users call: each function reads input, joins the stages and writes one artefact."""
