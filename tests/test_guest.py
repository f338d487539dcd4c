"""From inside, a sandbox is a normal machine."""

import io
import json
import zipfile

from harness.host import eventually


def wheel():
    files = {
        "tiny.py": "def main():\n    print('tiny ran')\n",
        "tiny-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n",
        "tiny-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "tiny-1.0.dist-info/entry_points.txt": "[console_scripts]\ntiny = tiny:main\n",
        "tiny-1.0.dist-info/RECORD": "",
    }
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for name, content in files.items():
            writer.writestr(name, content)
    return archive.getvalue()


def test_the_usual_file_systems_are_mounted(box):
    mounts = {
        fields[1]: fields[2] for fields in map(str.split, box.read("/proc/mounts").decode().splitlines())
    }
    expected = {"/proc": "proc", "/sys": "sysfs", "/dev/shm": "tmpfs", "/dev/pts": "devpts"}
    assert mounts.items() >= (expected | {"/sys/fs/cgroup": "cgroup2"}).items()
    assert box.sh("stat -c %a /tmp /dev/shm").split() == ["1777", "1777"]
    assert box.sh("bash -c 'cat <(echo substituted) /dev/stdin'", stdin="fed") == "substituted\nfed"


def test_it_has_a_hostname_loopback_terminals_and_utf_8(box):
    script = """
import os, socket, sys
server = socket.create_server(("localhost", 0))
socket.create_connection(server.getsockname())
socket.gethostbyname(socket.gethostname())
print(os.ttyname(os.openpty()[1]), sys.stdout.encoding)
"""
    terminal, encoding = box.sh("python", stdin=script).split()
    assert terminal.startswith("/dev/pts/")
    assert encoding == "utf-8"
    assert box.sh("printf é | wc -m") == "1"


def test_the_tools_are_there(box):
    assert box.sh("git --version").startswith("git version")
    assert box.sh("curl --version").startswith("curl")
    assert b"BEGIN CERTIFICATE" in box.read("/etc/ssl/certs/ca-certificates.crt")


def test_the_user_account_has_a_home_and_sudo(box):
    result = box.run("id -un; echo $HOME; touch ~/mine && sudo id -un", user="user")
    assert (result["stdout"], result["stderr"]) == ("user\n/home/user\nroot\n", "")
    assert box.run("touch /etc/theirs", user="user")["exit_code"] != 0


def test_orphans_are_reaped(box):
    orphan = box.sh("(sleep 0.1 & echo $!)")
    eventually(lambda: not box.exists(f"/proc/{orphan}"))


def test_plain_pip_installs(box, folder):
    box.write(f"{folder}/tiny-1.0-py3-none-any.whl", wheel())
    assert box.sh("pip install -q --no-index *.whl && tiny", cwd=folder) == "tiny ran"


def test_a_venv_works(box, folder):
    # Installing pip into it takes a minute under emulation, so this only looks for the wheel it would use.
    script = "import ensurepip, sys; print(sys.prefix, ensurepip.version())"
    prefix, pip = box.sh(
        f"python -m venv --without-pip env && env/bin/python -c '{script}'", cwd=folder
    ).split()
    assert prefix == f"{folder}/env"
    assert pip[0].isdigit()


def test_kernel_modules_load(box):
    assert "loop" in box.sh("modprobe loop && cut -d' ' -f1 /proc/modules").split()


def test_it_knows_who_it_is(api):
    box = api.create(name="me", tags={"k": "v"})
    identity = json.loads(box.read("/run/sandfork/metadata.json"))
    assert identity.items() >= {"id": box.id, "name": "me", "tags": {"k": "v"}}.items()
    [child] = box.fork()
    identity = json.loads(child.read("/run/sandfork/metadata.json"))
    assert (identity["id"], identity["name"]) == (child.id, None)
