#!/usr/bin/env bash
# Builds the wheel, installs it with newly resolved dependencies, and uses it outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH
"$1" -m venv "$scratch/venv"
cd "$scratch"
PATH="$scratch/venv/bin:$PATH"

pip wheel --quiet --no-deps "$checkout"
pip install --quiet --no-compile ./*.whl
pip check

awk 'BEGIN { for (n = 1; n <= 200; n++) print "The ferry " n " left at dawn, and rain fell.\n" }' >corpus.txt
awk 'BEGIN { print "text,label"; for (n = 1; n <= 40; n++) print "The ferry " n " left.," n % 2 }' >task.csv
pert-jax train --config=tiny --workdir=pretrained --config.data.source=corpus.txt \
  --config.train.steps=3 --config.model.layers=1 --config.model.hidden=32
pert-jax finetune --config=classify --workdir=tuned --config.init_from=pretrained \
  --config.data.train=task.csv --config.train.steps=3
pert-jax export tuned exported
echo "The ferry left." | pert-jax predict exported | grep '"label"'
if grep --recursive --files-with-matches --fixed-strings -e "$scratch" -e "${TMPDIR:-/tmp}/" exported; then
  echo "These exported files hold a local path." >&2
  exit 1
fi
