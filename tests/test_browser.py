"""Previews in a real Chromium: a hostile page, and a real dev server."""

import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.host import IN_LAB, ROOT
from harness.sockets import open_socket, read_until
from harness.web import replying, serve

CHROMIUM = shutil.which("chromium")
VITE_APP = ROOT / "tests/vite"
TOKEN = "the-daemons-token"

pytestmark = [
    pytest.mark.skipif(IN_LAB, reason="a browser is too slow in the lab, and does not depend on the engine"),
    pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH"),
]


@pytest.fixture
def browser():
    flags = [
        *("--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
        "--host-resolver-rules=MAP *.test 127.0.0.1, MAP *.localhost 127.0.0.1,"
        " MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=flags) as started,
    ):
        yield started.new_context()


def origin_of(url):
    return f"http://{urlsplit(url).netloc}"


@pytest.mark.parametrize(
    ("token", "domain", "api_host"),
    [
        (None, "localhost", "127.0.0.1"),
        (TOKEN, "localhost", "127.0.0.1"),
        (TOKEN, "sandfork.test", "sandfork.test"),
    ],
    ids=["no token", "token", "one site over plain http"],
)
def test_a_hostile_page_reaches_neither_the_api_nor_another_preview(daemon, browser, token, domain, api_host):
    api = daemon.start("--preview-domain", domain, token=token)
    victim = api.create()
    serve(victim, "127.0.0.1:8000")
    (hostile,) = victim.fork()
    base = f"http://{api_host}:{api.port}"

    def visit(box):
        """As sandkiln's clients link to a preview."""
        page = browser.new_page()
        query = replying(type="text/html", body="<p>the page</p>") + (f"&token={token}" if token else "")
        page.goto(f"{base}{box.route}/preview/8000/{query}")
        assert origin_of(page.url) == f"http://8000-{box.id}.{domain}:{api.port}"
        assert page.inner_text("p") == "the page"
        return page

    victim_page, page = visit(victim), visit(hostile)
    # The victim is as careless as a server can be, and its reply is in the browser's cache.
    careless = replying(
        f"Access-Control-Allow-Origin: {origin_of(page.url)}",
        "Access-Control-Allow-Credentials: true",
        "Cross-Origin-Resource-Policy: cross-origin",
        "Cache-Control: max-age=600",
        type="text/javascript",
        body="'a secret'",
    )
    read = "url => fetch(url).then(reply => reply.text())"
    assert victim_page.evaluate(read, f"/{careless}") == "'a secret'"

    # Against its own origin each trick works, so the attack below is a real one.
    attack = (ROOT / "tests/guest/hostile.js").read_text()
    own = {loot.split(":")[0] for loot in page.evaluate(attack, [f"{origin_of(page.url)}/{careless}"])}
    assert own >= {"cache", "fetch", "post", "socket", "script", "frame"}

    urls = [
        f"{origin_of(victim_page.url)}/{careless}",
        f"{base}{victim.route}/preview/8000/{careless}",
        f"{base}/sandboxes",
        f"{base}{victim.route}/pty",
    ]
    assert page.evaluate(attack, urls) == []
    assert api.sandboxes().keys() == {victim.id, hostile.id}
    assert api.call("GET", f"{victim.route}/exec-stream", terminals=True)["sessions"] == []
    reached = api.call("GET", f"{victim.route}/preview/8000/seen")["seen"]
    assert not [request for request in reached if request.startswith("POST") or "websocket" in request]

    known = page.evaluate("[location.href, document.referrer, document.cookie]")
    known += api.call("GET", f"{hostile.route}/preview/8000/seen")["seen"]
    assert TOKEN not in str(known)
    assert "sandfork_grant" not in str(known)

    page.evaluate(
        read, "/" + replying(f"Set-Cookie: planted=1; Domain={domain}", 'Clear-Site-Data: "cookies"')
    )
    page.evaluate(f"document.cookie = 'sandfork_grant=junk; Domain={domain}; Path=/'")
    if domain == "localhost":
        page.evaluate("document.cookie = 'planted=1; Domain=localhost'")
    assert "cookie" not in victim_page.evaluate("fetch('/').then(reply => reply.json())")["headers"]

    redirect = replying(f"Location: {base}/sandboxes", status=302)
    own_origin = origin_of(page.url)
    status = page.goto(f"{own_origin}/{redirect}").status
    # A redirect to the daemon's port on loopback is kept within the preview.
    assert origin_of(page.url) == own_origin if api_host == "127.0.0.1" else status == 401


def test_vite_loads_and_hot_reloads(api, cli, browser):
    if not shutil.which("node") or not (VITE_APP / "node_modules").exists():
        pytest.skip("it needs Node.js, and `npm install` in tests/vite")
    box = api.create(mem_size_mib=1024)
    cli("cp", VITE_APP, f"{box.id}:/app")
    box.install_node()
    process = box.call("exec-stream", command="node", args=["node_modules/vite/bin/vite.js"], cwd="/app")[
        "id"
    ]
    with open_socket(box, f"exec-stream/{process}/logs") as log:
        read_until(log, "localhost:5173")

    page = browser.new_page()
    with page.expect_console_message(lambda message: message.text == "[vite] connected.", timeout=60_000):
        page.goto(cli("preview", box.id, "5173"), timeout=60_000)
    expect(page.locator("h1")).to_have_text("first")
    page.evaluate("window.sameDocument = true")
    box.write("/app/main.js", (VITE_APP / "main.js").read_bytes().replace(b"first", b"second"))
    expect(page.locator("h1")).to_have_text("second", timeout=60_000)
    assert page.evaluate("window.sameDocument")
