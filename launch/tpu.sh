#!/usr/bin/env bash
# Runs pert_jax on a Cloud TPU slice. The manual is docs/tpu.md.
#
# Everything but worker.sh runs on the user's machine, so it keeps to macOS's bash 3.2.
# There is no `set -e`: any gcloud call may fail, and each caller decides what that means.
# shellcheck disable=SC2329  # verbs are called by name
set -u

root=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source "$root/launch/shell.sh"
source "$root/launch/options.sh"
source "$root/launch/gcloud.sh"
source "$root/launch/slice.sh"
source "$root/launch/trainers.sh"
source "$root/launch/supervise.sh"

verb_train() {
  check_bucket
  pack_code
  supervise
}

verb_create() {
  label=manual
  look_up_slice
  [[ $state == GONE ]] || mistake "$name already exists in $zone ($state)." \
    "Delete it, or choose another --name."
  say "This slice stays, and is billed once active, until: $(own_command delete)"
  if ! { request_slice && await_slice; }; then
    release_slice
    exit 1
  fi
}

verb_setup() {
  require_active_slice
  pack_code
  set_up_workers || fail "Setup failed. The slice is still billed."
}

verb_run() {
  check_bucket
  require_active_slice
  start_trainers || fail "The trainer did not start on every worker. The slice is still billed."
  say "Started. Follow it with: $(own_command logs) --follow"
}

verb_logs() {
  require_active_slice
  count_workers || fail "Could not count the workers."
  while :; do
    poll_trainers || fail "Not every worker answered: $(last_error)"
    show_new_lines
    if ! $follow || ! any_trainer running; then break; fi
    pause
  done
}

verb_status() {
  look_up_slice
  $dry_run || echo "$name: $state${failure:+ ($failure)}"
  [[ $state == ACTIVE && -n $owner ]] || return 0
  count_workers || fail "Could not count the workers."
  local answered=true
  poll_trainers || answered=false
  $dry_run || describe_trainers
  $answered || fail "Not every worker answered. Has setup run? $(last_error)"
}

verb_stop() {
  require_active_slice
  stop_trainers || fail "Not every worker answered: $(last_error)"
  say "Stopped. Unless train is following it, the slice is billed until: $(own_command delete)"
}

verb_delete() {
  look_up_slice
  if [[ $state == GONE ]]; then
    say "There is no slice $name in $zone."
    return
  fi
  require_own_slice
  label=$owner
  release_slice
}

finish() {
  local status=$?
  trap '' INT TERM HUP
  end_child
  if $must_release; then wind_down || status=1; fi
  rm -rf "$scratch"
  exit "$status"
}

main() {
  read_options "$@"
  scratch=$(mktemp -d "${TMPDIR:-/tmp}/pert_jax.XXXXXX") || fail "Cannot make a temporary folder."
  trap finish EXIT
  trap 'exit 75' INT TERM HUP
  # A closed pipe must not end the launcher before it has released the slice.
  trap '' PIPE
  choose_project
  "verb_$verb"
}

# One line, so that editing this file during a long run cannot change what bash reads next.
main "$@"; exit
