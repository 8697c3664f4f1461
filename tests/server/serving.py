"""`foretree serve` as a process on loopback."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import time

import openai
from prometheus_client.parser import text_string_to_metric_families

from support import PROMPT

KEY = "test-key"
CHAT = [{"role": "user", "content": PROMPT}]


class Server:
    def __init__(self, process):
        self.process = process
        self.port = int(re.search(r"http://127.0.0.1:(\d+)/v1", process.stderr.readline())[1])
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.client = openai.OpenAI(
            base_url=self.url,
            api_key=KEY,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        self.chat = lambda **given: self.client.chat.completions.create(**{"model": "tiny", "messages": CHAT} | given)
        self.respond = lambda **given: self.client.responses.create(**{"model": "tiny", "input": PROMPT} | given)

    def send(self, path, body=None, key=KEY, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request(
            "GET" if body is None else "POST", path, body, {"Authorization": f"Bearer {key}"} | (headers or {})
        )
        return connection

    def ask(self, path, **body):
        with contextlib.closing(self.send(path, json.dumps(body) if body else None)) as connection:
            return json.load(connection.getresponse())

    def metric(self, name):
        with contextlib.closing(self.send("/metrics")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def wait_for(self, sequences):
        deadline = time.monotonic() + 60
        while self.metric("foretree_sequences") != sequences:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@contextlib.contextmanager
def serving(bundle, *flags):
    """Nothing reads its stderr meanwhile. Afterwards that is in `log`."""
    command = [sys.executable, "-m", "foretree", "serve", bundle, "--port", "0", "--name", "tiny", "--api-key", KEY]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield (server := Server(process))
            process.terminate()
            status, server.log = process.wait(60), process.stderr.read()
            assert (status, "Traceback" in server.log) == (0, False)
        finally:
            process.kill()
