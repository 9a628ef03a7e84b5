"""The train verb, against a stand-in gcloud that really runs the remote commands."""

import os
import pty
import signal
import time

import pytest
from stand_in_cloud import JOB, TPU, result_of, wait_until

pytest_plugins = ["stand_in_cloud"]

TRAINING = ["train", "train"]
AWKWARD = [
    "--config.a=two words",
    "--config.b=it's \"quoted\" ''",
    "--config.c=$HOME $(touch x) `id` \\n \\' & ; * ~ !",
    "--config.d=two\nlines  \n",
    "--config.e=我喜欢吃苹果",
    "",
]


def assert_ended(cloud, result, status, message=""):
    assert result.returncode == status, result.stderr
    assert message in (result.stderr or "")
    assert cloud.get("slice") is None
    if status and result.stderr:
        assert result.stderr.endswith("There is no slice pert-jax in us-west4-a.\n")
    assert not list((cloud.folder / "tmp").iterdir())


def test_waits_installs_trains_and_releases(cloud):
    cloud.set(lives=[["ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE"]])
    result = cloud.train("--spot")
    assert_ended(cloud, result, 0, "WAITING_FOR_RESOURCES")
    assert sorted(result.stdout.splitlines()) == [
        "[0] last words 0",
        "[0] start 0 on worker 0",
        "[1] last words 0",
        "[1] start 0 on worker 1",
    ]
    assert cloud.starts()[0]["files"] == ["configs", "launch", "pert_jax", "requirements-tpu.txt"]
    installs = (cloud.folder / "uv_calls").read_text()
    assert installs.count("--python 3.12") == installs.count("requirements-tpu.txt") == 2
    assert (cloud.folder / "sudo_calls").read_text().count("transparent_hugepage/enabled") == 2
    assert "Warning" not in result.stderr


def test_repeated_ssh_commands_start_one_trainer_with_its_arguments_unchanged(cloud):
    cloud.set(repeat=3)
    result = cloud.train("--trainer=finetune", job=[*JOB, *AWKWARD])
    assert_ended(cloud, result, 0)
    for worker in (0, 1):
        (start,) = cloud.starts(worker)
        assert start["argv"][0].endswith("pert_jax/finetune.py")
        assert start["argv"][1:] == [*JOB, *AWKWARD, "--config.train.platform=tpu"]
        assert result.stdout.count(f"start 0 on worker {worker}") == 1


def test_preemption_resumes_on_a_new_slice_with_the_original_code(cloud):
    cloud.set(plan=[TRAINING, [0, 0]], lives=[["ACTIVE"], ["ACCEPTED", "FAILED"], ["ACTIVE"]])
    launcher = cloud.start_train()
    cloud.wait_for_trainers()
    (cloud.checkout / "pert_jax/train.py").write_text("raise SystemExit(1)")
    cloud.suspend()
    result = result_of(launcher)
    assert_ended(cloud, result, 0, "preempted")
    assert cloud.count("create") == 3
    assert "start 1 on worker 1" in result.stdout


def test_a_crash_that_the_api_later_calls_a_preemption_is_retried(cloud):
    cloud.set(plan=[[1, 134], [0, 0]], lives=[["ACTIVE"] * 6 + ["SUSPENDED"]])
    result = cloud.train()
    assert_ended(cloud, result, 0, "preempted")
    assert "last words 134" in result.stdout


def test_preemption_during_setup_is_retried(cloud):
    cloud.set(lives=[["ACTIVE", "SUSPENDED"]], faults={"scp": 4})
    assert_ended(cloud, cloud.train(), 0, "preempted")


def test_restarts_are_capped(cloud):
    cloud.set(lives=[["SUSPENDED"]] * 9)
    assert_ended(cloud, cloud.train("--max-restarts=2"), 75, "Giving up after 2 restarts")
    assert cloud.count("create") == 3


def test_exit_75_restarts_on_the_same_slice_and_ends_a_hung_peer(cloud):
    cloud.set(plan=[[75, "hang"], [0, 0]])
    assert_ended(cloud, cloud.train(), 0, "interrupted")
    assert (cloud.count("create"), len(cloud.starts(1))) == (1, 2)


def test_a_rebooted_worker_restarts_the_run(cloud):
    cloud.set(plan=[TRAINING, [0, 0]])
    launcher = cloud.start_train()
    cloud.wait_for_trainers()
    cloud.reboot(1)
    assert_ended(cloud, result_of(launcher), 0, "interrupted")


def test_an_unreachable_worker_gets_a_new_slice(cloud):
    cloud.set(plan=[TRAINING, [0, 0]])
    launcher = cloud.start_train()
    cloud.wait_for_trainers()
    cloud.set(unreachable=[1])
    assert_ended(cloud, result_of(launcher), 0, "stopped answering")
    assert cloud.count("create") == 2


@pytest.mark.parametrize(
    ("actions", "status", "message"),
    [(["hang", 1], 1, "w-1: exited with 1"), ([2, 1], 2, "rejected its input")],
)
def test_a_training_error_is_shown_and_not_retried(cloud, actions, status, message):
    cloud.set(plan=[actions])
    result = cloud.train()
    assert_ended(cloud, result, status, message)
    assert "[1] last words 1" in result.stdout
    assert len(cloud.starts()) == cloud.count("create") == 1


def test_a_silent_run_is_ended(cloud):
    cloud.set(plan=[[0, "hang"]])
    assert_ended(cloud, cloud.train("--max-silence=1"), 1, "hung")


def test_a_failed_install_is_shown_and_releases_the_slice(cloud):
    (cloud.checkout / "requirements-tpu.txt").write_text("no-such-package\n")
    assert_ended(cloud, cloud.train(), 1, "no-such-package")
    assert not cloud.starts()


def test_a_failed_request_is_explained_and_removed(cloud):
    cloud.set(lives=[["ACCEPTED", "FAILED"]])
    assert_ended(cloud, cloud.train(), 1, "There is no more capacity")
    assert cloud.count("create") == 1


def test_a_refused_request_shows_the_reason(cloud):
    cloud.set(faults={"create": 99}, fault_message="RESOURCE_EXHAUSTED: quota")
    assert_ended(cloud, cloud.train(), 1, "quota\nA v5e of up to 8 chips uses the serving quota")


def test_transient_errors_in_every_call_change_nothing(cloud):
    kinds = "storage describe create count scp guard install start report delete"
    cloud.set(faults=dict.fromkeys(kinds.split(), 1), lost_replies={"create": 1, "delete": 1})
    assert_ended(cloud, cloud.train(), 0)
    assert not any(cloud.get("faults").values())
    assert len(cloud.starts()) == 1


def test_a_long_api_outage_does_not_disturb_training(cloud):
    cloud.set(plan=[TRAINING])
    launcher = cloud.start_train()
    cloud.wait_for_trainers()
    cloud.set(faults={"describe": 12})
    wait_until(lambda: not cloud.get("faults")["describe"])
    cloud.finish_training()
    result = result_of(launcher)
    assert_ended(cloud, result, 0, "Cannot read the state")
    assert result.stdout.count("on worker 0") == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_releases_even_when_repeated(cloud, number):
    cloud.set(plan=[TRAINING])
    launcher = cloud.start_train("--poll=0.3")
    cloud.wait_for_trainers()
    os.killpg(launcher.pid, number)
    wait_until(lambda: cloud.count("stop"))
    os.killpg(launcher.pid, number)
    assert_ended(cloud, result_of(launcher), 75, "is deleted")
    assert cloud.saved() == 2


def test_a_closed_terminal_saves_and_releases(cloud):
    cloud.set(plan=[TRAINING])
    window, terminal = pty.openpty()
    launcher = cloud.start_train("--poll=0.3", output=terminal)
    os.close(terminal)
    cloud.wait_for_trainers()
    os.close(window)
    os.killpg(launcher.pid, signal.SIGHUP)
    assert_ended(cloud, result_of(launcher), 75)
    assert cloud.saved() == 2


def test_a_closed_pipe_does_not_end_the_run(cloud):
    reader, writer = os.pipe()
    os.close(reader)
    launcher = cloud.start_train(output=writer)
    os.close(writer)
    assert_ended(cloud, result_of(launcher), 0)


def test_ctrl_c_while_provisioning_waits_until_the_slice_can_be_deleted(cloud):
    cloud.set(lives=[["PROVISIONING"] * 8 + ["ACTIVE"]])
    launcher = cloud.start_train()
    wait_until(lambda: cloud.count("create"))
    os.killpg(launcher.pid, signal.SIGINT)
    assert_ended(cloud, result_of(launcher), 75, "FAILED_PRECONDITION")


def test_a_slice_that_cannot_be_deleted_is_reported(cloud):
    cloud.set(lives=[["FAILED"]], faults={"delete": 999})
    launcher = cloud.start_train()
    wait_until(lambda: cloud.count("delete") >= 2)
    os.killpg(launcher.pid, signal.SIGINT)
    result = result_of(launcher)
    assert result.returncode == 1
    assert "MAY STILL BE BILLED. Delete it with: launch/tpu.sh delete" in result.stderr


def test_without_a_launcher_the_slice_deletes_itself_but_only_after_training(cloud):
    cloud.set(plan=[TRAINING], worker_version=400)  # Its gcloud has these commands only in alpha.
    launcher = cloud.start_train("--max-idle=2")
    cloud.wait_for_trainers()
    cloud.run_startup_script()
    launcher.kill()
    time.sleep(4)
    assert cloud.get("slice")
    cloud.finish_training()
    wait_until(lambda: cloud.get("slice") is None)


def test_a_slice_granted_after_the_launcher_died_deletes_itself(cloud):
    cloud.set(lives=[["WAITING_FOR_RESOURCES"]], worker_version=400)
    launcher = cloud.start_train("--max-idle=1")
    wait_until(lambda: cloud.get("slice"))
    launcher.kill()
    cloud.run_startup_script()
    assert cloud.get("slice")
    wait_until(lambda: cloud.get("slice") is None)


def test_the_same_command_takes_over_from_a_killed_launcher(cloud):
    cloud.set(plan=[TRAINING])
    killed = cloud.start_train()
    cloud.wait_for_trainers()
    killed.kill()
    assert cloud.train(job=[*JOB, "--config.seed=1"]).returncode == 2
    launcher = cloud.start_train()
    cloud.wait_for_polls(2)
    cloud.finish_training()
    result = result_of(launcher)
    assert (result.returncode, cloud.get("slice")) == (0, None)
    assert len(cloud.starts()) == cloud.count("create") == 1


def test_stop_from_another_terminal_ends_the_run(cloud):
    cloud.set(plan=[TRAINING])
    launcher = cloud.start_train()
    cloud.wait_for_trainers()
    cloud.run("stop", "--poll=1")
    assert_ended(cloud, result_of(launcher), 75, "was stopped")
    assert (cloud.saved(), len(cloud.starts())) == (2, 1)


def test_a_slice_that_the_user_removes_is_not_recreated(cloud):
    cloud.set(plan=[TRAINING])
    launcher = cloud.start_train()
    cloud.wait_for_trainers()
    cloud.suspend(by="USER")
    assert_ended(cloud, result_of(launcher), 75, "not recreated")
    assert cloud.count("create") == 1


def test_a_slice_that_replaces_ours_is_left_alone(cloud):
    cloud.set(lives=[["WAITING_FOR_RESOURCES"]])
    launcher = cloud.start_train()
    wait_until(lambda: cloud.get("slice"))
    cloud.set(slice={"states": ["ACTIVE"], "label": "", "by": "SERVICE"})
    assert "left alone" in result_of(launcher).stderr
    assert cloud.count("delete") == cloud.count("scp") == 0


def test_the_first_real_error_is_repeated_at_the_end(cloud):
    lost = "Lost contact with another host."
    cloud.set(plan=[[[0, lost], [0.1, "Error: No space left.\n*** Aborted ***"]]])
    assert_ended(
        cloud, cloud.train("--poll=0.1"), 1, "w-1 failed first, with: Error: No space left."
    )


def test_workers_that_may_not_delete_their_slice_lose_it_before_they_train(cloud):
    cloud.set(faults={"policy": 99, "probe": 99}, fault_message="PERMISSION_DENIED")
    assert_ended(cloud, cloud.train(), 2, "may not delete TPUs")
    assert (cloud.count("create"), cloud.count("install")) == (1, 0)
    cloud.set(fault_message="UNAVAILABLE")
    assert_ended(cloud, cloud.train(), 0, "cannot reach the TPU API")


def test_ssh_that_hangs_is_cut_off_by_the_clock_and_not_after_ten_checks(cloud):
    cloud.shorten(SSH=0.06, UNREACHABLE=0.01)
    cloud.set(plan=[TRAINING, [0, 0]], hangs={"report": 2})
    assert_ended(cloud, cloud.train(), 0, "stopped answering")
    assert cloud.count("create") == 2


def test_the_queue_has_a_limit(cloud):
    limits = cloud.checkout / "launch/limits.py"
    limits.write_text(limits.read_text().replace("60 * minutes", "0.1 * minutes"))
    cloud.set(lives=[["WAITING_FOR_RESOURCES"]])
    assert_ended(cloud, cloud.train("--max-wait=2"), 75, "not granted in 2 minutes")


def test_after_the_limit_of_an_api_outage_training_is_left_running(cloud):
    cloud.shorten(API_OUTAGE=0.001)
    cloud.set(plan=[TRAINING])
    launcher = cloud.start_train()
    cloud.wait_for_trainers()
    cloud.set(faults={"describe": 999})
    result = result_of(launcher)
    assert (result.returncode, cloud.count("stop"), cloud.count("delete")) == (1, 0, 0)
    assert "MAY STILL BE BILLED. Delete it with: launch/tpu.sh delete" in result.stderr


def test_a_slice_of_the_bash_launcher_is_taken_over(cloud):
    # The label that commit a446246 gives this command
    cloud.set(slice={"states": ["ACTIVE"], "label": "train-950399073", "by": "SERVICE"})
    result = cloud.run("train", TPU, "--", *JOB, "--config.a=it's")
    assert_ended(cloud, result, 0, "taking it over")
    assert cloud.count("create") == 0


def test_a_tracker_is_installed_and_its_secret_is_in_no_command(cloud):
    job = [*JOB, "--config.train.tracker=wandb"]
    assert "Set WANDB_API_KEY here" in cloud.train(job=job).stderr and not cloud.count("create")

    cloud.environment |= {"WANDB_API_KEY": "very-secret", "WANDB_DIR": "/only/here"}
    result = cloud.train(job=job)
    assert_ended(cloud, result, 0)
    for worker in (0, 1):
        variables = (cloud.folder / f"tracking_{worker}").read_text()
        assert variables == '{"WANDB_API_KEY": "very-secret"}'
    assert (cloud.folder / "uv_calls").read_text().count("--extra wandb") == 2
    assert "very-secret" not in result.stdout + result.stderr + str(cloud.get("calls"))
