# shellcheck shell=bash disable=SC2034,SC2154  # tpu.sh's parts share their variables
# The launcher's half of talking to the workers; worker.sh is the other.

# Without these, ssh waits for ever on a vanished VM or a passphrase prompt.
SSH_OPTIONS=(-oBatchMode=yes -oConnectTimeout=15 -oServerAliveInterval=15)

worker_count=0
starts=0

on_workers() {
  tpus tpu-vm ssh "$name" --worker=all "${SSH_OPTIONS[@]/#/--ssh-flag=}" \
    "--command=$(quoted bash pert_jax_worker.sh "$@")"
}

count_workers() {
  retry tpus tpu-vm describe "$name" '--format=value(networkEndpoints.len())' &&
    read -r worker_count <"$scratch/out" && ((worker_count > 0))
}

# Packed once, so that a run resumes with the code it began with.
pack_code() {
  local path paths=()
  for path in "$root"/{pert_jax,configs,launch,requirements*.txt,pyproject.toml,README.md}; do
    if [[ -e $path ]]; then paths+=("${path##*/}"); fi
  done
  # COPYFILE_DISABLE keeps macOS's ._ files out.
  local pack=(env COPYFILE_DISABLE=1 tar -czhf "$scratch/pert_jax.tgz" --exclude=__pycache__
    -C "$root" "${paths[@]}")
  if $dry_run; then
    quoted "${pack[@]}"
  elif ! "${pack[@]}" || ! cp "$root/launch/worker.sh" "$scratch/pert_jax_worker.sh"; then
    fail "Could not pack the code in $root."
  fi
}

# Tries a step that is safe to repeat, and shows why it failed.
insist() {
  retry "$@" && return
  say "$(last_error)"
  return 1
}

set_up_workers() {
  say "Copying the code and installing the requirements."
  insist tpus tpu-vm scp "$scratch/pert_jax.tgz" "$scratch/pert_jax_worker.sh" "$name:" \
    --worker=all "${SSH_OPTIONS[@]/#/--scp-flag=}" || return
  if [[ $verb == train ]]; then
    insist on_workers guard "$max_idle" "${self_delete[@]}" || return
  fi
  insist on_workers install
}

start_trainers() {
  say "Starting pert_jax.$trainer."
  starts=$((starts + 1))
  rm -f "$scratch/seen"
  # By this id a worker tells a repeated command from a new one.
  local id
  id=$(date +%s)-$$-$starts
  insist on_workers start "$id" "pert_jax.$trainer" "${trainer_arguments[@]}"
}

stop_trainers() {
  on_workers stop "$(awk -v poll="$poll" 'BEGIN { print 10 * poll }')"
}

# Writes "HOST STATE" lines to $scratch/states and unseen log lines to $scratch/lines.
# Fails unless every worker answered. Lines are numbered because gcloud may repeat a command.
poll_trainers() {
  touch "$scratch/seen"
  on_workers report "$(tr '\n' ' ' <"$scratch/seen")"
  : >"$scratch/states"
  : >"$scratch/lines"
  (cd "$scratch" && LC_ALL=C awk -v workers="$worker_count" '
    FILENAME == "seen" { split($0, pair, "="); seen[pair[1]] = pair[2] + 0; next }
    $1 == "@" && $3 == "state" { states[$2] = $4 }
    $1 == "@" && $3 == "line" && $4 + 0 > seen[$2] + 0 {
      seen[$2] = $4 + 0
      worker = $2
      sub(/.*-w-/, "", worker)
      sub(/^@ [^ ]+ line [0-9]+ /, "")
      print (workers > 1 ? "[" worker "] " : "") $0 > "lines"
    }
    END {
      for (host in seen) print host "=" seen[host] + 0 > "seen"
      for (host in states) { print host, states[host] > "states"; answered++ }
      exit answered < workers + 0
    }' seen out)
}

show_new_lines() { cat "$scratch/lines" 2>/dev/null; }

# The argument is a pattern over worker.sh's states.
any_trainer() { grep -Eq " ($1)\$" "$scratch/states"; }

every_trainer() { ! grep -Evq " ($1)\$" "$scratch/states"; }

describe_trainers() { sort "$scratch/states" | sed 's/ /: /; s/exit-\([0-9]*\)$/exited with \1/'; }
