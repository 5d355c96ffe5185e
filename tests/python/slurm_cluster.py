"""A real Slurm of two nodes, n1 and n2, on this machine.

Its daemons live in namespaces of their own: their network is a private loopback, so no port is
open to anyone else or taken by anyone else, and every process ends with the first.
"""

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from endless_runs import wait_until

SEARCH_PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"
PROGRAMS = ["slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter"]
ISOLATE = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]

# Open MPI takes no notice of 127.0.0.1, so the loopback gets a second address.
BOOT = """
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo
munged --force --key-file=key --socket="$PWD/munge" --pid-file=munged.pid \
  --log-file=munged.log --seed-file=munged.seed
slurmctld
slurmd -N n1
slurmd -N n2
echo up
read -r _
"""


def _configuration(folder: Path) -> str:
    settings = {
        "ClusterName": "weft",
        "SlurmctldHost": "localhost",
        "SlurmUser": "root",
        # A requeued job cannot start until its old credential has expired.
        "AuthInfo": f"cred_expire=5,socket={folder}/munge",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,bf_interval=1",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "ProctrackType": "proctrack/linuxproc",
        "SlurmdParameters": "config_overrides",
        "KillWait": 10,
        "MailProg": "/bin/true",
        "StateSaveLocation": folder,
        "SlurmctldLogFile": folder / "controller.log",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdLogFile": folder / "%n/log",
        "SlurmdPidFile": folder / "%n/pid",
        "SlurmdSpoolDir": folder / "%n",
        "TmpFS": folder / "%n",
        "NodeName": "n[1-2] NodeHostname=localhost,localhost Port=7001-7002 CPUs=64",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    lines += [
        "PartitionName=all Nodes=ALL Default=YES PriorityTier=1 PreemptMode=OFF",
        "PartitionName=scavenger Nodes=ALL PriorityTier=1",
        "PartitionName=urgent Nodes=ALL PriorityTier=2",
    ]
    return "\n".join(lines) + "\n"


def why_unavailable() -> str | None:
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=SEARCH_PATH)]:
        return "needs " + ", ".join(missing)
    if os.geteuid() != 0 or subprocess.run([*ISOLATE, "true"], check=False).returncode != 0:
        return "needs root, and the right to make namespaces"
    return None


class SlurmCluster:
    """`folder` must have a short path, since it holds Unix sockets."""

    def __init__(self, folder: Path, environment: Mapping[str, str]) -> None:
        for node in ("n1", "n2"):
            (folder / node).mkdir()
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        (folder / "slurm.conf").write_text(_configuration(folder))
        self._environment = {
            **{key: value for key, value in environment.items() if not key.startswith("SLURM_")},
            "PATH": SEARCH_PATH,
            "SLURM_CONF": str(folder / "slurm.conf"),
            # Both nodes have one host name, so their shared-memory files would collide.
            "OMPI_MCA_btl": "self,tcp",
            "OMPI_MCA_btl_tcp_if_include": "lo",
            "OMPI_MCA_orte_tmpdir_base": str(folder),
        }
        self._init = subprocess.Popen(
            [*ISOLATE, "bash", "-ec", BOOT],
            cwd=folder,
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self._init.stdout is not None
        assert self._init.stdout.readline() == "up\n", f"see {folder}"
        wait_until(lambda: self.run("sinfo", "-h", "-o", "%D %t") == "2 idle", "idle nodes", 30)

    def close(self) -> None:
        self._init.communicate("\n")

    def run(
        self, *command: object, cwd: Path | None = None, env: Mapping[str, str] | None = None
    ) -> str:
        """Runs a command where it can reach the cluster, and returns its output."""
        result = subprocess.run(
            ["nsenter", f"--target={self._init.pid}", "--net", "--uts", *map(str, command)],
            cwd=cwd,
            env={**self._environment, **(env or {})},
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        assert result.returncode == 0, f"{command}: {result.stdout}{result.stderr}"
        return result.stdout.strip()

    def field(self, job: str, name: str) -> str:
        """One of squeue's --Format fields, also of a job that has ended."""
        return self.run("squeue", "--noheader", "--states=all", "--jobs", job, "--Format", name)

    def has_ended(self, job: str) -> bool:
        return self.field(job, "State") in {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"}

    def wait_for_end(self, job: str) -> str:
        wait_until(lambda: self.has_ended(job), f"the end of job {job}")
        return self.field(job, "State")
