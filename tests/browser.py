"""Headless Chromium, driven over its DevTools protocol."""

import asyncio
import contextlib
import os
import shutil
import signal
from asyncio.subprocess import DEVNULL
from itertools import count

import aiohttp

from tests.harness import until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-dev-shm-usage"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"),
    *(("--no-sandbox",) if os.geteuid() == 0 else ()),
)


class Tab:
    def __init__(self, socket):
        self.errors, self.requested = [], []
        self._socket, self._ids = socket, count()

    async def call(self, method, **params):
        await self._socket.send_json({"id": (ours := next(self._ids)), "method": method, "params": params})
        while (message := await self._socket.receive_json()).get("id") != ours:
            if message["method"] in ("Runtime.exceptionThrown", "Log.entryAdded"):
                self.errors.append(message["params"])
            elif message["method"] == "Network.requestWillBeSent":
                self.requested.append(message["params"]["request"]["url"])
        return message.get("result", {})

    async def value(self, expression):
        result = await self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        return result.get("result", {}).get("value")

    async def shows(self, selector, text):
        """Waits until the element has this text, and returns all of its text."""
        async with asyncio.timeout(60):
            while text not in (
                shown := await self.value(f"document.querySelector('{selector}')?.innerText") or ""
            ):
                await asyncio.sleep(0.05)
        return shown


@contextlib.asynccontextmanager
async def browse(url, profile):
    flags = (*_FLAGS, "--remote-debugging-port=0", f"--user-data-dir={profile}", "about:blank")
    process = await asyncio.create_subprocess_exec(
        CHROMIUM, *flags, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
    )
    try:
        port_file = profile / "DevToolsActivePort"
        await until(lambda: port_file.exists() and "\n" in port_file.read_text(), seconds=90)
        async with aiohttp.ClientSession() as http:
            opened = await http.put(f"http://127.0.0.1:{port_file.read_text().split()[0]}/json/new")
            async with http.ws_connect(
                (await opened.json())["webSocketDebuggerUrl"], max_msg_size=0
            ) as socket:
                tab = Tab(socket)
                for domain in ("Runtime", "Log", "Network"):
                    await tab.call(f"{domain}.enable")
                await tab.call("Page.navigate", url=url)
                yield tab
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
