"""Stores, blocks, clusters, locks and files, and the columns, devices and seeds that they carry."""
