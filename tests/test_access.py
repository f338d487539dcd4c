"""Who may call, with a token and without."""

from urllib.parse import urlencode

import pytest
import sandkiln
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from harness.api import Api
from harness.cli import Cli
from harness.host import NOBODY, needs_root

TOKEN = "s3cret+/&=%41"


def as_user(uid, public_dir, api):
    options = {"user": uid, "group": uid, "extra_groups": [], "cwd": "/"}
    return Cli({"SANDFORK_URL": api.url}, [public_dir / "sandfork"], options)


def test_with_a_token_only_its_holder_may_call(daemon):
    api = daemon.start(token=TOKEN, SANDFORK_LOG="trace")
    stranger = Api(api.port)
    for wrong in ("", TOKEN, "Bearer ", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", f"Basic {TOKEN}"):
        stranger.request("GET", "/status", headers={"Authorization": wrong}).refused(401, "unauthorized")
    stranger.request("GET", "/nowhere").refused(401, "unauthorized")
    stranger.request("GET", "/sandboxes", token=TOKEN).refused(401, "unauthorized")
    assert [stranger.request("GET", route).status for route in ("/healthz", "/metrics")] == [200, 200]
    assert api.call("GET", "/status", headers={"Host": "sandboxes.example"})["auth_enabled"]

    sandbox = sandkiln.Sandbox.create(base_url=api.url, auth_token=TOKEN)
    assert "token" in daemon.cli.fails("ls")
    assert daemon.cli("exec", "--token", TOKEN, sandbox.id, "echo", "in") == "in"

    def socket(token):
        url = f"ws://127.0.0.1:{api.port}/sandboxes/{sandbox.id}/exec?{urlencode({'token': token})}"
        return connect(url, subprotocols=["sandfork.v1"])

    with socket(TOKEN) as accepted:
        assert accepted.subprotocol == "sandfork.v1"
    with pytest.raises(InvalidStatus, match="401"), socket("s3cret"):
        pass
    assert "/exec" in daemon.log()
    assert "s3cret" not in daemon.log()


def test_an_empty_token_is_not_a_token(daemon):
    assert "token" in daemon.host_cli.fails("serve", "--listen", "127.0.0.1:0", "--token", "")


@needs_root
def test_any_address_but_loopback_needs_a_token(daemon):
    # Without a network, so that nothing is exposed if the rule is broken.
    offline = Cli(daemon.host_cli.env, ["unshare", "--net", *daemon.host_cli.command])
    assert "--token" in offline.fails("serve", "--listen", "0.0.0.0:0")


def test_without_a_token_web_pages_are_kept_out(api):
    here = f"localhost:{api.port}"
    for headers in (
        {"Host": "attacker.example"},
        {"Host": f"3000-box.{here}"},
        {"Origin": "https://attacker.example"},
        {"Origin": "null"},
        {"Host": here, "Origin": f"http://3000-box.{here}"},
        {"Host": here, "Origin": "http://localhost:3000"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "none"},
    ):
        api.request("GET", "/sandboxes", headers=headers).refused(403, "forbidden")
    for headers in (
        {"Host": "127.0.0.1"},
        {"Host": here, "Origin": f"http://{here}", "Sec-Fetch-Site": "same-origin"},
    ):
        assert api.request("GET", "/sandboxes", headers=headers).status == 200


@needs_root
def test_without_a_token_other_users_are_kept_out(api, public_dir):
    assert "group `sandfork`" in as_user(NOBODY, public_dir, api).fails("ls")


@needs_root
def test_the_user_who_ran_sudo_and_the_group_may_call(public_dir, daemon):
    # The group exists only in the daemon's own mount namespace.
    groups = public_dir / "group"
    groups.write_text("root:x:0:\nsandfork:x:64000:nobody\n")
    with_groups = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/group && exec "$@"', groups]
    daemon.host_cli.command = [*with_groups, *daemon.host_cli.command]
    api = daemon.start(SUDO_UID="64001")
    assert as_user(NOBODY, public_dir, api)("ls", "--json") == "[]"
    assert as_user(64001, public_dir, api)("ls", "--json") == "[]"
    assert "64002" in as_user(64002, public_dir, api).fails("ls")
