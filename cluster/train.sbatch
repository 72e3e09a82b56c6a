#!/usr/bin/env bash
# Trains across as many jobs as it takes. With sbi-lens on the path:
#   sbatch train.sbatch CONFIG --store mocks.zarr --out estimator.safetensors --device cuda
# Do not add --overwrite: every new job would then start from nothing.
#SBATCH --job-name=sbi-lens-train
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

sbi-lens train "$@" &
training=$!

# Three minutes before the limit: save a checkpoint, and queue again. scancel saves one and stops.
trap 'kill -TERM "$training"; wait "$training" || scontrol requeue "$SLURM_JOB_ID"; exit' USR1
trap 'kill -TERM "$training"; wait "$training"; exit' TERM
wait "$training"
