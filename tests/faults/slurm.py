"""A real SLURM cluster of one node on loopback, with all its files in one folder."""

import contextlib
import getpass
import ipaddress
import os
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import psutil

from tests.support.process import COMMAND, PATIENCE_SECONDS, Commands

PATH = os.pathsep.join([str(Path(COMMAND).parent), os.defpath, "/usr/sbin"])
HOST = socket.gethostname().partition(".")[0]
GPUS = 8

SETTINGS = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
# A requeued job waits until its credential has expired.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
# These leave the machine's control groups alone.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
# A busy machine must not pass for a dead one.
MessageTimeout=60
KillWait={patience}
# The node claims what the docs' scripts ask for. Its GPUs are links to /dev/null.
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName={host} NodeAddr={address} CPUs=64 Gres=gpu:{gpus}
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def obstacle():
    """Why it cannot run on this machine, or None."""
    if not all(shutil.which(program, path=PATH) for program in ("munged", "slurmctld", "slurmd", "sbatch")):
        return "needs munge, slurmctld, slurmd and slurm-client"
    with contextlib.suppress(OSError):
        if ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return None
    return "SLURM listens at the address of the host's name, which is not on loopback here"


class Cluster:
    def __init__(self, folder):
        self._folder, self._daemons = folder, Commands(folder)
        self._settings = folder / "slurm.conf"
        self.env = os.environ | {"PATH": PATH, "SLURM_CONF": str(self._settings)}

    def start(self):
        folder = self._folder
        self._configure()
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        # Without `--force` it refuses a socket in a folder that other users cannot enter.
        self._start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        self.wait_for((folder / "munge.socket").exists, "munged")
        self._start("slurmctld", "-D")
        self._start("slurmd", "-D", "-N", HOST)
        self.wait_for(lambda: self.ask("sinfo", "-h", "-o", "%T", check=False) == "idle", "the node")

    def end(self):
        """The steps of jobs leave their daemon's family, and are found by `_is_ours`."""
        self._daemons.end_all()
        while ours := list(filter(self._is_ours, psutil.process_iter())):
            for process in ours:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def ask(self, *words, check=True):
        done = subprocess.run(
            words,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert not (check and done.returncode), f"{done.stdout}\n{done.stderr}"
        return done.stdout.strip()

    def submit(self, *words):
        return self.ask("sbatch", "--parsable", *words)

    def job(self, name):
        """The fields of a job, or of the task `ARRAY_INDEX`."""
        return dict(re.findall(r"(\w+)=(\S*)", self.ask("scontrol", "show", "job", name)))

    def wait_for(self, condition, what):
        """At a slow pace, as most conditions start a command."""
        deadline = time.monotonic() + 1.5 * PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, f"gave up waiting for {what}"
            time.sleep(0.25)

    def _configure(self):
        folder, address = self._folder, socket.gethostbyname(socket.gethostname())
        with socket.create_server((address, 0)) as one, socket.create_server((address, 0)) as other:
            ports = {"controller_port": one.getsockname()[1], "node_port": other.getsockname()[1]}
        names = {"host": HOST, "address": address, "user": getpass.getuser(), "folder": folder}
        self._settings.write_text(SETTINGS.format(**ports, **names, gpus=GPUS, patience=PATIENCE_SECONDS))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
        for index in range(GPUS):
            (folder / f"gpu{index}").symlink_to(os.devnull)
        (folder / "munge.key").touch(mode=0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        for name in ("state", "spool"):
            (folder / name).mkdir()

    def _start(self, program, *words):
        """Pytest shows what it printed if the test fails."""
        self._daemons.start(*words, program=(program,), env=self.env, stdout=None, stderr=None)

    def _is_ours(self, process):
        """A job inherits the path of our settings, and its `slurmstepd` stays in our folder."""
        with contextlib.suppress(psutil.Error):
            is_job = process.environ().get("SLURM_CONF") == str(self._settings)
            return is_job or process.cwd() == str(self._folder)
        return False
