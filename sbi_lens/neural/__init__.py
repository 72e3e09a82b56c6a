"""sbi's densities, their embeddings, the streaming trainer and estimator files."""
