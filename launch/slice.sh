# shellcheck shell=bash disable=SC2034,SC2154  # tpu.sh's parts share their variables
# The slice: a queued resource with one node of the same name.

# Google refuses to delete a slice while it is provisioning or suspending, which takes minutes.
readonly RELEASE_TRIES=60

# The value of the pert_jax label on slices that this command may delete.
label=''
# As last read. $state is the API's, or GONE; $owner is the slice's pert_jax label.
state='' initiator='' owner='' failure=''

# Fails when the state cannot be read, which says nothing about the slice.
read_slice() {
  local fields=state.state,state.stateInitiator
  fields+=',tpu.nodeSpec[0].node.labels.pert_jax,state.failedData.error.message'
  if tpus queued-resources describe "$name" "--format=value[separator=\"|\"]($fields)"; then
    IFS='|' read -r state initiator owner failure <"$scratch/out"
  elif grep -q NOT_FOUND "$scratch/err"; then
    state=GONE initiator='' owner='' failure=''
  else
    return 1
  fi
}

# Once a slice is requested, losing touch with the API is no reason to abandon it.
read_slice_patiently() {
  until read_slice; do
    say "Cannot read the state of $name; trying again. $(last_error)"
    pause
  done
}

look_up_slice() {
  read_slice && return
  if grep -Eq 'gcloud auth login|PERMISSION_DENIED|INVALID_ARGUMENT' "$scratch/err"; then
    mistake "gcloud refused. Check the login, project, zone and permissions (docs/tpu.md)." \
      "$(last_error)"
  fi
  retry read_slice || fail "Cannot read the state of $name. $(last_error)"
}

slice_is_ours() { [[ $state != GONE && $owner == "$label" ]]; }

slice_is_active() { slice_is_ours && [[ $state == ACTIVE ]]; }

slice_is_spent() { [[ $state =~ FAILED|SUSPENDING|SUSPENDED|DELETING ]]; }

require_own_slice() {
  [[ -n $owner ]] || mistake "$name in $zone was not created by this launcher, so it is left" \
    "alone. Check --name, or manage that slice with gcloud."
}

require_active_slice() {
  look_up_slice
  [[ $state != GONE ]] || mistake "There is no slice $name in $zone." \
    "Check --name and --zone, or run create first."
  require_own_slice
  [[ $state == ACTIVE ]] || mistake "$name is $state, so it has no workers." \
    "Wait for it, or delete it and create it again."
}

send_request() {
  local status
  # Cut short, a request could still arrive after the launcher had found nothing to delete.
  child_must_finish=true
  tpus queued-resources create "$name" "--node-id=$name" "--accelerator-type=$tpu" \
    "--runtime-version=$runtime_version" "--labels=pert_jax=$label" \
    ${create_flags[@]+"${create_flags[@]}"}
  status=$?
  child_must_finish=false
  ((status)) || return 0
  refusal=$(last_error)
  # The request may have arrived although its answer did not.
  read_slice && slice_is_ours
}

request_slice() {
  local refusal=''
  say "Requesting $name, a $tpu in $zone."
  retry send_request && return
  say "The request was refused. $refusal"
  return 1
}

# Succeeds when the slice is active, fails when it never will be.
await_slice() {
  local shown=''
  while :; do
    read_slice_patiently
    [[ $state == "$shown" ]] || say "$name is $state${failure:+: $failure}"
    shown=$state
    if ! slice_is_ours || slice_is_spent; then return 1; fi
    if slice_is_active; then return 0; fi
    pause
  done
}

# Succeeds only after seeing that no slice with our label is left.
release_slice() {
  local try
  for ((try = 1; try <= RELEASE_TRIES; try++)); do
    if read_slice; then
      if ! slice_is_ours; then
        [[ $state == GONE ]] || say "$name is not this command's slice, so it is left alone."
        return 0
      fi
      say "Deleting $name."
      if tpus queued-resources delete "$name" --force; then
        say "$name is deleted."
        return 0
      fi
    fi
    say "Could not delete $name; trying again. $(last_error)"
    # From here on, the user may prefer to give up waiting.
    trap 'warn_still_billed; exit 1' INT
    pause
  done
  warn_still_billed
  return 1
}

warn_still_billed() { say "$name MAY STILL BE BILLED. Delete it with: $(own_command delete)"; }
