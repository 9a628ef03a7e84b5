"""Checks that an abandoned slice could delete itself, before it is requested."""

from __future__ import annotations

from launch.console import MISTAKE, Exit, say
from launch.gcloud import Gcloud

_PERMISSION = "tpu.nodes.delete"  # It covers queued resources too.
_USUAL_ROLES = {"roles/tpu.admin", "roles/editor", "roles/owner"}
ADVICE = "Give that account the tpu.admin role, or name another --service-account (docs/tpu.md)."


def check_self_deletion(gcloud: Gcloud) -> None:
    """What cannot be read from here is left to the workers, which try it before they train."""
    if gcloud.options.dry_run:
        return
    project, account = gcloud.options.project, gcloud.options.service_account
    if not account:
        number = gcloud.call("projects", "describe", project, "--format=value(projectNumber)")
        account = f"{number.output.strip()}-compute@developer.gserviceaccount.com" if number else ""
    policies = gcloud.call(
        *("projects", "get-ancestors-iam-policy", project, "--flatten=policy.bindings[].members"),
        "--format=value(policy.bindings.role,policy.bindings.members)",
    )
    grants = [words for words in map(str.split, policies.output.splitlines()) if len(words) == 2]
    if not (account and policies and grants):
        say("The workers' roles could not be read, so they are checked once the slice is up.")
        return
    # The account may be in any group, which a policy does not show.
    members = (f"serviceAccount:{account}", "group:", "principalSet:")
    roles = {role for role, member in grants if member.startswith(members)}
    if not roles & _USUAL_ROLES and not any(_may_delete(gcloud, role) for role in sorted(roles)):
        raise Exit(
            MISTAKE,
            f"The workers run as {account}, which may not delete TPUs, so an abandoned slice would "
            f"be billed for ever. {ADVICE}",
        )


def _may_delete(gcloud: Gcloud, role: str) -> bool:
    """A role that cannot be read gets the benefit of the doubt."""
    *home, name = role.split("/")
    where = [name, f"--{home[0].removesuffix('s')}={home[1]}"] if len(home) == 3 else [role]
    answer = gcloud.call("iam", "roles", "describe", *where, "--format=value(includedPermissions)")
    return not answer or _PERMISSION in answer.output.strip().split(";")
