#!/usr/bin/env bash
# Runs on each TPU VM, called by trainers.sh. gcloud repeats a command after a dropped
# connection, so every verb is safe to run again, even while its first copy is still going.
# shellcheck disable=SC2329  # verbs are called by name
set -euo pipefail

readonly UV=uv==0.13.15 PYTHON_VERSION=3.12 INSTALL_SECONDS=1200
readonly SELF=$HOME/pert_jax_worker.sh BASE=$HOME/pert_jax

fail() {
  echo "$HOSTNAME: $*" >&2
  exit 1
}

# Descriptor 8 holds control.lock, which lets one verb at a time change anything.
take_turn() {
  exec 8>control.lock
  flock 8
}

# Descriptor 9 holds trainer.lock for as long as the trainer lives; a reboot frees it.
trainer_is_running() { ! flock --shared --nonblock trainer.lock true; }

verb_install() {
  take_turn
  if trainer_is_running; then fail "A trainer is running. Stop it first."; fi
  rm -rf code installed
  mkdir code
  tar -xzf "$HOME/pert_jax.tgz" -C code
  # Otherwise systemd removes the trainer's semaphores and shared memory when ssh logs out.
  sudo -n loginctl enable-linger "$(id -un)" 2>/dev/null || true
  if ! timeout "$INSTALL_SECONDS" bash "$SELF" packages >install.log 2>&1; then
    tail -n 20 install.log >&2
    fail "Installing the requirements failed."
  fi
  touch installed
}

# The stock images' Python is too old for the pinned JAX, so uv brings another.
verb_packages() {
  [[ -x uv/bin/uv ]] || python3 -m pip install --upgrade --target uv "$UV"
  [[ -x venv/bin/python ]] || uv/bin/uv venv --clear --python "$PYTHON_VERSION" venv
  uv/bin/uv pip install --python venv/bin/python -r code/requirements-tpu.txt
}

# start ID MODULE ARGUMENT...
verb_start() {
  local id=$1
  shift
  take_turn
  if [[ -e job_id && $(<job_id) == "$id" ]]; then return; fi
  [[ -e installed ]] || fail "Nothing is installed. Run setup first."
  exec 9>trainer.lock
  flock --wait 0.3 9 || fail "A trainer is already running. Stop it first."
  rm -f exit_code stopped
  echo "$id" >job_id
  setsid nohup bash "$SELF" trainer "$@" </dev/null >trainer.log 2>&1 &
}

# Inherits both locks from start, and keeps the turn until stop can find the trainer.
verb_trainer() {
  local status=0
  (cd code && PYTHONUNBUFFERED=1 exec "$BASE/venv/bin/python" -m "$@") 8>&- &
  echo "$$ $!" >pids
  exec 8>&-
  wait $! || status=$?
  touch heartbeat
  echo "$status" >exit_code.new
  mv exit_code.new exit_code
}

# stop SECONDS: the time that the trainer has to save.
verb_stop() {
  local group pid
  take_turn
  trainer_is_running || return 0
  read -r group pid <pids
  if [[ ! -e stopped && ! -e exit_code ]]; then
    touch stopped
    kill -TERM "$pid" || true
  fi
  if ! flock --shared --wait "$1" trainer.lock true; then
    kill -KILL -- "-$group" || true
    flock --shared --wait 60 trainer.lock true
  fi
}

trainer_state() {
  if [[ ! -e exit_code ]] && trainer_is_running; then
    echo running
  elif [[ -e stopped ]]; then
    echo stopped
  elif [[ -e exit_code ]]; then
    echo "exit-$(<exit_code)"
  elif [[ -e job_id ]]; then
    echo lost
  else
    echo idle
  fi
}

# report "HOST=LINES_SEEN ...". All workers share one output, so each line names its host.
verb_report() {
  local state pair seen=0 last=-1
  for pair in $1; do
    if [[ ${pair%=*} == "$HOSTNAME" ]]; then seen=${pair#*=}; fi
  done
  # The state comes first, so that an exit is never reported without its last lines.
  state=$(trainer_state)
  touch trainer.log
  # A running trainer may be halfway through a line.
  if [[ $state == running ]]; then last=$(wc -l <trainer.log); fi
  LC_ALL=C awk -v host="$HOSTNAME" -v seen="$seen" -v last="$last" \
    'NR > seen && (last < 0 || NR <= last) { print "@", host, "line", NR, $0; fflush() }' \
    trainer.log
  echo "@ $HOSTNAME state $state"
}

# guard SECONDS COMMAND...: runs COMMAND after that long with no trainer and no call from the
# launcher. This releases the slice when the launcher's machine is asleep or gone.
verb_guard() {
  touch "${TMPDIR:-/var/tmp}/pert_jax.guarded"  # calls off the startup script's check
  setsid nohup flock --nonblock guard.lock bash "$SELF" watch "$@" </dev/null >>guard.log 2>&1 &
}

verb_watch() {
  local limit=$1 last
  shift
  while sleep "$((limit / 30 + 1))"; do
    if trainer_is_running; then touch heartbeat; fi
    last=$(stat -c %Y heartbeat)
    if (($(date +%s) - last > limit)) && "$@"; then return; fi
  done
}

main() {
  mkdir -p "$BASE"
  cd "$BASE"
  touch heartbeat
  "verb_$1" "${@:2}"
}

# One line, because setup overwrites this file while the guard is running it.
main "$@"; exit
