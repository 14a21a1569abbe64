"""The system's Chromium and Firefox, driven over WebDriver BiDi, with their own traffic off.

Firefox speaks the protocol itself, and Chromium through chromedriver. Playwright needs a Firefox
of its own, and Selenium needs geckodriver; Debian has neither.
"""

import base64
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import websocket

PROGRAMS = {
    "chromium": [["chromium", "chromium-browser", "google-chrome"], ["chromedriver"]],
    "firefox": [["firefox-esr", "firefox"]],
}
KEYS = {
    "Enter": "\ue007", "Home": "\ue011", "End": "\ue010", "Backspace": "\ue003",
    "Left": "\ue012", "Up": "\ue013", "Right": "\ue014", "Down": "\ue015",
}  # fmt: skip
FITS_THE_WINDOW = "() => document.documentElement.scrollWidth <= innerWidth"
_PATIENCE = 60
_CHROMIUM = [
    "--headless",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-features=NetworkTimeServiceQuerying,OptimizationHints",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ^NOTFOUND",
    "--no-first-run",
    "--no-proxy-server",
    "--remote-debugging-pipe",
]
_FIREFOX = {
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.newtab.preload": False,
    "browser.newtabpage.enabled": False,
    "browser.region.network.url": "",
    "browser.safebrowsing.downloads.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "browser.startup.homepage_override.mstone": "ignore",
    "browser.startup.page": 0,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "dom.push.connection.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "toolkit.telemetry.server": "",
}


def programs(name):
    """Return the paths of what a browser needs, or None if any of it is not installed."""
    found = [next(filter(None, map(shutil.which, names)), None) for names in PROGRAMS[name]]
    return found if all(found) else None


class Browser:
    """One tab."""

    def __init__(self, name, dark=False):
        self._trouble, self._number, self._url = [], 0, "about:blank"
        self.expected = set()
        """Words that mark a complaint as provoked. It may arrive during a later test."""
        with ExitStack() as stack:
            self._stack, self._folder = stack, Path(stack.enter_context(_scratch()))
            port, wishes = (self._chromium if name == "chromium" else self._firefox)(dark)
            self._socket = websocket.create_connection(
                f"ws://127.0.0.1:{port}/session", _PATIENCE, suppress_origin=True,
                http_no_proxy=["127.0.0.1"], skip_utf8_validation=True,
            )  # fmt: skip
            stack.enter_context(closing(self._socket))
            self._send("session.new", capabilities={"alwaysMatch": wishes})
            self._tab = self._send("browsingContext.create", type="tab")["context"]
            events = ["log", "network.beforeRequestSent", "browsingContext.userPromptOpened"]
            self._send("session.subscribe", events=events, contexts=[self._tab])
            self.close = stack.pop_all().close

    def _chromium(self, dark):
        chromium, driver = programs("chromium")
        flags = [*_CHROMIUM, f"--blink-settings=preferredColorScheme={int(not dark)}"]
        flags += [f"--user-data-dir={self._folder}", *["--no-sandbox"] * (os.geteuid() == 0)]
        port = self._start([driver, "--port=0"], r"successfully on port (\d+)")
        return port, {"goog:chromeOptions": {"binary": chromium, "args": flags}}

    def _firefox(self, dark):
        settings = {**_FIREFOX, "layout.css.prefers-color-scheme.content-override": int(not dark)}
        lines = (f"user_pref({json.dumps(k)}, {json.dumps(v)});\n" for k, v in settings.items())
        (self._folder / "user.js").write_text("".join(lines))
        flags = ["--headless", "--no-remote", "--remote-debugging-port=0", "--profile"]
        # Without the variable, a release ignores the address given for its remote settings.
        return self._start(
            [*programs("firefox"), *flags, self._folder], r"BiDi listening on \S+:(\d+)",
            MOZ_REMOTE_SETTINGS_DEVTOOLS="1", MOZ_CRASHREPORTER_DISABLE="1",
        ), {}  # fmt: skip

    def _start(self, command, port, **variables):
        log, deadline = self._folder / "output", time.monotonic() + _PATIENCE
        variables = {**os.environ, **variables, "HOME": self._folder, "TMPDIR": self._folder}
        with log.open("w") as output:
            process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=variables)
        self._stack.callback(_end, process)
        while not (found := re.search(port + r"\D", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        return found[1]

    def _send(self, method, **params):
        self._number += 1
        self._socket.send(json.dumps({"id": self._number, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv())).get("id") != self._number:
            event = message.get("params", {})
            if not event.get("request", {}).get("url", "").startswith((self._url, "data:")):
                self._trouble.append(message)
        assert message["type"] == "success", message
        return message["result"]

    def open(self, path, fragment="", width=1280, height=800):
        """Load a file. A new query each time makes that a fresh load, whatever the fragment."""
        self._url, size = path.as_uri(), {"width": width, "height": height}
        self._send("browsingContext.setViewport", context=self._tab, viewport=size)
        url = f"{self._url}?{self._number}{fragment}"
        self._send("browsingContext.navigate", context=self._tab, url=url, wait="complete")
        return self

    def take_trouble(self):
        """Return what pages logged, threw, asked the user or requested since the last call."""
        self.run("() => null")
        trouble, self._trouble = self._trouble, []
        return [one for one in trouble if not any(word in str(one) for word in self.expected)]

    def run(self, script, *arguments):
        """Call a JavaScript function in the page. Its arguments and its result are JSON."""
        call = (
            f"(async () => JSON.stringify(await ({script})(...{json.dumps(arguments)}) ?? null))()"
        )
        done = self._send(
            "script.evaluate", expression=call, target={"context": self._tab}, awaitPromise=True
        )
        assert done["type"] == "success", done["exceptionDetails"]["text"]
        return json.loads(done["result"]["value"])

    def each(self, selector, script="node => node.innerText ?? node.textContent", text=""):
        """Return the text, or `script`'s result, of each displayed match that contains `text`."""
        return self.run(
            f"(...given) => Promise.all(({_FIND})(...given).map({script}))", selector, text
        )

    def one(self, selector, script, text=""):
        """Return `script`'s result for the first of them."""
        found = f"(...given) => ({_FIND})(...given).slice(0, 1).map({script})"
        results = self.run(found, selector, text)
        assert results, f"nothing shows for {selector} {text}"
        return results[0]

    def text(self, selector):
        return self.one(selector, "node => node.innerText ?? node.textContent")

    def box(self, selector, text=""):
        """Return an element's place in the window: `left`, `top`, `width` and so on."""
        return self.one(selector, "node => node.getBoundingClientRect()", text)

    def in_sight(self, selector, text=""):
        """Whether an element lies wholly inside the window."""
        box, (width, height) = self.box(selector, text), self.run("() => [innerWidth, innerHeight]")
        return min(box["left"], box["top"], width - box["right"], height - box["bottom"]) > -1

    def hover(self, selector, text="", at=(0.5, 0.5), then=()):
        """Scroll to an element if need be, and move the mouse to shares of its width and height."""
        self.one(selector, "node => node.scrollIntoView({ block: 'nearest' })", text)
        box = self.box(selector, text)
        x, y = round(box["left"] + at[0] * box["width"]), round(box["top"] + at[1] * box["height"])
        self._act("pointer", [{"type": "pointerMove", "x": x, "y": y}, *then])

    def click(self, selector, text="", at=(0.5, 0.5)):
        press = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        self.hover(selector, text, at, press)

    def type(self, *words):
        """Press the keys that `KEYS` names, and type any other words."""
        keys = "".join(KEYS.get(word, word) for word in words)
        self._act(
            "key", [{"type": kind, "value": k} for k in keys for kind in ("keyDown", "keyUp")]
        )

    def fill(self, selector, text):
        """Replace the text of a field, by typing."""
        self.one(selector, "node => (node.focus(), node.select())")
        self.type(text or "Backspace")

    def address(self):
        return self.run("() => location.hash")

    def follow(self, fragment):
        """Change the address within the page, as a link or the user does."""
        self.run(
            "to => new Promise(done => (addEventListener('hashchange', done), location.hash = to))",
            fragment,
        )

    def go(self, delta):
        """Press the back button, for -1, or the forward button."""
        self.run(
            "delta => new Promise(done => (addEventListener('hashchange', done), "
            "history.go(delta)))",
            delta,
        )

    def screenshot(self, path, whole=False):
        origin = "document" if whole else "viewport"
        taken = self._send("browsingContext.captureScreenshot", context=self._tab, origin=origin)
        Path(path).write_bytes(base64.b64decode(taken["data"]))

    def _act(self, kind, actions):
        source = {"type": kind, "id": kind, "actions": actions}
        self._send("input.performActions", context=self._tab, actions=[source])
        self.run("() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))")


_FIND = """(selector, text) => [...document.querySelectorAll(selector)].filter(
    node => node.checkVisibility() && node.textContent.includes(text))"""


def _scratch():
    return tempfile.TemporaryDirectory(prefix="browser-", ignore_cleanup_errors=True)


def _end(process):
    """End a browser and all that it has started."""
    family = [process, *process.children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
