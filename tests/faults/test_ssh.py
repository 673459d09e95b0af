import getpass
import os
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.faults.job import RUN, assert_no_thread_spins, wait_until_gone
from tests.support.process import COMMAND, wait_for

SSHD = shutil.which("sshd", path=f"{os.defpath}:/usr/sbin:/usr/local/sbin")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (SSHD and shutil.which("ssh")), reason="needs openssh-server and openssh-client"),
]


@pytest.fixture
def ssh(cli, tmp_path):
    """The client's command for a server of our own on loopback, which knows one key."""
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", name], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = {
        "ListenAddress": f"127.0.0.1:{port}",
        "HostKey": tmp_path / "host",
        "AuthorizedKeysFile": tmp_path / "user.pub",
        "AuthenticationMethods": "publickey",
        "PidFile": "none",
        **dict.fromkeys(("StrictModes", "UsePAM", "PermitUserRC"), "no"),
    }
    Path("sshd_config").write_text("".join(f"{key} {value}\n" for key, value in server.items()))
    Path("known_hosts").write_text(f"[127.0.0.1]:{port} {Path('host.pub').read_text()}")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # a service manager would have made it
    daemon = cli.start("-D", "-e", "-f", tmp_path / "sshd_config", program=(SSHD,))
    assert "listening" in (first_line := daemon.stderr.readline()), first_line
    client = ["BatchMode=yes", "IdentitiesOnly=yes", "IdentityAgent=none", "UserKnownHostsFile=known_hosts"]
    options = [word for option in client for word in ("-o", option)]
    return (
        "ssh",
        "-t",
        "-F",
        "none",
        "-i",
        "user",
        "-p",
        str(port),
        *options,
        f"{getpass.getuser()}@127.0.0.1",
    )


def remotely(*words):
    command = shlex.join(["env", "OMP_NUM_THREADS=1", "LC_ALL=C.UTF-8", COMMAND, *words])
    return f"cd {shlex.quote(str(Path.cwd()))} && {command}"


def test_a_run_outlives_its_ssh_client_and_a_second_login_steers_it(job, ssh, terminal, new_terminal):
    terminal.run(remotely("job.yaml", "data.workers=2"), program=ssh)
    terminal.wait_for(r"\A running ")
    trainer = job.wait_until_training()
    terminal.foreground().kill()
    wait_for(lambda: "the terminal has gone" in job.log)
    assert_no_thread_spins(job, trainer)

    again = new_terminal()
    again.run(remotely("attach", RUN), program=ssh)
    again.wait_for(r"\A running .*attached")
    again.press("s")
    again.wait_for("✓ saved")
    again.press("q")
    assert again.exit_code() == 0
    job.assert_goes_on()

    workers = trainer.children()
    trainer.terminate()
    wait_until_gone(trainer, *workers)
    job.assert_saved_where_it_left()
    job.assert_continues_exactly()
