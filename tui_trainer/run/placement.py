"""Where a process stands among the ranks of a job, and what a launcher's variables say about that."""

import contextlib
import ipaddress
import os
import socket
from dataclasses import dataclass

import psutil

from tui_trainer.errors import Refusal

LOOPBACK = "127.0.0.1"
_FIRST_PORT, _PORTS = 15000, 15000  # below those that the system hands out
_PORTS_BETWEEN_STEPS = 1009  # a job's steps may run side by side, and so may the jobs that follow it


@dataclass(frozen=True)
class Placement:
    rank: int
    size: int
    local_rank: int
    local_size: int | None = None  # where it is known
    host: str = LOOPBACK  # of rank 0
    port: int | None = None  # where a launcher's ranks meet

    @property
    def by_launcher(self) -> bool:
        return self.port is not None

    @property
    def on_loopback(self) -> bool:
        """Whether no other machine needs to reach this one."""
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(self.host).is_loopback:
                return True
        return self.host == "localhost" or self.local_size == self.size

    @property
    def leader_address(self) -> str:
        return LOOPBACK if self.on_loopback else self.host

    def listen(self, port: int = 0) -> socket.socket:
        """Opens a port on rank 0, for other machines only if the job has any."""
        both = not self.on_loopback and socket.has_dualstack_ipv6()
        address = (LOOPBACK if self.on_loopback else "", port)
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(address, family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN)


def launcher_placement() -> Placement | None:
    """None for a process on its own. SLURM's tasks are that too, unless MASTER_ADDR joins them."""
    host = os.environ.get("MASTER_ADDR")
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    port = _number("MASTER_PORT")
    if rank is not None and size is not None:
        local_rank, local_size = _number("LOCAL_RANK", "SLURM_LOCALID"), _number("LOCAL_WORLD_SIZE")
        if size > 1 and not (host and port):
            raise Refusal("RANK and WORLD_SIZE ask for several ranks, which need MASTER_ADDR and MASTER_PORT")
    elif host and (task := slurm_task_of()) is not None:
        rank, size = task
        local_rank = _number("SLURM_LOCALID")
        local_size = size if _number("SLURM_STEP_NUM_NODES") == 1 else None
        job, step = _number("SLURM_JOB_ID") or 0, _number("SLURM_STEP_ID") or 0
        port = port or _FIRST_PORT + (job + step * _PORTS_BETWEEN_STEPS) % _PORTS
    else:
        return None
    if size <= 1 or not host:
        return None
    if rank >= size:
        raise Refusal(f"the environment says that this is rank {rank}, but there are only {size}")
    if port is not None and port >= 1 << 16:
        raise Refusal(f"MASTER_PORT is {port}, which is no port")
    return Placement(rank, size, local_rank or 0, local_size, host, port)


def slurm_task_of() -> tuple[int, int] | None:
    """This task's number and the count, if srun started several. A batch script or a shell is only one."""
    is_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    if is_script or ("SLURM_PTY_PORT" in os.environ and _is_typed_in_a_shell()):
        return None
    task, count = _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    return None if task is None or count is None or count < 2 else (task, count)


def _is_typed_in_a_shell() -> bool:
    """Tasks that srun starts from an interactive shell inherit its variables, but not its terminal."""
    with contextlib.suppress(KeyError, psutil.Error):
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        return task.pid != os.getpid() and task.terminal() is not None
    return True


def _number(*names: str) -> int | None:
    """Of the first variable that holds one. A name such as RANK may also mean something else to its user."""
    values = (os.environ.get(name, "").strip() for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)
