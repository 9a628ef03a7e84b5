# shellcheck shell=bash disable=SC2034,SC2154  # tpu.sh's parts share their variables
# The train verb: keep a run going across preemptions, and never leave the slice behind.

# A preemption can show as a crashed trainer some time before the API reports it.
readonly SETTLE_POLLS=6
readonly UNREACHABLE_POLLS=10

must_release=false
should_save=false

supervise() {
  local restarts=0 was_active=false fresh=true outcome
  # Derived from the job, so that the same command takes over from a launcher that was killed.
  label=train-$(quoted "$tpu" "$trainer" "${trainer_arguments[@]}" | cksum | cut -d ' ' -f 1)
  plan_self_delete
  look_up_slice
  if slice_is_ours && slice_is_spent; then
    release_slice || exit 1
  elif slice_is_ours; then
    say "$name is left from an earlier run of this command; taking it over."
    fresh=false
  elif [[ $state != GONE ]]; then
    mistake "$name already exists in $zone ($state) and is not this run's." \
      "Choose another --name, or delete that slice."
  fi
  must_release=true

  while :; do
    # release_slice may have replaced this trap.
    trap 'exit 75' INT
    if $fresh; then request_slice || exit 1; fi
    attempt
    should_save=false
    case $outcome in
      finished) say "Training finished."; exit 0 ;;
      bad-input) mistake "The trainer rejected its input. Its message is above." ;;
      error) fail "Training failed and is not retried:" "$(describe_trainers | paste -sd ';' -)" ;;
      silent) fail "No worker printed anything for $max_silence s, so the run counts as hung." ;;
      no-start) fail "The workers could not be set up and started." ;;
      stopped) say "The trainer was stopped. The same command resumes."; exit 75 ;;
      interrupted) say "The trainer was interrupted."; fresh=false ;;
      unreachable) say "A worker has stopped answering."; fresh=true ;;
      slice-lost) check_loss; fresh=true ;;
    esac
    if ((restarts >= max_restarts)); then
      say "Giving up after $restarts restarts (--max-restarts). The same command resumes."
      exit 75
    fi
    restarts=$((restarts + 1))
    say "Restart $restarts of $max_restarts, from the last checkpoint."
    if $fresh; then release_slice || exit 1; fi
  done
}

# worker.sh's guard deletes an abandoned slice, but a slice may be granted while the launcher's
# machine is asleep. So each VM also checks, some time after it boots, that the guard has come.
plan_self_delete() {
  self_delete=(gcloud compute tpus queued-resources delete "$name" --force --async "--zone=$zone"
    ${project:+"--project=$project"} --quiet)
  local check="sleep $max_idle; test -e \${TMPDIR:-/var/tmp}/pert_jax.guarded ||"
  check+=" PATH=\$PATH:/snap/bin $(quoted "${self_delete[@]}")"
  create_flags+=("--metadata=startup-script=$(quoted setsid sh -c "$check") >/dev/null 2>&1 &")
}

# Exits unless the slice was lost in a way that a new one can cure.
check_loss() {
  if ! slice_is_ours || [[ $state == DELETING || ($state == SUSPEND* && $initiator == USER) ]]; then
    say "$name was deleted by another command, so it is not recreated. The same command resumes."
    exit 75
  elif [[ $state != FAILED ]]; then
    say "$name was preempted."
  elif ! $was_active; then
    fail "Google could not grant $name. Check the quota, or try another zone or type."
  fi
}

# Runs the trainer once, and sets $outcome.
attempt() {
  outcome=slice-lost
  await_slice || return
  was_active=true
  if count_workers && ensure_running; then
    follow_trainers
  else
    read_slice_patiently
    if slice_is_active; then outcome=no-start; fi
  fi
}

ensure_running() {
  if ! $fresh; then
    if poll_trainers && every_trainer running; then
      should_save=true
      show_new_lines
      return 0
    fi
    stop_trainers
  fi
  set_up_workers || return
  should_save=true
  start_trainers
}

follow_trainers() {
  local missed=0 troubled=0 heard=$SECONDS
  while :; do
    read_slice_patiently
    slice_is_active || return
    if poll_trainers; then missed=0; else missed=$((missed + 1)); fi
    show_new_lines
    if [[ -s $scratch/lines ]]; then heard=$SECONDS; fi

    if ((missed >= UNREACHABLE_POLLS)); then
      outcome=unreachable
      return
    elif ((missed)); then
      say "Not every worker answered ($missed of $UNREACHABLE_POLLS tries)."
    elif every_trainer exit-0; then
      outcome=finished
      return
    elif ! every_trainer 'running|exit-0'; then
      troubled=$((troubled + 1))
      judge_trainers
      if ((troubled > SETTLE_POLLS)); then return; fi
      if [[ $outcome =~ stopped|bad-input ]] && ! any_trainer running; then return; fi
      outcome=slice-lost
    elif ((SECONDS - heard > max_silence)); then
      outcome=silent
      return
    fi
    pause
  done
}

# When one host goes, its peers crash or hang, so the most telling state decides.
judge_trainers() {
  if any_trainer stopped; then
    outcome=stopped
  elif any_trainer exit-2; then
    outcome=bad-input
  elif any_trainer 'exit-75|exit-143|lost'; then
    outcome=interrupted
  else
    outcome=error
  fi
}

# Runs on every way out of train.
wind_down() {
  if $should_save; then
    say "Asking the trainer to save before the slice is deleted."
    stop_trainers && poll_trainers && show_new_lines
  fi
  release_slice
}
